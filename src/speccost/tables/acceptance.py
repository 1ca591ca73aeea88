"""Tokens per step at each depth, from a trace, a server's counts or given rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import polars as pl

from speccost.config.acceptance import expected_tokens, step_variance
from speccost.core.runs import replay, runs_of
from speccost.timing.interval import Pairs, paired_margin, ratio_margin

SCHEMA = pl.Schema({"k": pl.Int64(), "tokens_per_step": pl.Float64(), "tokens_per_step_margin": pl.Float64()})
BY_CATEGORY = pl.Schema({"category": pl.String(), "share": pl.Float64(), "prompts": pl.Int64(), **SCHEMA})
c = pl.col

# By two depths, shallower first: half the interval of the ratio of their tokens per step, as a share of it.
Between = dict[tuple[int, int], float]


@dataclass(frozen=True)
class Acceptance:
    frame: pl.DataFrame
    between: Between = field(default_factory=dict)
    by_category: pl.DataFrame = field(default_factory=BY_CATEGORY.to_frame)
    scatter: dict[int, float] = field(default_factory=dict)  # by depth; see _scatter


def _rate(tokens: Sequence[float], steps: Sequence[float]) -> tuple[float | None, float | None]:
    used = [pair for pair in zip(tokens, steps, strict=True) if pair[1]]
    margin = ratio_margin([top for top, _ in used], [bottom for _, bottom in used])
    return sum(tokens) / sum(steps) if used else None, margin


def from_counts(counts: Mapping[int, Pairs]) -> Acceptance:
    """Works from each depth's tokens and steps by prompt. Prompts are resampled for all depths at once."""
    rows = [(depth, *_rate(*pairs)) for depth, pairs in counts.items()]
    margins = {(j, k): paired_margin(counts[j], counts[k]) for j, k in combinations(sorted(counts), 2)}
    between = {depths: margin for depths, margin in margins.items() if margin is not None}
    return Acceptance(pl.DataFrame(rows, SCHEMA, orient="row"), between)


def _scatter(counted: pl.DataFrame) -> float:
    """Returns the deviation between requests of their steps per token, as a share of it, beyond the luck of the drafts.

    A batch's mean hides part of it, but none of what lies between categories.
    """
    pace, weight = c("steps") / c("tokens"), c("tokens") * c("weight")

    def mean(figure: pl.Expr) -> pl.Expr:
        return (figure * weight).sum() / weight.sum()

    counted = counted.with_columns(own=mean(pace).over("category"))
    overall, between, within, shortness, prompts = counted.select(
        overall=mean(pace),
        between=mean((c("own") - mean(pace)) ** 2),
        within=mean((pace - c("own")) ** 2),
        shortness=mean(1 / c("tokens")),
        prompts=mean(c("prompts")),
    ).row(0)
    luck = step_variance(1 / overall, counted["k"][0]) * overall**3 * shortness
    return float((between + max(within - luck, 0) * prompts) ** 0.5 / overall)


def from_batches(counted: pl.DataFrame) -> Acceptance:
    """Takes a row for each depth and batch of prompts of one category. A batch is the same at every depth that has it.

    Rare categories get more than their share of the prompts, so each is weighted back to its share.
    """
    sampled = c("prompts").sum().over("k", "category") / c("prompts").sum().over("k")
    counted = counted.with_columns(weight=c("share") / sampled)
    weighted = counted.select("k", "batch", c("tokens", "steps") * c("weight"))
    grid = counted.select(c("k").unique()).join(counted.select(c("batch").unique()), how="cross")
    by_depth = (
        grid.join(weighted, ["k", "batch"], "left")
        .fill_null(0)
        .sort("k", "batch")
        .group_by("k", maintain_order=True)
        .agg("tokens", "steps")
    )
    whole = from_counts({depth: (tokens, steps) for depth, tokens, steps in by_depth.iter_rows()})
    stepped = counted.filter(c("k") > 0, c("steps") > 0, c("tokens") > 0).partition_by("k")
    whole = replace(whole, scatter={each["k"][0]: _scatter(each) for each in stepped if len(each) > 1})
    if counted["category"].is_null().all():
        return whole
    parts = (
        counted.filter(c("k") > 0)
        .group_by("category", "share", "k")
        .agg(c("prompts").sum(), "tokens", "steps")
    )
    rows = [
        (category, share, prompts, depth, *_rate(tokens, steps))
        for category, share, depth, prompts, tokens, steps in parts.iter_rows()
    ]
    by_category = pl.DataFrame(rows, BY_CATEGORY, orient="row").sort(-c("share"), "category", "k")
    return replace(whole, by_category=by_category)


def from_trace(trace: pl.DataFrame, max_depth: int) -> Acceptance:
    """The interval treats prompts as independent, and tokens within one as not."""
    if "category" not in trace.columns:  # format 1
        trace = trace.with_columns(category=pl.lit(None, pl.String), share=1.0)
    has_runs = "run" in trace.columns
    reach = trace["reach"][0] if has_runs and len(trace) else None
    texts = (
        trace.filter(~c("in_loop"))
        .sort("prompt", "position")
        .group_by("prompt", "category", "share", maintain_order=True)
        .agg("run" if has_runs else "matched")
    )
    rows = [
        (depth, prompt, category, share, 1, sum(steps := replay(runs, depth)), len(steps))
        for prompt, category, share, found in texts.iter_rows()
        for runs in [found if has_runs else runs_of(found)]
        for depth in range(min(max_depth, reach or max_depth) + 1)
    ]
    names = ["k", "batch", "category", "share", "prompts", "tokens", "steps"]
    return from_batches(pl.DataFrame(rows, names, schema_overrides={"category": pl.String}, orient="row"))


def mean_answer_tokens(trace: pl.DataFrame) -> float:
    """Returns the mean length of the traffic's answers. Each category counts by its share, not by its prompts."""
    if "position" in trace.columns:
        answers = trace.group_by("category", "share").agg(mean=pl.len() / c("prompt").n_unique())
    else:  # a server's counts leave out each answer's first token
        answers = trace.group_by("category", "share").agg(mean=c("tokens").sum() / c("prompts").sum() + 1)
    return float(answers.select((c("mean") * c("share")).sum() / c("share").sum()).item())


def from_rates(rates: float | list[float] | None, max_depth: int) -> Acceptance:
    rows = [(k, None if rates is None else expected_tokens(rates, k), None) for k in range(max_depth + 1)]
    return Acceptance(pl.DataFrame(rows, SCHEMA, orient="row"))


def from_records(records: pl.DataFrame) -> Acceptance:
    """Format 1 kept a server's acceptance in its cells, which had the same prompts at each width."""
    return Acceptance(records.group_by("k").agg(pl.col("tokens_per_step", "tokens_per_step_margin").mean()))
