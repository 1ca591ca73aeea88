"""Measures what one speculative-decoding step costs, in milliseconds and joules."""

from speccost.timing.distribution import Distribution, percentile
from speccost.timing.stages import StageTimings

__all__ = ["Distribution", "StageTimings", "percentile"]
