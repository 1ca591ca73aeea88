"""One subject's recommendation, with the stored tables behind it. A table is read when it is first needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from speccost.core.store import Stamp
from speccost.decision.option import Scenario
from speccost.decision.recommend import Recommendation
from speccost.measuring.study import Study
from speccost.subjects.kind import Kind
from speccost.tables.table import CostTable, read_frame


@dataclass(frozen=True)
class Evidence:
    recommendation: Recommendation
    study: Study
    trials: Stamp | None  # of `confirm`, if it tried this recommendation

    @property
    def scenario(self) -> Scenario:
        return self.recommendation.plain.scenario

    @cached_property
    def variants(self) -> list[tuple[Kind[Any], CostTable]]:
        return [(kind, CostTable.read(kind.folder / "cost_table.parquet")) for kind in self.study.kinds]

    @property
    def chosen(self) -> list[tuple[Kind[Any], CostTable]]:
        """The variants of the recommended drafter."""
        return [
            (kind, table) for kind, table in self.variants if kind.drafter == self.recommendation.plain.draft
        ]

    def frame(self, name: str) -> pl.DataFrame:
        return read_frame(self.study.path(name))

    def own(self, name: str) -> pl.DataFrame:
        """Returns the recommended drafter's rows of one of the subject's tables."""
        return self.frame(name).filter(pl.col("draft").eq_missing(self.recommendation.plain.draft))


def evidence_of(
    recommendation: Recommendation, studies: Sequence[Study], trials_of: Callable[[Study], Stamp | None]
) -> list[Evidence]:
    """Returns that of each subject, with the best first."""
    by_name = {study.name: study for study in studies}
    parts = [(each, by_name[each.name]) for each in recommendation.by_subject or [recommendation]]
    return [Evidence(each, study, trials_of(study)) for each, study in parts]
