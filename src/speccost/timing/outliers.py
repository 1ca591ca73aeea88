"""Finds the one visit of a cell that stands apart from its others, judged by how much the other cells scatter.

Two visits that agree with each other never stand out, so a step with two speeds keeps both. All is in logarithms.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import median, stdev
from typing import TypeVar

TIMES_USUAL = 5  # the median scatter of the other cells
TIMES_RANGE = 2  # of the cell's other visits
ALWAYS = math.log(2)  # even where every cell scatters, as when one slow spell covers a whole round
C = TypeVar("C", bound=Hashable)


def outliers(cells: Mapping[C, Sequence[float]], least: float) -> dict[C, int]:
    """Return the index of the value that stands out, for each cell that has one. `least` is a share of a value."""
    logs = {cell: [math.log(each) for each in values] for cell, values in cells.items() if len(values) > 1}
    scatters, found = {cell: stdev(values) for cell, values in logs.items()}, {}
    for cell, values in logs.items():
        centre = median(values)
        index = max(range(len(values)), key=lambda at: abs(values[at] - centre))
        rest = values[:index] + values[index + 1 :]
        gap = min(abs(values[index] - each) for each in rest)
        if gap > max(math.log1p(least), TIMES_RANGE * (max(rest) - min(rest))):
            usual = median([scatter for other, scatter in scatters.items() if other != cell] or [0])
            if gap > min(TIMES_USUAL * usual, ALWAYS):
                found[cell] = index
    return found
