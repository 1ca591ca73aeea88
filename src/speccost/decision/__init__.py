"""From cost surfaces, traffic and what a server can run, to one recommendation. Nothing here reads a file."""
