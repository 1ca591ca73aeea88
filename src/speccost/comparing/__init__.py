"""Two runs side by side: what differs, and whether the second is clearly worse."""
