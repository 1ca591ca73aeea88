"""Stage timers, percentiles and the rule that closes a window."""

# Loaded together, so that the first use of one of them imports nothing inside a window that is already open.
from speccost.timing import distribution, phases, stages, window  # noqa: F401
