"""The cost table: one row for each (n, k).

Repeats combine by their median. verify = step - draft, in milliseconds and in joules. With several
repeats, an interval is the wider of what their own windows and what their spread allow.
"""

import math

import polars as pl

from speccost.timing.interval import t_quantile

ESTIMATED = ("wall_ms", "step_j", "tokens_per_step")
COLUMNS = (
    *("n", "k", "status", "wall_ms", "verify_ms", "draft_ms", "verify_j", "draft_j", "tokens_per_step"),
    *("wall_ms_low", "wall_ms_high", "step_j", "step_j_low", "step_j_high"),
    *("tokens_per_step_low", "tokens_per_step_high", "p95_ms", "peak_memory_mib"),
    *("repeats", "draft_j_source", "acceptance_source", "reason"),
)


def cost_table(
    records: pl.DataFrame, acceptance: pl.DataFrame | None, acceptance_source: str
) -> pl.DataFrame:
    """`acceptance` gives tokens per step by depth. Without it, each cell's own count stands."""
    c, count = pl.col, pl.len().cast(pl.Int64)
    most = records.select(c("repeat").max()).item()
    t = count.replace_strict({size: t_quantile(size - 1) for size in range(2, most + 2)}, default=None)
    # A repeat that a pruned search skipped says nothing beside one that was measured.
    is_skipped = c("status") == "skipped"
    table = (
        records.filter(~is_skipped | is_skipped.all().over("n", "k"))
        .group_by("n", "k")
        .agg(
            c(*ESTIMATED, "draft_ms", "draft_j", "p95_ms", "peak_memory_mib").median(),
            *(
                pl.max_horizontal(c(f"{name}_margin").median(), t * c(name).std())
                .truediv(count.sqrt())
                .alias(f"{name}_margin")
                for name in ESTIMATED
            ),
            c("draft_j_source", "reason").drop_nulls().first(),
            # A cell that fitted only some of the time does not fit.
            status=pl.when((c("status") == "infeasible").any())
            .then(pl.lit("infeasible"))
            .otherwise(c("status").min()),
            repeats=count,
        )
    )
    if acceptance is not None:
        table = table.drop("tokens_per_step", "tokens_per_step_margin").join(acceptance, "k", "left")
    plain, infeasible = c("k") == 0, c("status") == "infeasible"
    infinite = ["wall_ms", "verify_ms", "wall_ms_low", "wall_ms_high"]
    infinite += ["step_j", "verify_j", "step_j_low", "step_j_high"] * records["step_j"].is_not_null().any()
    return (
        table.with_columns(
            tokens_per_step=pl.when(plain).then(1.0).otherwise("tokens_per_step"),
            tokens_per_step_margin=pl.when(plain).then(0.0).otherwise("tokens_per_step_margin"),
        )
        .with_columns(
            *(
                (c(name) - c(f"{name}_margin")).clip(int(name == "tokens_per_step")).alias(f"{name}_low")
                for name in ESTIMATED
            ),
            *((c(name) + c(f"{name}_margin")).alias(f"{name}_high") for name in ESTIMATED),
            verify_ms=c("wall_ms") - c("draft_ms"),
            verify_j=c("step_j") - c("draft_j"),
            acceptance_source=pl.when(~plain & c("tokens_per_step").is_not_null()).then(
                pl.lit(acceptance_source)
            ),
        )
        .with_columns(c(pl.Float64).round_sig_figs(12))  # 119.0, not 119.00000000000001
        .with_columns(pl.when(infeasible).then(math.inf).otherwise(name).alias(name) for name in infinite)
        .select(COLUMNS)
        .sort("n", "k")
    )
