"""95% intervals from Student's t."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from statistics import NormalDist

EXACT_UP_TO = 200  # degrees of freedom; past them the first correction to the normal is within 1e-4


@cache
def t_quantile(freedom: int) -> float:
    """The t that holds 95% between -t and t."""
    if freedom > EXACT_UP_TO:
        z = NormalDist().inv_cdf(0.975)
        return z + (z**3 + z) / (4 * freedom)
    low, high = 0.0, math.pi / 2
    for _ in range(40):
        # With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1).
        angle = (low + high) / 2
        inside = _cosine_integral(freedom - 1, angle) / _cosine_integral(freedom - 1, math.pi / 2)
        low, high = (angle, high) if inside < 0.95 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _cosine_integral(power: int, angle: float) -> float:
    total = math.sin(angle) if power % 2 else angle
    for step in range(power % 2 + 2, power + 1, 2):
        total = (math.cos(angle) ** (step - 1) * math.sin(angle) + (step - 1) * total) / step
    return total


def blocks(values: Sequence[float], count: int = 10) -> list[Sequence[float]]:
    """Up to `count` runs of neighbours, of about one length."""
    edges = sorted({block * len(values) // count for block in range(count + 1)})
    return [values[first:last] for first, last in pairwise(edges)]


def mean_margin(values: Sequence[float], count: int = 10) -> float | None:
    """Half the interval of the mean of a series whose neighbours correlate."""
    runs = blocks(values, count)
    return ratio_margin([sum(run) for run in runs], [len(run) for run in runs])


def ratio_margin(tops: Sequence[float], bottoms: Sequence[float]) -> float | None:
    """Half the interval of sum(tops) / sum(bottoms), for independent pairs. None for fewer than two."""
    count = len(tops)
    if count < 2:
        return None
    ratio = sum(tops) / sum(bottoms)
    squares = sum((top - ratio * bottom) ** 2 for top, bottom in zip(tops, bottoms, strict=True))
    return t_quantile(count - 1) * math.sqrt(squares * count / (count - 1)) / sum(bottoms)
