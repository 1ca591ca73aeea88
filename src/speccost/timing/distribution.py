"""Nearest-rank percentiles: the element at ceil(len * percent / 100) - 1 of the sorted samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self


def check_sample(ms: float) -> float:
    if not 0 <= ms < math.inf:
        raise ValueError(f"a sample must be finite and not negative, not {ms}")
    return float(ms)


def nearest_rank(count: Any, percent: int) -> Any:
    """Return the percentile's index among `count` sorted samples. `count` may be a Polars expression."""
    return (count * percent + 99) // 100 - 1


def percentile(sorted_samples: Sequence[float], percent: int) -> float:
    """Return the smallest sample that at least `percent` percent of the samples do not exceed."""
    if percent not in range(1, 101):
        raise ValueError(f"percent must be a whole number from 1 to 100, not {percent}")
    samples = [check_sample(sample) for sample in sorted_samples]
    if not samples:
        raise ValueError("there are no samples")
    if any(later < earlier for earlier, later in pairwise(samples)):
        raise ValueError("the samples are not sorted")
    return samples[int(nearest_rank(len(samples), percent))]


@dataclass(frozen=True)
class Distribution:
    median_ms: float
    p95_ms: float

    @classmethod
    def from_samples(cls, samples: Iterable[float]) -> Self:
        ordered = sorted(samples)
        return cls(percentile(ordered, 50), percentile(ordered, 95))
