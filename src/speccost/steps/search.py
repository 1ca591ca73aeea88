"""Tells a measure job where a visit could still change the answer, from the cost table of its cells so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from speccost.core.record import Cell, Key, OpenQuestion
from speccost.core.store import carries
from speccost.measuring.history import trace_copy
from speccost.measuring.sweep import Sweep
from speccost.planning.decisions import Reason
from speccost.planning.search import open_questions, reason_to_skip
from speccost.steps.tables import acceptance_of, untraced_acceptance
from speccost.tables.acceptance import Acceptance
from speccost.tables.cost import cost_table
from speccost.tables.records import pick_instrument, records_frame, visits_frame
from speccost.tables.table import read_frame


@dataclass
class TableSearch:
    sweep: Sweep

    @cached_property
    def _traced(self) -> Acceptance | None:
        """The trace's own job may not have put it in its place yet."""
        sweep, digest = self.sweep, self.sweep.trace_digest
        paths = (trace_copy(sweep, digest), sweep.trace_file) if sweep.trace_file else ()
        return next((acceptance_of(sweep, read_frame(path)) for path in paths if carries(path, digest)), None)

    def _table(self, cells: Sequence[Cell]) -> tuple[pl.DataFrame, Acceptance | None]:
        settings, source = self.sweep.settings, self.sweep.kind.acceptance_source
        instrument = pick_instrument(cells, settings.energy, settings.energy_instrument)
        records = records_frame(cells, instrument)
        tokens = self._traced or untraced_acceptance(self.sweep, records)
        return cost_table(records, visits_frame(cells, instrument), tokens, source), tokens

    def reason_to_skip(self, key: Key, shallower: Sequence[Cell]) -> str | None:
        table, tokens = self._table(shallower)
        known = dict(tokens.frame.select("k", "tokens_per_step").iter_rows()).get(key.k) if tokens else None
        reason, variant = (
            reason_to_skip(table, key.k, known, self.sweep.settings.plan),
            self.sweep.kind.variant,
        )
        # A depth that loses at this context may still be the best for the mix, which needs its cost at every one.
        return None if reason == Reason.SUBSUMED and variant and variant.is_mixed else reason

    def open_questions(self, cells: Sequence[Cell]) -> list[OpenQuestion]:
        if not any(cell.key.k and cell.result.status == "measured" for cell in cells):
            return []
        (table, tokens), settings = self._table(cells), self.sweep.settings
        return open_questions(
            table, tokens.between if tokens else {}, settings.plan, settings.measure.precision
        )
