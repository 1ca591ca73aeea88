"""Decides which of a block's cells to visit next, until the answer is known or its time is spent.

The planned rounds come first, without the cells that a pruned search passes over. Further rounds check the visits
that stood out, and go to the cells on which the answer still hangs. After each, the search is asked again.
"""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from speccost.core.record import Key
from speccost.devices.leases import GpuNeed
from speccost.measuring.ledger import Ledger
from speccost.measuring.order import starts
from speccost.measuring.rounds import Rounds
from speccost.measuring.sweep import Sweep
from speccost.subjects.kind import CellKind, LiveKind

EXTRA_SHARE = 0.2  # of the planned visits' time
LEAST_EXTRA = 4  # times the most that a cell's windows take
Cells = list[tuple[Sweep, Key]]


def extra_seconds(kind: CellKind[Any], planned_s: float) -> float:
    """Returns the budget of the further rounds, after planned ones that take so long."""
    if not isinstance(kind, LiveKind):
        return 0
    given = kind.settings.measure.extra_seconds
    return max(EXTRA_SHARE * planned_s, LEAST_EXTRA * kind.cell_seconds) if given is None else given


class BlockRunner:
    def __init__(self, ledgers: Sequence[Ledger], gpus: GpuNeed | None, measure_all: str) -> None:
        """Takes a ledger for each variant. `measure_all` is the command that measures every cell again."""
        self._ledgers, self._kind = ledgers, ledgers[0].sweep.kind
        self._rounds = Rounds(ledgers, gpus, measure_all, self._spare_s)
        self._deadline = math.inf  # of the further rounds, once they have begun

    def measure(self) -> None:
        """Measures until every cell of every ledger has an outcome."""
        with closing(self._rounds):
            while self._planned_rounds() or self._further_round():
                pass
        for ledger in self._ledgers:
            ledger.close()

    def _announce(self, cells: Cells, why: str = "") -> None:
        if cells and self._kind.is_live:
            count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
            print(f"{self._kind.subject.name}: measuring {count}{why}", flush=True)

    def _planned_rounds(self) -> bool:
        cells = [(ledger.sweep, key) for ledger in self._ledgers for key in ledger.unfinished()]
        self._announce(cells)
        self._rounds.run(list(starts(cells)))
        return bool(cells)

    def _spare_s(self, ahead_s: float = 0) -> float:
        """Returns what the budget has left after work of `ahead_s`. An interrupted run's visits count too."""
        if self._deadline < math.inf:
            return max(self._deadline - time.monotonic() - ahead_s, 0)
        budget = extra_seconds(self._kind, ahead_s + sum(each.planned_s for each in self._ledgers))
        return max(budget - sum(each.further_s for each in self._ledgers), 0)

    def _further_round(self) -> bool:
        """Returns whether there was one. Only a budget that the user gave holds up the check of a visit."""
        if not extra_seconds(self._kind, 0):
            return False
        self._deadline = min(self._deadline, time.monotonic() + self._spare_s())
        number = 1 + max(ledger.last_round for ledger in self._ledgers)
        suspects = [(ledger.sweep, key) for ledger in self._ledgers for key in ledger.suspects()]
        cells = exempt = suspects if self._kind.settings.measure.extra_seconds is None else []
        for group in [*([each] for each in suspects), *self._undecided()]:
            more = list(dict.fromkeys(cells + group))
            if self._rounds.expected_s(list(starts(more, number))) >= self._spare_s():
                break
            cells = more
        for ledger in self._ledgers:
            ledger.further = {key for sweep, key in cells if sweep is ledger.sweep}
        self._announce(cells[: len(suspects)], " again, to check a visit that stood out")
        self._announce(cells[len(suspects) :], " again, to settle the answer")
        self._rounds.run(list(starts(cells, number)), math.inf if exempt else self._deadline)
        return bool(cells)

    def _undecided(self) -> list[Cells]:
        """Returns the cells of each open question. A choice of depth waits until every verdict is settled."""
        if not self._spare_s():
            return []
        found = [(each, ledger.sweep) for ledger in self._ledgers for each in ledger.open_questions()]
        found = [pair for pair in found if pair[0].is_verdict] or found
        found.sort(key=lambda pair: -pair[0].possible_gain)
        return [[(sweep, key) for key in question.keys] for question, sweep in found]
