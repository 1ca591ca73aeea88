"""The answer, for a terminal and as one HTML page."""
