"""One subject of the configuration, with all its drafters and contexts."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from speccost.measuring.sweep import Sweep
from speccost.subjects.kind import LOGS, RESULTS, CellKind, Kind


class Study:
    """Without a list of drafters or contexts it has one variant, whose folder is its own."""

    def __init__(self, kinds: Sequence[Kind[Any]], sweeps: Sequence[Sweep]) -> None:
        """A prediction has no sweeps."""
        self.kinds, self.sweeps = list(kinds), list(sweeps)
        self.settings, self.load, self.name = kinds[0].settings, kinds[0].load, str(kinds[0].subject.name)
        self.folder, self.logs = RESULTS / self.name, LOGS / self.name

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.parquet"


def studies_of(kinds: Iterable[Kind[Any]]) -> list[Study]:
    subjects = [list(own) for _, own in groupby(kinds, lambda kind: kind.subject.name)]
    return [Study(own, [Sweep(kind) for kind in own if isinstance(kind, CellKind)]) for own in subjects]
