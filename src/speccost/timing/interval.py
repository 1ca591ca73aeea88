"""95% intervals from Student's t."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, zip_longest

Pairs = tuple[Sequence[float], Sequence[float]]  # the terms of the numerator and of the denominator

BLOCKS = 10  # that a window is cut into
# SciPy's values, by degrees of freedom. An open window needs no others, and would time the import of SciPy.
T_QUANTILES: dict[float, float] = {
    1: 12.706204736174694,
    2: 4.302652729749462,
    3: 3.1824463052837078,
    4: 2.7764451051977934,
    5: 2.5705818356363146,
    6: 2.4469118511449786,
    7: 2.364624251592784,
    8: 2.306004135204166,
    9: 2.262157162798205,
}


@cache
def t_quantile(freedom: float) -> float:
    """Return the t for which 95% of Student's distribution lies between -t and t."""
    if freedom in T_QUANTILES:
        return T_QUANTILES[freedom]
    from scipy.special import stdtrit  # slow to import, and most jobs do without

    return float(stdtrit(freedom, 0.975))


@cache
def f_quantile(freedom: int, other_freedom: int, share: float) -> float:
    from scipy.special import fdtri

    return float(fdtri(freedom, other_freedom, share))


def blocks(values: Sequence[float]) -> list[Sequence[float]]:
    """Cut the values into at most BLOCKS consecutive runs of about equal length."""
    edges = sorted({block * len(values) // BLOCKS for block in range(BLOCKS + 1)})
    return [values[first:last] for first, last in pairwise(edges)]


def block_sums(values: Sequence[float]) -> list[float]:
    return [sum(run) for run in blocks(values)]


def mean_margin(values: Sequence[float]) -> float | None:
    """Return half the 95% interval of the mean of a series whose neighbouring values are correlated."""
    return ratio_margin(block_sums(values), block_sums([1] * len(values)))


def ratio_margin(tops: Sequence[float], bottoms: Sequence[float]) -> float | None:
    """Return half the 95% interval of sum(tops) / sum(bottoms), or None for fewer than two independent pairs."""
    count = len(tops)
    if count < 2:
        return None
    ratio = sum(tops) / sum(bottoms)
    squares = sum((top - ratio * bottom) ** 2 for top, bottom in zip(tops, bottoms, strict=True))
    return t_quantile(count - 1) * math.sqrt(squares * count / (count - 1)) / sum(bottoms)


def paired_margin(ours: Pairs, theirs: Pairs) -> float | None:
    """Return half the 95% interval of one ratio of sums divided by another, as a share of that quotient.

    Both ratios come from the same units, such as prompts or stretches of time, so whatever a unit does to both
    cancels. The result is None for fewer than two units.
    """
    if (count := min(sum(map(bool, bottoms)) for _, bottoms in (ours, theirs))) < 2:
        return None

    def shares(tops: Sequence[float], bottoms: Sequence[float]) -> list[float]:
        top, bottom = sum(tops), sum(bottoms)
        return [each / top - under / bottom for each, under in zip(tops, bottoms, strict=True)]

    squares = sum((a - b) ** 2 for a, b in zip_longest(shares(*ours), shares(*theirs), fillvalue=0))
    return t_quantile(count - 1) * math.sqrt(squares * count / (count - 1))
