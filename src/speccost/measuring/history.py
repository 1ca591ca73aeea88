"""Every record that a sweep has on disk, and which of them are current.

    cells/                       the records that the tables are made from
    unfinished/DIGEST/CELL/      a cell's visits so far, and then its record until the cell's job takes it
    history/DIGEST/              a copy of every record ever finished

Measuring everything again starts a new generation. It begins with its first finished visit, so a run that
measured nothing voids nothing, and from then on the records of earlier generations are stale.
"""

import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from speccost.core.errors import Refusal
from speccost.core.record import Cell, Key, read_cell
from speccost.core.store import carries, find_stamp
from speccost.measuring.order import reference_of
from speccost.measuring.sweep import Sweep

RECORD = "record"


class StoredCell(NamedTuple):
    path: Path
    cell: Cell


def key_of(record: Path) -> Key | None:
    """Returns the key of a record in any of the three places, and None for any other file."""
    name = record.parent.name if record.stem == RECORD else record.name
    return Key.of(name) if re.fullmatch(r"n\d+_k\d+_r\d+(\.\d+)?(\.parquet)?", name) else None


def read_stored(path: Path) -> StoredCell | None:
    with suppress(Refusal):
        return StoredCell(path, read_cell(path))
    return None


def trace_copy(sweep: Sweep, digest: str) -> Path:
    return sweep.history / digest / "acceptance.parquet"


class History:
    """A sweep's records as they were on disk when it was first asked."""

    def __init__(self, sweep: Sweep, generation: int | None = None) -> None:
        self.sweep = sweep
        self._archive = sweep.history / sweep.cell_digest
        self._unfinished = sweep.folder / "unfinished" / sweep.cell_digest
        if generation is not None:
            self.generation = generation

    def new_copy(self, key: Key) -> Path:
        return self._archive / f"{key.stem}.{time.time_ns()}.parquet"

    def part_path(self, key: Key, name: str) -> Path:
        return self._unfinished / key.stem / f"{name}.parquet"

    def discard_parts(self, key: Key) -> None:
        shutil.rmtree(self._unfinished / key.stem, ignore_errors=True)

    @cached_property
    def _parts(self) -> dict[Key, dict[str, StoredCell]]:
        parts: dict[Key, dict[str, StoredCell]] = {}
        for stored in filter(None, map(read_stored, self._unfinished.glob("n*/[a-z]*.parquet"))):
            parts.setdefault(Key.of(stored.path.parent), {})[stored.path.stem] = stored
        return parts

    def parts(self, key: Key) -> dict[str, StoredCell]:
        """Returns the visits that an interrupted or failed run finished."""
        found = self._parts.get(key, {})
        return {name: each for name, each in found.items() if self._is_of_today(each.cell) and name != RECORD}

    def _is_of_today(self, cell: Cell) -> bool:
        """Says whether it is of this generation, and of today's prompts if their text can change its cost."""
        text, today = cell.run.get("text"), self.sweep.answering and self.sweep.answering.text_mark
        return cell.generation == self.generation and (not (text and today) or text == today)

    @cached_property
    def _newest_copies(self) -> dict[str, Path]:
        return {path.name.partition(".")[0]: path for path in sorted(self._archive.glob("n*.parquet"))}

    @cached_property
    def _records(self) -> dict[Key, StoredCell]:
        """Each cell's newest record under today's settings. A cell that was deleted is not brought back."""
        sweep, records = self.sweep, {}
        is_new = not (sweep.path("sweep").exists() or (sweep.folder / "cells").exists())
        has_had_lists = (sweep.history.parent / "variants").exists()
        for key in sweep.keys:
            stored, cell = self._parts.get(key, {}).get(RECORD), sweep.published.get(key)
            if not stored and cell and cell.digest == sweep.cell_digest:
                stored = StoredCell(sweep.cell_path(key), cell)
                # It may have been measured again while it stood in another folder, in or out of a list.
                copy = self._newest_copies.get(key.stem) if has_had_lists else None
                if copy and (newest := read_stored(copy)) and cell.result.status != "skipped":
                    stored = newest if newest.cell.content != cell.content else stored
            elif not stored and (cell or is_new) and key.stem in self._newest_copies:
                stored = read_stored(self._newest_copies[key.stem])
            if stored:
                records[key] = stored
        return records

    @cached_property
    def _generations(self) -> list[tuple[Key, int]]:
        """The generation of each record, also of those outside today's grid, which may come back into it."""
        sweep, found = self.sweep, list(self._records.items())
        found += [(key, each) for key, parts in self._parts.items() for each in parts.values()]
        for path in sweep.folder.glob("cells/n*.parquet"):
            if (key := key_of(path)) and key not in sweep.published and (stored := read_stored(path)):
                found.append((key, stored))
        return [(key, cell.generation) for key, (_, cell) in found if cell.digest == sweep.cell_digest]

    @cached_property
    def generation(self) -> int:
        return max((generation for _, generation in self._generations), default=0)

    def next_generation(self) -> int:
        """A running server is measured again a depth at a time, and those runs make one generation."""
        newest = [key for key, generation in self._generations if generation == self.generation]
        return self.generation + any(map(self.sweep.kind.can_measure, newest))

    def current(self, key: Key) -> StoredCell | None:
        stored = self._records.get(key)
        if not stored or not self._is_of_today(stored.cell):
            return None
        kind, is_measured = self.sweep.kind, stored.cell.result.status == "measured"
        lacks_prefill = all(visit.prefill is None for visit in stored.cell.visits)
        if is_measured and kind.load and kind.times_prefill(key.n, key.k) and lacks_prefill:
            return None
        if is_measured and reference_of(self.sweep, key):
            # k=0 lacks its tier of 0 if it was measured while it was the only depth.
            return stored if stored.cell.run.get("reference_was_started") else None
        if stored.cell.result.status != "skipped":
            return stored
        shallower = [self._records[each].cell for each in self.sweep.shallower(key) if each in self._records]
        if any(cell.generation != self.generation for cell in shallower):
            return None
        return stored if stored.cell.run.get("basis") == self.sweep.skip_basis(shallower) else None

    def waiting(self) -> list[Key]:
        """Returns the cells that only a later run can measure, such as another depth of a running server."""
        sweep = self.sweep
        later = [key for key in sweep.keys if not sweep.kind.can_measure(key)]
        untraced = (
            set(self.untraced({key.k for key in later if key.k})) if later and sweep.trace_settings else ()
        )
        return [key for key in later if key.k in untraced or not self.current(key)]

    def untraced(self, depths: Iterable[int], *paths: Path) -> list[int]:
        """Returns the depths whose acceptance is in none of these files: by default, the trace and its copy."""
        sweep, traced = self.sweep, set[int]()
        # A server that is measured again may have been replaced behind its address.
        least = self.generation if sweep.kind.one_depth_a_start else 0
        for stamp in map(
            find_stamp, paths or (sweep.path("acceptance"), trace_copy(sweep, sweep.trace_digest))
        ):
            reach = stamp and stamp.provenance.get("reach")
            if stamp and stamp.digest == sweep.trace_digest and not (reach and reach < sweep.max_depth):
                traced |= {
                    depth for depth, generation in stamp.provenance.get("depths", []) if generation >= least
                }
        return [depth for depth in depths if depth not in traced]

    def unsettled(self) -> set[Path]:
        """Returns the cells and the trace that are not both current and in their places."""
        sweep, trace = self.sweep, self.sweep.trace_file
        paths = {sweep.cell_path(key) for key in sweep.keys if not self.is_published(key)}
        if trace and (not carries(trace, sweep.trace_digest) or self.untraced(sweep.trace_depths, trace)):
            paths.add(trace)
        return paths

    def is_published(self, key: Key) -> bool:
        return bool((stored := self.current(key)) and stored.path == self.sweep.cell_path(key))

    def is_unreadable(self, key: Key) -> bool:
        """Such a file is left for validation to name, and is not overwritten unasked."""
        return key not in self.sweep.published and self.sweep.cell_path(key).exists()

    def was_skipped(self, key: Key) -> bool:
        return key in self._records and self._records[key].cell.result.status == "skipped"
