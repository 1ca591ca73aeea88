"""Finds the one visit of a cell that stands apart from its others, judged by how much the other cells scatter.

Two visits that agree with each other never stand out, so a step with two speeds keeps both. All is in logarithms.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median, stdev
from typing import TypeVar

from speccost.timing.distribution import nearest_rank

TIMES_USUAL = 4  # the scatter that three in four of the other cells keep within
TIMES_RANGE = 5  # of the cell's other visits; one of five visits gets that far by chance in 1 cell of 100
LARGE = math.log(2)  # a gap that needs only twice that range, as when one slow spell covers a whole round
C = TypeVar("C", bound=Hashable)


def outliers(
    cells: Mapping[C, Sequence[tuple[float, float]]], group: Callable[[C], object] = lambda cell: cell
) -> dict[C, int]:
    """Return the index of the value that stands out, for each cell that has one.

    Each value comes with the least gap by which it can. Cells of one `group` rise and fall together, so they
    say nothing of each other's usual scatter.
    """
    logs = {cell: [math.log(value) for value, _ in own] for cell, own in cells.items() if len(own) > 1}
    scatters, found = {cell: stdev(values) for cell, values in logs.items()}, {}
    for cell, values in logs.items():
        centre = median(values)
        index = max(range(len(values)), key=lambda at: abs(values[at] - centre))
        rest = values[:index] + values[index + 1 :]
        gap, span = min(abs(values[index] - each) for each in rest), max(rest) - min(rest)
        if gap > max(cells[cell][index][1], 2 * span):
            others = sorted(
                scatter for other, scatter in scatters.items() if group(other) != group(cell)
            ) or [0]
            if gap > min(max(TIMES_RANGE * span, TIMES_USUAL * others[nearest_rank(len(others), 75)]), LARGE):
                found[cell] = index
    return found
