"""The sweep of a subject or of one of its variants: its grid, its files, and the digests that make them current.

A cell's digest is of its settings, so neither modification times nor Snakemake's bookkeeping decide anything.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from speccost.core.errors import Refusal
from speccost.core.files import digest
from speccost.core.record import METHOD_VERSION, Cell, Key, read_cell
from speccost.core.store import find_stamp
from speccost.subjects.config import config_of
from speccost.subjects.kind import LOGS, RESULTS, CellKind
from speccost.subjects.traffic import TrafficKind


class Sweep:
    """`speccost report` sets its grid, its files and its caveats to those of the cells that are stored."""

    def __init__(self, kind: CellKind[Any]) -> None:
        self.kind, self.settings, self.name, self.folder = kind, kind.settings, kind.name, kind.folder
        self.answering = kind if isinstance(kind, TrafficKind) else None
        self.place, self.logs = str(self.folder.relative_to(RESULTS)), LOGS / kind.subject.name
        # Shared by the variants, so that a context or drafter keeps its records when it joins or leaves a list.
        self.history: Path = RESULTS / kind.subject.name / "history"
        self.method, self.caveats = METHOD_VERSION, list[str]()

    @cached_property
    def keys(self) -> list[Key]:
        return self.kind.keys()

    @cached_property
    def max_depth(self) -> int:
        return max(self.depths)

    @cached_property
    def depths(self) -> list[int]:
        return self.kind.depths

    @property
    def is_pruned(self) -> bool:
        return self.settings.search == "pruned" and self.kind.is_live

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.parquet"

    def cell_path(self, key: Key) -> Path:
        return self.path(f"cells/{key.stem}")

    def paths(self, keys: Iterable[Key]) -> list[str]:
        return [str(self.cell_path(key)) for key in keys]

    @cached_property
    def cell_files(self) -> dict[Key, Path]:
        """The records that its tables are made from."""
        return {key: self.cell_path(key) for key in self.keys}

    @cached_property
    def trace_file(self) -> Path | None:
        return self.path("acceptance") if self.trace_settings else None

    @property
    def trace_depths(self) -> list[int]:
        """The depths at which this run can measure acceptance."""
        return self.answering.trace_depths if self.answering and self.trace_settings else []

    @cached_property
    def published(self) -> dict[Key, Cell]:
        """The grid's records in cells/ that can be read, under whatever settings."""
        cells = {}
        for key in self.keys:
            with suppress(Refusal):
                cells[key] = read_cell(self.cell_path(key))
        return cells

    @cached_property
    def inputs_here(self) -> dict[str, str | None]:
        return self.kind.inputs()

    @cached_property
    def inputs(self) -> dict[str, str]:
        """A file that is not on this machine has not changed: the stored cells supply its fingerprint."""
        here = {name: found for name, found in self.inputs_here.items() if found}
        for cell in self.published.values() if len(here) < len(self.inputs_here) else ():
            both: dict[str, str] = cell.settings.get("inputs", {}) | here
            if len(both) > len(here) and digest(self._made_under(both, with_defaults=False)) == cell.digest:
                return both
        return here

    def _made_under(self, inputs: Mapping[str, str], with_defaults: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"mode": "json", "exclude_defaults": not with_defaults}
        settings, kind = self.settings, self.kind
        made_under = {"subject": kind.subject.model_dump(exclude=set(kind.free_keys), **options)}
        if kind.is_live:
            measure = settings.measure.model_dump(exclude=settings.measure.free_keys, **options)
            made_under |= {"measure": measure, "energy": settings.energy != "off", "seed": settings.seed}
        return made_under | {"inputs": inputs, "method_version": self.method}

    @cached_property
    def made_under(self) -> dict[str, Any]:
        """All that decides what a cell measures."""
        return self._made_under(self.inputs, with_defaults=True)

    @cached_property
    def cell_digest(self) -> str:
        # Without the defaults, so that a release with a new key does not void old cells.
        return digest(self._made_under(self.inputs, with_defaults=False))

    @cached_property
    def digest(self) -> str:
        """The digest of sweep.parquet, which keeps the whole configuration."""
        return digest([self.cell_digest, config_of(self.kind)])

    @cached_property
    def trace_settings(self) -> dict[str, Any] | None:
        """A prompt file that is not on this machine has not changed: the stored trace supplies its fingerprint."""
        settings = self.answering.trace_settings if self.answering else None
        if settings and not settings["prompts_content"] and (stamp := find_stamp(self.path("acceptance"))):
            return settings | {"prompts_content": stamp.provenance.get("settings", {}).get("prompts_content")}
        return settings

    @cached_property
    def trace_basis(self) -> str:
        """The digest of those settings of the cells that acceptance depends on too."""
        made_under = self._made_under(self.inputs, with_defaults=False)
        return digest([made_under[part] for part in ("subject", "inputs", "method_version")])

    @cached_property
    def trace_digest(self) -> str:
        return digest([self.trace_basis, self.trace_settings])

    def shallower(self, key: Key) -> list[Key]:
        """Returns the cells from which a pruned search decides whether to measure this one."""
        return [Key(key.n, k, 1) for k in self.depths if k < key.k] if self.is_pruned else []

    def skip_basis(self, shallower: Iterable[Cell]) -> str:
        """Returns a digest of all that the decision to skip a cell rests on."""
        settings, kind = self.settings, self.kind
        results = [[cell.result.wall_ms, cell.result.reason] for cell in shallower]
        search = settings.search, settings.plan.model_dump(), settings.energy_instrument
        tokens = self.trace_settings, kind.given_acceptance and kind.given_acceptance.rates
        return digest(
            [results, search, *tokens, *(["mixed"] if kind.variant and kind.variant.is_mixed else [])]
        )
