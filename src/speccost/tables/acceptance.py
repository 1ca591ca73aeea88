"""Tokens per step at each depth, from a trace, a server's counts or given rates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, combinations

import polars as pl

from speccost.config.acceptance import expected_tokens, step_variance
from speccost.core.runs import replay, runs_of
from speccost.timing.interval import Pairs, paired_margin, ratio_margin

SCHEMA = pl.Schema({"k": pl.Int64(), "tokens_per_step": pl.Float64(), "tokens_per_step_margin": pl.Float64()})
BY_CATEGORY = pl.Schema({"category": pl.String(), "share": pl.Float64(), "prompts": pl.Int64(), **SCHEMA})
COUNTED = pl.Schema(
    {"k": pl.Int64(), "batch": pl.Int64(), "rows": pl.List(pl.Int64), "category": pl.String()}
    | {"share": pl.Float64(), "prompts": pl.Int64(), "tokens": pl.Float64(), "steps": pl.Float64()}
    | {"accepted": pl.List(pl.Float64)}
)
c = pl.col

# By two depths, shallower first: half the interval of the ratio of their tokens per step, as a share of it.
Between = dict[tuple[int, int], float]


@dataclass(frozen=True)
class Acceptance:
    frame: pl.DataFrame
    between: Between = field(default_factory=dict)
    by_category: pl.DataFrame = field(default_factory=BY_CATEGORY.to_frame)
    scatter: dict[int, float] = field(default_factory=dict)  # by depth; see _scatter


def rate_of(tokens: Sequence[float], steps: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns the ratio of the sums, and half of its interval."""
    used = [pair for pair in zip(tokens, steps, strict=True) if pair[1]]
    margin = ratio_margin([top for top, _ in used], [bottom for _, bottom in used])
    return sum(tokens) / sum(steps) if used else None, margin


def length_ends() -> list[pl.Expr]:
    """Returns the ends of the interval of tokens per step, which lies between 1 and k + 1."""
    length, margin = c("tokens_per_step"), c("tokens_per_step_margin")
    high = pl.when(margin.is_not_null()).then(pl.min_horizontal(length + margin, c("k") + 1))
    return [(length - margin).clip(1).alias("tokens_per_step_low"), high.alias("tokens_per_step_high")]


def from_counts(counts: Mapping[int, Pairs]) -> Acceptance:
    """Works from each depth's tokens and steps by prompt. Prompts are resampled for all depths at once."""
    rows = [(depth, *rate_of(*pairs)) for depth, pairs in counts.items()]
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


def weighted(counted: pl.DataFrame) -> pl.DataFrame:
    """Rare categories get more than their share of the prompts, so each gets a `weight` that restores its share."""
    sampled = c("prompts").sum().over("k", "category") / c("prompts").sum().over("k")
    return counted.with_columns(weight=c("share") / sampled)


def from_batches(counted: pl.DataFrame) -> Acceptance:
    """Takes a row for each depth and batch of prompts of one category. A batch is the same at every depth."""
    counted = weighted(counted)
    scaled = counted.select("k", "batch", c("tokens", "steps") * c("weight"))
    grid = counted.select(c("k").unique()).join(counted.select(c("batch").unique()), how="cross")
    by_depth = (
        grid.join(scaled, ["k", "batch"], "left")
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
        (category, share, prompts, depth, *rate_of(tokens, steps))
        for category, share, depth, prompts, tokens, steps in parts.iter_rows()
    ]
    by_category = pl.DataFrame(rows, BY_CATEGORY, orient="row").sort(-c("share"), "category", "k")
    return replace(whole, by_category=by_category)


def counts_of(trace: pl.DataFrame, max_depth: int) -> pl.DataFrame:
    """Returns a server's counts as they are, and replays the engine's trace into the same form, a prompt to a batch."""
    if "position" not in trace.columns:
        return pl.concat([COUNTED.to_frame(), trace], how="diagonal_relaxed")
    older = {"category": pl.lit(None, pl.String), "share": pl.lit(1.0), "row": pl.lit(None, pl.Int64)}
    trace = trace.with_columns(**{name: older[name] for name in older if name not in trace.columns})
    has_runs = "run" in trace.columns
    reach = trace["reach"][0] if has_runs and len(trace) else None
    texts = (
        trace.filter(~c("in_loop"))
        .sort("prompt", "position")
        .group_by("prompt", "row", "category", "share", maintain_order=True)
        .agg("run" if has_runs else "matched")
    )
    rows = [
        (depth, prompt, [row], category, share, 1, sum(steps), len(steps), _accepting(steps, depth))
        for prompt, row, category, share, found in texts.iter_rows()
        for runs in [found if has_runs else runs_of(found)]
        for depth in range(min(max_depth, reach or max_depth) + 1)
        for steps in [replay(runs, depth)]
    ]
    return pl.DataFrame(rows, COUNTED, orient="row")


def _accepting(steps: Sequence[int], depth: int) -> list[int]:
    """Returns how many of the steps, given by their tokens, accepted each draft position."""
    lengths = Counter(steps)
    return list(accumulate(lengths[tokens] for tokens in range(depth + 1, 1, -1)))[::-1]


def from_trace(trace: pl.DataFrame, max_depth: int) -> Acceptance:
    """The interval treats prompts as independent, and tokens within one as not."""
    return from_batches(counts_of(trace, max_depth))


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
