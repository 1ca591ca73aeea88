"""Tokens per step at each depth, from a trace or from given rates."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import polars as pl

from speccost.timing.interval import ratio_margin

SCHEMA = pl.Schema({"k": pl.Int64(), "tokens_per_step": pl.Float64(), "tokens_per_step_margin": pl.Float64()})


def replay(matched: Sequence[bool], depth: int) -> list[int]:
    """The tokens that each step emits along one text.

    The first token comes from the prefill. A step counts only if its drafts and bonus token are all inside
    the text, however many it keeps, or the text's end would favour the short steps.
    """
    steps, at = [], 1
    while at + depth < len(matched):
        kept = next((index for index in range(depth) if not matched[at + index]), depth)
        steps.append(kept + 1)
        at += kept + 1
    return steps


def from_trace(trace: pl.DataFrame, max_depth: int) -> pl.DataFrame:
    """The interval treats prompts as independent, and tokens within one as not."""
    kept = trace.filter(~pl.col("in_loop")).sort("prompt", "position")
    texts = kept.group_by("prompt", maintain_order=True).agg("matched")["matched"].to_list()
    rows: list[tuple[int, float | None, float | None]] = []
    for depth in range(max_depth + 1):
        replays = [steps for text in texts if (steps := replay(text, depth))]
        tokens, steps_taken = [sum(each) for each in replays], [len(each) for each in replays]
        rows.append(
            (depth, sum(tokens) / sum(steps_taken) if replays else None, ratio_margin(tokens, steps_taken))
        )
    return pl.DataFrame(rows, SCHEMA, orient="row")


def expected_tokens(rates: float | Sequence[float], depth: int) -> float:
    """A position's rate is its chance of being accepted once all before it were."""
    each = rates[:depth] if isinstance(rates, Sequence) else [rates] * depth
    return 1.0 + sum(accumulate(each, mul))


def from_rates(rates: float | Sequence[float] | None, max_depth: int) -> pl.DataFrame:
    rows = [(k, None if rates is None else expected_tokens(rates, k), None) for k in range(max_depth + 1)]
    return pl.DataFrame(rows, SCHEMA, orient="row")


def pooled(records: pl.DataFrame) -> pl.DataFrame:
    """A depth's acceptance over all its cells. They used the same prompts, so the interval does not shrink."""
    return records.group_by("k").agg(pl.col("tokens_per_step", "tokens_per_step_margin").mean())
