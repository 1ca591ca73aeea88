"""The gain for each kind of traffic: its own tokens per step over the step's cost, which all kinds share."""

import polars as pl

from speccost.tables.acceptance import length_ends

c = pl.col


def category_gains(by_category: pl.DataFrame, table: pl.DataFrame) -> pl.DataFrame:
    """A row for each category, width and depth. One prompt or batch of them gives no interval."""
    margin = c("tokens_per_step_margin")
    spread = (
        (margin / c("tokens_per_step")) ** 2 + (c("cost_ratio_high") / c("cost_ratio")).log() ** 2
    ).sqrt()
    speedup = c("tokens_per_step") / c("cost_ratio")
    costs = table.select("n", "k", "cost_ratio", "cost_ratio_high", "context", "draft")
    return by_category.join(costs, "k", maintain_order="left_right").select(
        *("category", "share", "prompts", "n", "k", "tokens_per_step"),
        *length_ends(),
        speedup=speedup,
        speedup_low=speedup / spread.exp(),
        speedup_high=speedup * spread.exp(),
        context="context",
        draft="draft",
    )
