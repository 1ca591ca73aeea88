"""The best subject at each width by itself, among those that were measured under like conditions."""

from collections.abc import Iterable
from typing import Any

import polars as pl

from speccost.config.settings import Plan
from speccost.decision.option import Scenario
from speccost.decision.ranking import Entry, ranks
from speccost.planning.decisions import METRICS, Verdict

SCHEMA = pl.Schema(
    {"n": pl.Int64, "subject": pl.String, "k": pl.Int64, "score": pl.Float64, "rivals": pl.Int64}
    | {"acceptance_source": pl.String, "draft": pl.String, "is_predicted": pl.Boolean, "context": pl.Int64}
    | {"sampling": pl.String, "prompts": pl.String}
)


def best_by_width(plans: Iterable[tuple[Scenario, pl.DataFrame]], settings: Plan) -> pl.DataFrame:
    """With one metric the score is that metric. With several, it is their weighted mean as multiples of the best.

    Where a k=0 that several subjects share wins, it is no one subject's.
    """
    contests: dict[tuple[Any, ...], list[tuple[Entry, dict[str, Any]]]] = {}
    for scenario, plan in plans:
        for row in plan.drop_nulls([f"{METRICS[name]}_after" for name in settings.objective]).iter_rows(
            named=True
        ):
            is_on = row["verdict"] == Verdict.SPECULATE
            plain, own = (
                {name: row[f"{METRICS[name]}_{when}"] for name in settings.objective}
                for when in ("before", "after" if is_on else "before")
            )
            like = row["context"] or 0, scenario.sampling or "", scenario.prompts or "", row["n"]
            contests.setdefault(like, []).append(
                (Entry(scenario, own, plain), row | ({} if is_on else {"k": 0}))
            )
    rows = []
    for _, contest in sorted(contests.items()):
        found = zip(ranks([entry for entry, _ in contest], settings.objective), contest, strict=True)
        rank, (entry, row) = min(found, key=lambda pair: pair[0].score)
        scenario, scenarios = entry.scenario, {each.scenario.name: each.scenario for each, _ in contest}
        is_shared = (
            not row["k"] and sum(each.baseline == scenario.baseline for each in scenarios.values()) > 1
        )
        score, *others = rank.metrics.values()
        rows.append(
            (
                *(row["n"], None if is_shared else scenario.name, row["k"]),
                *(rank.score / sum(settings.objective.values()) if others else score, len(scenarios) - 1),
                *(row["acceptance_source"], row["draft"] if row["k"] else None, scenario.is_predicted),
                *(row["context"], scenario.sampling, scenario.prompts),
            )
        )
    return pl.DataFrame(rows, SCHEMA, orient="row")
