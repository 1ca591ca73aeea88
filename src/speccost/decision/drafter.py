"""One drafter of a subject: its cost surface, what its server can run, and its best depth at each width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from speccost.planning.decisions import Candidate, Verdict, step_for
from speccost.planning.planner import Decision, Planner
from speccost.planning.surface import CostSurface, neighbours
from speccost.subjects.capabilities import Capabilities
from speccost.subjects.kind import Kind
from speccost.subjects.prediction import PredictionKind
from speccost.subjects.variants import label_of
from speccost.tables.table import CostTable

Contexts = Mapping[float, float]  # each with its share of the traffic


@dataclass(frozen=True)
class DrafterCosts:
    kind: Kind[Any]  # of any of its variants
    tables: Sequence[CostTable]  # from the shortest context to the longest
    surface: CostSurface
    server: Capabilities

    @property
    def name(self) -> str | None:
        draft, variant = self.kind.drafter, self.kind.variant
        if not variant and isinstance(mapping := getattr(self.kind.subject, "draft", None), dict):
            return label_of(mapping)
        return draft and (variant.drafter if variant else draft.rstrip("/").rpartition("/")[2])

    @cached_property
    def widths(self) -> list[int]:
        return sorted({n for each in self.tables for n in each.frame["n"]})

    @cached_property
    def depths(self) -> list[int]:
        return sorted({k for each in self.tables for k in each.frame["k"]})

    @property
    def is_predicted(self) -> bool:
        return isinstance(self.kind, PredictionKind)

    @cached_property
    def acceptance_source(self) -> str | None:
        return next(
            (source for each in self.tables for source in each.frame["acceptance_source"] if source), None
        )

    def candidate(self, contexts: Contexts, n: int, k: int, is_drafting: bool = False) -> Candidate:
        found = Candidate.of(n, k, step_for(self.surface, contexts, n, k, is_drafting))
        if not k:
            return found
        tables = {each.context: each for each in self.tables}
        weights = neighbours(list(tables), max(contexts, key=contexts.__getitem__))
        between = tables[max(weights, key=weights.__getitem__)].provenance.between
        return replace(
            found,
            acceptance_source=self.acceptance_source,
            token_noise_against={a + b - k: margin for a, b, margin in between if k in (a, b)},
            is_predicted=self.is_predicted,
        )

    def zero_tier(self, contexts: Contexts, n: int) -> Candidate | None:
        """Returns k=0 with the drafter loaded, where that has a cost of its own."""
        loaded, plain = (self.candidate(contexts, n, 0, is_drafting) for is_drafting in (True, False))
        return None if loaded == plain else loaded

    def plan(self, contexts: Contexts) -> list[Decision]:
        planner = Planner(self.kind.settings.plan)
        decisions = [
            planner.decide(n, [self.candidate(contexts, n, k) for k in self.depths]) for n in self.widths
        ]
        if all(each.verdict != Verdict.SPECULATE for each in decisions):
            return decisions
        tiers = (self.zero_tier(contexts, each.n) for each in decisions)
        return [
            planner.in_a_schedule(each, tier) if tier else each
            for each, tier in zip(decisions, tiers, strict=True)
        ]
