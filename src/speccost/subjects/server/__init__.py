"""A live inference server, measured from outside through its own counters."""
