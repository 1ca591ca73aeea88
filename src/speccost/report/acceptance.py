"""What a run of acceptance alone prints."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from speccost.core.estimate import Estimate, with_ends
from speccost.core.provenance import Conditions
from speccost.measuring.study import Study
from speccost.report.grid import UNKNOWN, Grid
from speccost.report.terminal import print_grid, say
from speccost.tables.breakdown import Breakdown

Row = Mapping[str, Any]
NO_CATEGORY = "(none)"
NO_POSITIONS = (
    "This server does not count accepted drafts by position. The length at each k shows what a draft adds."
)
NO_FIGURE = (
    "A depth with no figure was refused by the server, or every answer was too short for it or looped."
)
c = pl.col


def _percent(row: Row, name: str) -> str:
    share, low, high = (row[column] for column in with_ends(name))
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" + (f" ({100 * low:.1f} to {100 * high:.1f})" if low != high else "")


def print_acceptance(
    study: Study, found: Breakdown, traces: Sequence[Mapping[str, Any]], notes: Sequence[str]
) -> None:
    """`traces` has the provenance of each of the subject's drafters and contexts."""

    def named(row: Row) -> dict[str, Any]:
        return {"drafter": row["draft"] if len(study.kinds) > 1 else None, "context": row["context"]}

    def length(row: Row) -> dict[str, Any]:
        return {"acceptance length": Estimate.of(row, "tokens_per_step"), "prompts": row["prompts"]}

    drafter = f" with {study.kinds[0].drafter}" if len(study.kinds) == 1 and study.kinds[0].drafter else ""
    print_grid(
        f"{study.name}: acceptance length{drafter}, in tokens a step, with its 95% interval",
        Grid.of(named(row) | {"k": row["k"]} | length(row) for row in found.by_depth.to_dicts()),
    )
    deepest = found.by_depth.drop_nulls("tokens_per_step").group_by("draft", "context").agg(c("k").max())
    positions, categories = (
        frame.join(deepest, deepest.columns, "semi", nulls_equal=True, maintain_order="left").to_dicts()
        for frame in (found.by_position, found.by_category)
    )
    if has_positions := any(row["cumulative"] is not None for row in positions):
        rows = (
            named(row)
            | {"k": row["k"], "position": row["position"], "of all steps": _percent(row, "cumulative")}
            | {"of those that reached it": _percent(row, "conditional")}
            for row in positions
        )
        print_grid(f"{study.name}: the share of steps that accept each position", Grid.of(rows))
    if categories:
        rows = (
            named(row)
            | {"category": row["category"] or NO_CATEGORY, "share": f"{row['share']:.0%}", "k": row["k"]}
            | length(row)
            for row in categories
        )
        print_grid(f"{study.name}: acceptance length by category", Grid.of(rows))
    lines = []
    for each in (Conditions.model_validate(trace["conditions"]) for trace in traces if trace["conditions"]):
        lines += [f"Prompts: {each.prompts}. Sampling: {each.sampling}.", *each.remarks]
        lines.append(f"Acceptance is {each.acceptance}.")
    lines += [NO_POSITIONS] * (not has_positions) + [NO_FIGURE] * found.by_depth[
        "tokens_per_step"
    ].has_nulls()
    say("\n" + "\n".join(dict.fromkeys([*lines, *notes, f"Tables: {study.folder.absolute()}"])))
