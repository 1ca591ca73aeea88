"""The cost table: one row for each (n, k).

verify = step - draft, in milliseconds and in joules. speedup = tokens per step / cost_ratio, where cost_ratio
is the step over its own k=0 reference. A cell that has none, as an imported one, is set against the k=0 row.

A cell without visits has only single windows. Its interval is the wider of what those windows and what the
spread of its repeats allow.
"""

import math

import polars as pl

from speccost.core.estimate import with_ends
from speccost.tables.acceptance import Acceptance
from speccost.tables.records import over_repeats
from speccost.tables.visits import FIGURES, RATIOS, between_visits
from speccost.timing.interval import t_quantile

GAINS = {"speedup": "cost_ratio", "energy_gain": "energy_ratio"}
# On the k=0 row: the same for a schedule's tier of 0, which keeps the drafter loaded.
ZERO_TIER = {"speedup": "zero_tier_speedup", "energy_gain": "zero_tier_energy_gain"}
COLUMNS = (
    *("n", "k", "status", "wall_ms", "verify_ms", "draft_ms", "verify_j", "draft_j", "tokens_per_step"),
    *("wall_ms_low", "wall_ms_high", "step_j", "step_j_low", "step_j_high"),
    *("tokens_per_step_low", "tokens_per_step_high", "p95_ms", "peak_memory_mib"),
    *("context_tokens", "repeats", "draft_j_source", "acceptance_source", "reason", "visits", "ms_per_token"),
    *with_ends(*GAINS, *RATIOS, *ZERO_TIER.values()),
    *("request_scatter", "experts_touched", "context", "draft"),
)
TEXTS = ("status", "draft_j_source", "acceptance_source", "reason", "draft")
COUNTS = ("n", "k", "repeats", "visits", "context")
SCHEMA = pl.Schema(
    {
        name: pl.String() if name in TEXTS else pl.Int64() if name in COUNTS else pl.Float64()
        for name in COLUMNS
    }
)
SAMPLED = ("trace", "server")  # the sources of acceptance that are a sample of prompts
WIDEST_SHARE = 0.99  # of a figure, for a margin that would reach 0
c = pl.col
PLAIN = c("k") == 0


def _at_k0(figure: pl.Expr) -> pl.Expr:
    return figure.filter(PLAIN).first().over("n")


def _hypot(*parts: pl.Expr) -> pl.Expr:
    """Adds in quadrature the parts that are known, and is null if none is."""
    return pl.when(pl.any_horizontal(part.is_not_null() for part in parts)).then(
        pl.sum_horizontal(part**2 for part in parts).sqrt()
    )


def _ends(name: str, spread: pl.Expr) -> list[pl.Expr]:
    return [(c(name) * (sign * spread).exp()).alias(name + end) for sign, end in ((-1, "_low"), (1, "_high"))]


def _over_repeats(records: pl.DataFrame) -> pl.DataFrame:
    count, is_skipped = pl.len().cast(pl.Int64), c("status") == "skipped"
    single = records.filter(c("visits").is_null(), ~is_skipped)
    sizes = range(2, (single.select(c("repeat").max()).item() or 1) + 1)
    t = count.replace_strict(
        {size: t_quantile(size - 1) for size in sizes}, default=None, return_dtype=pl.Float64
    )
    return (
        # A repeat that a pruned search skipped says nothing beside one that was measured.
        records.filter(~is_skipped | is_skipped.all().over("n", "k"))
        .group_by("n", "k")
        .agg(
            *over_repeats(*FIGURES, "draft_ms", "draft_j", "p95_ms", "context_tokens", "experts_touched"),
            *(
                pl.when(c("visits").is_null().all())
                .then(pl.max_horizontal(c(f"{name}_margin").median(), t * c(name).std()) / count.sqrt())
                .alias(f"{name}_margin")
                for name in FIGURES
            ),
            c("peak_memory_mib").max(),
            c("draft_j_source", "reason").drop_nulls().first(),
            # A cell that fitted only some of the time does not fit.
            status=pl.when((c("status") == "infeasible").any())
            .then(pl.lit("infeasible"))
            .otherwise(c("status").min()),
            repeats=count,
            visits=pl.when(c("visits").is_not_null().any()).then(c("visits").sum()),
        )
    )


def _with_intervals(table: pl.DataFrame) -> pl.DataFrame:
    """Adds the intervals, from the spread between visits, or else from the margin."""
    for name in FIGURES:
        margin, least = c(f"{name}_margin"), int(name == "tokens_per_step")
        low, high = _ends(name, c(f"{name}_spread"))
        share = margin / c(name) if least else -(1 - (margin / c(name)).clip(0, WIDEST_SHARE)).log()
        table = table.with_columns(
            pl.coalesce(low, c(name) - margin).clip(least),
            pl.coalesce(high, c(name) + margin),
            pl.coalesce(f"{name}_spread", share),
        )
    return table


def _with_ratios(table: pl.DataFrame, acceptance_source: str) -> pl.DataFrame:
    # A single prompt says nothing of how prompts differ, so a gain that rests on one has no interval.
    has_interval = c("tokens_per_step_spread").is_not_null() | (acceptance_source not in SAMPLED)
    is_measured = c("status") == "measured"
    for gain, name in GAINS.items():
        own, spread = c(RATIOS[name][0]), c(f"{RATIOS[name][0]}_spread")
        against_row = pl.when(_at_k0(is_measured)).then(own / _at_k0(own))
        table = (
            # There the reference is the tier, so the ratio is the plain step over the tier's.
            table.with_columns(pl.when(PLAIN).then(name).alias(ZERO_TIER[gain]))
            .with_columns(_ends(ZERO_TIER[gain], c(f"{name}_spread")))
            .with_columns(
                pl.when(is_measured).then(pl.coalesce(pl.when(~PLAIN).then(name), against_row)).alias(name),
                pl.when(PLAIN)
                .then(0.0)
                .when(c(name).is_not_null())
                .then(f"{name}_spread")
                .otherwise(_hypot(spread, _at_k0(spread)))
                .alias(f"{name}_spread"),
            )
            .with_columns((c("tokens_per_step") / c(name)).alias(gain))
            .with_columns(
                *_ends(name, c(f"{name}_spread")),
                *_ends(
                    gain, pl.when(has_interval).then(_hypot(c(f"{name}_spread"), c("tokens_per_step_spread")))
                ),
            )
        )
    return table


def cost_table(
    records: pl.DataFrame, visits: pl.DataFrame, acceptance: Acceptance | None, acceptance_source: str
) -> pl.DataFrame:
    """`acceptance` gives tokens per step by depth. Without it, each cell's own count stands."""
    table = _over_repeats(records).join(between_visits(visits), ["n", "k"], "left")
    if acceptance is not None:
        table = table.drop("tokens_per_step", "tokens_per_step_margin").join(acceptance.frame, "k", "left")
        table = table.with_columns(tokens_per_step_spread=pl.lit(None, pl.Float64))
    table = table.with_columns(
        pl.when(PLAIN).then(value).otherwise(name).alias(name)
        for name, value in (("tokens_per_step", 1.0), ("tokens_per_step_spread", 0.0))
    )
    infinite = ["wall_ms", "verify_ms", "wall_ms_low", "wall_ms_high", "ms_per_token"]
    if records["step_j"].is_not_null().any():
        infinite += ["step_j", "verify_j", "step_j_low", "step_j_high"]
    return (
        _with_ratios(_with_intervals(table), acceptance_source)
        .with_columns(
            verify_ms=c("wall_ms") - c("draft_ms"),
            verify_j=c("step_j") - c("draft_j"),
            request_scatter=c("k").replace_strict(
                acceptance.scatter if acceptance else {}, default=None, return_dtype=pl.Float64
            ),
            ms_per_token=c("wall_ms") / c("tokens_per_step"),
            acceptance_source=pl.when(~PLAIN & c("tokens_per_step").is_not_null()).then(
                pl.lit(acceptance_source)
            ),
        )
        .with_columns(c(pl.Float64).round_sig_figs(12))  # 119.0, not 119.00000000000001
        .with_columns(
            pl.when(c("status") == "infeasible").then(math.inf).otherwise(name).alias(name)
            for name in infinite
        )
        .with_columns(context=pl.lit(None, pl.Int64), draft=pl.lit(None, pl.String))
        .select(COLUMNS)
        .sort("n", "k")
    )


def without_drift(table: pl.DataFrame) -> pl.DataFrame:
    """Returns each depth's costs as its ratio times k=0, so that depths can be compared by their costs.

    All the drafters in the table share one k=0, the mean of theirs, so drift between them decides nothing.
    """
    parts = {"cost_ratio": ("verify_ms", "draft_ms", "p95_ms"), "energy_ratio": ("verify_j", "draft_j")}
    scaled = []
    for ratio, (own, _) in RATIOS.items():
        scale = c(ratio) * c(own).filter(PLAIN & c(own).is_finite()).mean().over("context", "n") / c(own)
        applies = c("visits").is_not_null() & scale.is_finite()
        scaled += [
            pl.when(applies).then((c(name) * scale).round_sig_figs(12)).otherwise(name).alias(name)
            for name in (own, *parts[ratio])
        ]
    return table.with_columns(scaled)
