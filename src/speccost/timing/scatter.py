"""How far a second run's figure may lie from this one's, judged from the scatter between visits.

A cell has only a few visits, so the scatter is pooled over the grid, in logarithms. It has two parts: what
all the visits of one process have in common, which is seen only once a process, and the rest. Each part gets
Student's t for its own degrees of freedom. Both runs are uncertain, which doubles the variance.

A few cells that scatter far more than the rest stay out of the pool, so that each widens only its own interval.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from speccost.timing.interval import f_quantile, t_quantile

POOL_WEIGHT = 4  # the degrees of freedom that a cell takes from the pool, unless it is clearly noisier
STANDS_OUT = 0.99  # the quantile of the F test above which a cell counts as clearly noisier
MOST_APART = 0.25  # of the cells; what more of them show is the machine's, and may come to any cell


class Sample(NamedTuple):
    """A figure, such as a step's time, as one visit to a cell measured it."""

    process: str
    value: float  # above 0
    inner_margin: float | None = None  # as a share of the value, from the scatter inside its window


def _log_deviations(samples: Sequence[Sample]) -> list[float]:
    logs = [math.log(each.value) for each in samples]
    centre = fmean(logs)
    return [each - centre for each in logs]


def _squares(samples: Sequence[Sample]) -> float:
    return sum(each**2 for each in _log_deviations(samples))


def _pooled(cells: Iterable[Sequence[Sample]]) -> list[Sequence[Sample]]:
    ranked = sorted(
        (each for each in cells if len(each) > 1), key=lambda each: -_squares(each) / (len(each) - 1)
    )
    squares, freedoms = list(map(_squares, ranked)), [len(each) - 1 for each in ranked]
    for count in range(int(MOST_APART * len(ranked)) or len(ranked) > 1, 0, -1):
        freedom, others = freedoms[count - 1], sum(freedoms[count:])
        limit = f_quantile(freedom, others, 1 - (1 - STANDS_OUT) / len(ranked))
        if squares[count - 1] / freedom > limit * sum(squares[count:]) / others:
            return ranked[count:]
    return ranked


class Scatter:
    def __init__(self, cells: Iterable[Sequence[Sample]]) -> None:
        residuals: dict[str, list[float]] = defaultdict(list)
        freedom, self._squares = 0, 0.0
        for samples in (pooled := _pooled(cells)):
            count = len(samples)
            freedom, self._squares = freedom + count - 1, self._squares + _squares(samples)
            for sample, deviation in zip(samples, _log_deviations(samples), strict=True):
                residuals[sample.process].append(deviation * math.sqrt(count / (count - 1)))
        self._freedom, self._shared, self._rest, self._least = freedom, 0.0, 0.0, 0
        if not freedom:
            return
        groups = list(residuals.values())
        total = sum(map(len, groups))
        shared = sum(len(group) * fmean(group) ** 2 for group in groups) / total
        rest = max(sum(residual**2 for group in groups for residual in group) / total - shared, 0)
        # Processes count by their share of the visits, so one cell's rerun adds little. Further visits add nothing:
        # they are made only where the scatter looks large, so a run in which it looks small is never put right.
        self._least = least = min(map(len, pooled))
        sizes = Counter(each.process for samples in pooled for each in samples[:least]).values()
        shared_freedom = max(sum(sizes) * len(pooled) * (least - 1) / sum(size**2 for size in sizes), 1)
        self._shared = t_quantile(shared_freedom) * math.sqrt(shared)
        self._rest = t_quantile(max(freedom - shared_freedom, 1)) * math.sqrt(rest)

    def margin(self, samples: Sequence[Sample]) -> float | None:
        """Return half the 95% interval of the logarithm of these visits' mean, or None for fewer than two."""
        if (count := len(samples)) < 2 or not self._freedom:
            return None
        squares, freedom = _squares(samples), count - 1
        others = max(self._freedom - freedom, 1)
        stands_out = (
            squares / freedom > f_quantile(freedom, others, STANDS_OUT) * (self._squares - squares) / others
        )
        own = t_quantile(freedom if stands_out else freedom + POOL_WEIGHT) * math.sqrt(squares / freedom)
        inner = math.sqrt(fmean((each.inner_margin or 0) ** 2 for each in samples))
        shared = self._shared
        if count > self._least:  # its further visits show how far it follows the processes, and count half
            shared = min(shared, t_quantile((self._least + count) / 2 - 1) * math.sqrt(squares / freedom))
        return max(math.hypot(shared, self._rest), own, inner) * math.sqrt(2 / count)
