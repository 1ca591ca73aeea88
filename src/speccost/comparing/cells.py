"""One cell in two cost tables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from speccost.comparing.changes import Change
from speccost.core.estimate import Estimate
from speccost.core.record import PRICED
from speccost.timing.interval import BLOCKS

COMPARED = {"wall_ms": "ms", "step_j": "J", "tokens_per_step": "tokens", "speedup": "speedup"}
TOKENS = "tokens_per_step"
Row = Mapping[str, Any]


def _change(before: Row, after: Row, column: str) -> Change:
    rows, is_cost = (before, after), column != TOKENS
    change = Change("cell", before[column], after[column], is_cost=is_cost)
    spreads = [each.spread for row in rows if (each := Estimate.of(row, column))]
    if all(
        row["status"] == "predicted" or (not is_cost and row["acceptance_source"] == "given") for row in rows
    ):
        change.spread = 0  # two predictions share their error
    elif spreads[0] is not None and spreads[1] is not None:
        # An interval from visits is already that of the difference between two runs.
        halved = is_cost and all(row["visits"] for row in rows)
        change.spread = math.hypot(spreads[0], spreads[1]) / math.sqrt(1 + halved)
        change.freedom = sum((row["visits"] or row["repeats"] or 1) - 1 or BLOCKS - 1 for row in rows)
    return change


@dataclass
class CellPair:
    drafters: str  # names the drafter and the context, where there are several
    n: int
    k: int
    before: Row | None
    after: Row | None
    changes: dict[str, Change] = field(default_factory=dict)  # by column

    @property
    def statuses(self) -> list[str]:
        return [row["status"] if row else "absent" for row in (self.before, self.after)]

    @property
    def priced(self) -> tuple[Row, Row] | None:
        is_priced = set(self.statuses) <= set(PRICED)
        return (self.before, self.after) if self.before and self.after and is_priced else None

    def differences(self, floor: float) -> list[str]:
        """Returns what differs in either direction, by each figure's own intervals."""
        if not self.priced:
            return [" to ".join(self.statuses)] * (len(set(self.statuses)) > 1)
        found = []
        for column, unit in COMPARED.items():
            old, new = (row[column] for row in self.priced)
            if old and new:
                highs = ((row[f"{column}_high"] or row[column]) - row[column] for row in self.priced)
                # Two predictions share their error, so it cannot explain a difference between them.
                noise = 0 if set(self.statuses) == {"predicted"} else math.hypot(*highs)
                found += [unit] * (abs(new - old) > max(noise, floor * old))
            elif (old or new) and column != "speedup":  # format 1 has none, and it follows from the others
                found.append(f"{unit} on one side only")
        return found

    def note_changes(self, with_tokens: bool) -> None:
        """The speedup is not among them: it also falls when k=0 gets faster."""
        columns = ["wall_ms", "step_j", *[TOKENS] * (with_tokens and self.k > 0)]
        if rows := self.priced:
            self.changes = {name: _change(*rows, name) for name in columns if all(row[name] for row in rows)}

    @property
    def regressions(self) -> list[str]:
        """What is clearly worse, once the changes are judged. A dearer step is not, if its tokens come cheaper."""
        if not self.priced:
            return ["no longer fits"] * (self.statuses[0] in PRICED and self.statuses[1] == "infeasible")
        old, new = (row[TOKENS] for row in self.priced)
        more_tokens = new / old if old and new else 1
        return [
            COMPARED[column]
            for column, change in self.changes.items()
            if change.verdict == "worse"
            and (not change.is_cost or change.after / change.before > more_tokens)
        ]
