"""What a block has of one sweep's cells: their visits so far, and which of them want another.

Every visit is stored as it ends, and a later run goes on from there. The records are made when no cell wants more.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from speccost.core.errors import IN_REFERENCE
from speccost.core.files import copy_file
from speccost.core.record import Cell, Key, OpenQuestion, Result, differences, write_cell
from speccost.measuring.assemble import StoredVisit, assemble
from speccost.measuring.history import RECORD, History, StoredCell
from speccost.measuring.order import reference_of
from speccost.measuring.review import Review, review
from speccost.measuring.worker import Reply

BUSY = "the machine stayed busy"


class Search(Protocol):
    """Says where a visit could still change the answer."""

    def reason_to_skip(self, key: Key, shallower: Sequence[Cell]) -> str | None: ...

    def open_questions(self, cells: Sequence[Cell]) -> list[OpenQuestion]: ...


def _round_of(part: str) -> int:
    return int(part.removeprefix("visit").removeprefix("reference"))


@dataclass
class Ledger:
    history: History
    keys: Sequence[Key]
    forced: Collection[Key]  # whose earlier visits do not count
    facts: dict[str, Any]
    search: Search
    outcomes: dict[Key, Path | str] = field(default_factory=dict)  # a record, or why there is none
    shared: dict[Key, str] = field(default_factory=dict)  # the cause, where one may fail many cells
    further: set[Key] = field(default_factory=set)  # those that want the round after the planned ones

    def __post_init__(self) -> None:
        history = self.history
        self.sweep = sweep = history.sweep
        self._planned = sweep.kind.visits
        self._parts = {key: {} if key in self.forced else history.parts(key) for key in self.keys}
        kept = (history.current(key) for key in sweep.keys if key not in self._parts)
        self._records = {each.cell.key: each.cell for each in kept if each}
        parts = [(name, each.cell) for own in self._parts.values() for name, each in own.items()]
        finished = [*self._records.values(), *(cell for _, cell in parts)]
        self._setup = next((cell.setup for cell in finished if cell.setup), None)
        self.last_round, self.planned_s, self.further_s = self._planned, 0.0, 0.0
        self.stored_s = [cell.run["seconds"] for _, cell in parts]  # of an interrupted run's visits
        for name, cell in parts:
            self._count(_round_of(name), cell.run["seconds"] if name.startswith("visit") else 0)
        self._referring: dict[Key, list[Key]] = {}
        for key in self.keys:
            if plain := reference_of(sweep, key):
                self._referring.setdefault(plain, []).append(key)
        self._untouched = set(self.keys)
        self._passed_over: dict[Key, Cell] = {}
        self._given_up: set[Key] = set()  # whose further visit failed
        self._assembled: dict[tuple[Key, int, int | None], Cell] = {}
        self._review = Review({}, {})
        for key in self.keys:
            self._finish_if_unmeasured(key)

    def _count(self, number: int, seconds: float) -> None:
        self.last_round = max(self.last_round, number)
        if number > self._planned:
            self.further_s += seconds
        else:
            self.planned_s += seconds

    def unfinished(self) -> list[Key]:
        """Takes stock of the visits so far, and returns the cells that lack planned ones.

        A cell that was passed over is judged again, by all that is now known of the shallower ones.
        """
        visits = {key: cell.visits for key, cell in self._records.items() if cell.result.status == "measured"}
        visits |= {
            key: [each.visit for each in self._visits(key)] for key in self.keys if self._is_whole(key)
        }
        self._review = review(visits, self.sweep.kind)
        self._passed_over = {}
        lacking = [key for key in sorted(self.keys) if key not in self.outcomes and not self._is_whole(key)]
        return [key for key in lacking if not self._skips(key)]

    def _is_whole(self, key: Key) -> bool:
        """Says whether the cell has its planned visits, and no record yet."""
        return key in self._parts and key not in self.outcomes and len(self._visits(key)) >= self._planned

    def _next_of(self, cell: Key) -> list[Key]:
        """Returns the repeat that gets the cell's further visits, if there is one."""
        repeats = (cell._replace(repeat=each) for each in range(self.sweep.settings.repeats, 0, -1))
        return [
            key for key in [each for each in repeats if self._is_whole(each)][:1] if key not in self._given_up
        ]

    def suspects(self) -> list[Key]:
        """Returns the cells that have to be measured again, to see whether a visit that stood out recurs."""
        return [
            key
            for suspect in self._review.suspect
            if self._is_whole(suspect)
            for key in self._next_of(suspect)
        ]

    def open_questions(self) -> list[OpenQuestion]:
        """Returns those that a visit to this block's cells could help to settle. A width with a suspect waits."""
        waiting = {key.n for key in self.suspects()}
        known = [*self._records, *self._passed_over, *filter(self._is_whole, self.keys)]
        found = (
            each._replace(keys=[key for cell in each.keys for key in self._next_of(cell)])
            for each in self.search.open_questions([cell for cell in map(self._so_far, known) if cell])
        )
        return [each for each in found if each.keys and each.keys[0].n not in waiting]

    def _slots(self, key: Key, number: int) -> list[tuple[Key, str]]:
        """Returns the parts that still want this round's visit: the cell's own, and its use as a reference."""
        slots = [
            (key, f"visit{number}"),
            *((each, f"reference{number}") for each in self._referring.get(key, [])),
        ]
        return [
            (cell, name)
            for cell, name in slots
            if cell in (self._parts if number <= self._planned else self.further)
            and cell not in self.outcomes
            and cell not in self._passed_over
            and name not in self._parts[cell]
        ]

    def wants(self, key: Key, number: int) -> bool:
        return bool(self._slots(key, number)) and not (number == 1 and self._skips(key))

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

    def note(self, key: Key, number: int, reply: Reply, seconds: float) -> None:
        """Stores a visit, or its failure. A further visit that fails leaves its cell with those that it has."""
        self._count(number, seconds)
        slots = self._slots(key, number)
        if visit := reply.visit:
            run = visit.run | {"seconds": seconds}
            cell = self._new_cell(
                key, visit.result, visits=[visit], setup=reply.setup, facts=self.facts, run=run
            )
            if not self.sweep.kind.is_live:
                self._finish(key, cell.model_copy(update={"visits": []}), None)
                return
            for owner, name in slots:
                self._parts[owner][name] = self._write(owner, name, cell, reply.samples.table(key, number))
                self._finish_if_unmeasured(owner)
        elif number > self._planned:
            self._given_up.update(owner for owner, _ in slots)
            self.further -= self._given_up
        else:
            for owner, _ in slots:
                is_own = owner == key or reply.is_disturbed or reply.is_of_start
                self.outcomes[owner] = f"{reply.failure}" if is_own else f"{reply.failure}\n{IN_REFERENCE}"
                if reply.is_disturbed or reply.is_of_start:
                    self.shared[owner] = BUSY if reply.is_disturbed else f"{reply.failure}"

    def close(self) -> None:
        """Makes the records. Those that were passed over come last, since they rest on the others."""
        for key in filter(self._is_whole, self.keys):
            self._finish(key, *assemble(self._visits(key), self._review.set_aside.get(key)))
        for key, cell in self._passed_over.items():
            self._finish(key, cell, None)
            print(f"{self.sweep.name} {key}: skipped ({cell.result.reason})", flush=True)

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

    def _visits(self, key: Key) -> list[StoredVisit]:
        """Returns the cell's visits in order, without one that still lacks its reference."""
        parts, is_alone = self._parts.get(key, {}), not reference_of(self.sweep, key)
        numbers = sorted(_round_of(name) for name in parts if name.startswith("visit"))
        visits = (StoredVisit(parts[f"visit{at}"], parts.get(f"reference{at}")) for at in numbers)
        return [each for each in visits if is_alone or each.reference or not each.is_measured]

    def _finish_if_unmeasured(self, key: Key) -> None:
        if not all(each.is_measured for each in self._visits(key)):
            self._finish(key, *assemble(self._visits(key)))

    def _finish(self, key: Key, cell: Cell, samples: pa.Table | None) -> None:
        path = self._write(key, RECORD, cell, samples).path
        if cell.result.status != "skipped":
            copy_file(path, self.history.new_copy(key))
        self._records[key], self.outcomes[key] = cell, path

    def _so_far(self, key: Key) -> Cell | None:
        """Returns the cell's record, or what its visits so far would give."""
        if key in self.outcomes or not (visits := self._visits(key)):
            return self._records.get(key) or self._passed_over.get(key)
        state = key, len(visits), self._review.set_aside.get(key)
        if state not in self._assembled:
            self._assembled[state] = assemble(visits, state[2])[0]
        return self._assembled[state]

    def _skips(self, key: Key) -> bool:
        found = [] if self._visits(key) else list(map(self._so_far, self.sweep.shallower(key)))
        shallower = [cell for cell in found if cell]
        if not (found and all(found) and (reason := self.search.reason_to_skip(key, shallower))):
            return False
        run = {"basis": self.sweep.skip_basis(shallower)}
        self._passed_over[key] = self._new_cell(key, Result(status="skipped", reason=reason), run=run)
        return True
