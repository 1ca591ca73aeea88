"""What a block has of one sweep's cells: their visits so far, their records, and which are skipped.

Every visit is stored as it ends, and a later run goes on from there.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from speccost.core.errors import IN_REFERENCE
from speccost.core.files import copy_file
from speccost.core.record import Cell, Key, Result, differences, write_cell
from speccost.measuring.assemble import assemble
from speccost.measuring.history import RECORD, History, StoredCell
from speccost.measuring.order import reference_of
from speccost.measuring.worker import Reply


@dataclass
class Ledger:
    history: History
    keys: Sequence[Key]
    forced: Collection[Key]  # whose earlier visits do not count
    facts: dict[str, Any]
    reason_to_skip: Callable[[Key, list[Cell]], str | None]  # from the shallower cells
    outcomes: dict[Key, Path | str] = field(default_factory=dict)  # a record, or why there is none

    def __post_init__(self) -> None:
        history = self.history
        self.sweep = sweep = history.sweep
        self._parts = {key: {} if key in self.forced else history.parts(key) for key in self.keys}
        kept = (history.current(key) for key in sweep.keys if key not in self._parts)
        self._records = {each.cell.key: each.cell for each in kept if each}
        finished = [
            *self._records.values(),
            *(each.cell for parts in self._parts.values() for each in parts.values()),
        ]
        self._setup = next((cell.setup for cell in finished if cell.setup), None)
        self._referring: dict[Key, list[Key]] = {}
        for key in self.keys:
            if plain := reference_of(sweep, key):
                self._referring.setdefault(plain, []).append(key)
        self._untouched = set(self.keys)
        self._passed_over: dict[Key, Cell] = {}
        for key in self.keys:
            self._finish_if_whole(key)

    def unsettled(self) -> list[Key]:
        """A cell that a first round passed over is judged again, now that the shallower ones are whole."""
        self._passed_over = {}
        for key in sorted(self.keys):
            is_open = key not in self.outcomes and not self._visits(key)
            if is_open and all(other in self._records for other in self.sweep.shallower(key)):
                self._skips(key)
        return [key for key in self.keys if key not in self.outcomes]

    def _slots(self, key: Key, visit: int) -> list[tuple[Key, str]]:
        """Returns the parts that still want this visit: the cell's own, and its use as a reference."""
        slots = [
            (key, f"visit{visit}"),
            *((each, f"reference{visit}") for each in self._referring.get(key, [])),
        ]
        return [
            (cell, name)
            for cell, name in slots
            if cell in self._parts
            and cell not in self.outcomes
            and cell not in self._passed_over
            and name not in self._parts[cell]
        ]

    def wants(self, key: Key, visit: int) -> bool:
        return bool(self._slots(key, visit)) and not (visit == 1 and self._skips(key))

    def objection(self, setup: dict[str, Any], measure_all: str) -> str | None:
        """Returns why a start with this setup must not measure. `measure_all` measures every cell again."""
        sweep, self._setup = self.sweep, self._setup or setup
        if changed := differences(setup, self._setup):
            return (
                f"was refused: this machine differs from that of the finished cells in {changed}. To measure "
                f"them all here: {measure_all}"
            )
        if changed := differences(sweep.kind.inputs(), sweep.inputs_here):
            return f"was refused: a file changed during the run: {changed}"
        return None

    def fail(self, key: Key, visit: int, failure: str) -> None:
        for cell, _ in self._slots(key, visit):
            self.outcomes[cell] = failure if cell == key else f"{failure}\n{IN_REFERENCE}"

    def keep(self, key: Key, index: int, reply: Reply, seconds: float) -> None:
        visit = reply.visit
        assert visit
        run = visit.run | {"seconds": seconds}
        cell = self._new_cell(key, visit.result, visits=[visit], setup=reply.setup, facts=self.facts, run=run)
        if not self.sweep.kind.is_live:
            self._finish(key, cell.model_copy(update={"visits": []}), None)
            return
        for owner, name in self._slots(key, index):
            self._parts[owner][name] = self._write(owner, name, cell, reply.samples.table(key, index))
            self._finish_if_whole(owner)

    def _new_cell(self, key: Key, result: Result, **fields: Any) -> Cell:
        sweep, generation = self.sweep, self.history.generation
        return Cell(
            key=key,
            result=result,
            settings=sweep.made_under,
            digest=sweep.cell_digest,
            generation=generation,
            **fields,
        )

    def _write(self, key: Key, name: str, cell: Cell, samples: pa.Table | None) -> StoredCell:
        if key in self._untouched and not self._parts[key]:
            self.history.discard_parts(key)  # those of an earlier attempt
        self._untouched.discard(key)
        write_cell(path := self.history.part_path(key, name), cell, samples)
        return StoredCell(path, cell)

    def _visits(self, key: Key) -> list[tuple[StoredCell, StoredCell | None]]:
        parts, indices = self._parts[key], range(1, self.sweep.kind.visits + 1)
        return [(parts[f"visit{at}"], parts.get(f"reference{at}")) for at in indices if f"visit{at}" in parts]

    def _finish_if_whole(self, key: Key) -> None:
        visits, wanted = (
            self._visits(key),
            self.sweep.kind.visits * (1 + bool(reference_of(self.sweep, key))),
        )
        if len(self._parts[key]) >= wanted or any(own.cell.result.status != "measured" for own, _ in visits):
            self._finish(key, *assemble(visits))

    def _finish(self, key: Key, cell: Cell, samples: pa.Table | None) -> None:
        path = self._write(key, RECORD, cell, samples).path
        if cell.result.status != "skipped":
            copy_file(path, self.history.new_copy(key))
        self._records[key], self.outcomes[key] = cell, path

    def _skips(self, key: Key) -> bool:
        shallower = []
        for other in self.sweep.shallower(key):
            visits = self._visits(other) if other in self._parts and other not in self.outcomes else []
            if not (
                cell := assemble(visits)[0]
                if visits
                else self._records.get(other) or self._passed_over.get(other)
            ):
                return False
            shallower.append(cell)
        if not (shallower and (reason := self.reason_to_skip(key, shallower))):
            return False
        run = {"basis": self.sweep.skip_basis(shallower)}
        skipped = self._new_cell(key, Result(status="skipped", reason=reason), run=run)
        if all(other in self._records for other in self.sweep.shallower(key)):
            self._finish(key, skipped, None)
            print(f"{self.sweep.name} {key}: skipped ({reason})", flush=True)
        else:
            self._passed_over[key] = skipped
        return True
