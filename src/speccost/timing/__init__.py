"""Stage timers, percentiles and the rule that closes a window."""
