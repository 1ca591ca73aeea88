"""Acceptance by depth, by draft position, by category and by prompt. An interval is about other prompts like these."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import polars as pl

from speccost.core.estimate import with_ends
from speccost.tables.acceptance import from_batches, length_ends, rate_of, weighted

BY_POSITION = pl.Schema(
    dict.fromkeys(("k", "position"), pl.Int64())
    | dict.fromkeys(with_ends("cumulative", "conditional"), pl.Float64())
)
c = pl.col


def _share(tops: Sequence[float], bottoms: Sequence[float]) -> tuple[float | None, ...]:
    rate, margin = rate_of(tops, bottoms)
    if rate is None or margin is None:
        return rate, None, None
    return rate, max(rate - margin, 0), min(rate + margin, 1)


def _positions(counts: pl.DataFrame, depth: int) -> Iterator[tuple[float | None, ...]]:
    """Yields the share of all steps that accept each position, and of those that accepted the one before."""
    own = counts.filter(c("k") == depth, c("steps") > 0)
    steps = before = (own["steps"] * own["weight"]).to_list()
    for at in range(depth):
        if own.is_empty() or own["accepted"].has_nulls():
            yield depth, at + 1, *[None] * 6
            continue
        accepted = (own["accepted"].list.get(at) * own["weight"]).to_list()
        yield depth, at + 1, *_share(accepted, steps), *_share(accepted, before)
        before = accepted


class Breakdown(NamedTuple):
    """The tables of acceptance alone, in the order of their files."""

    by_depth: pl.DataFrame
    by_position: pl.DataFrame
    by_category: pl.DataFrame
    by_prompt: pl.DataFrame

    @classmethod
    def of(cls, counts: pl.DataFrame, depths: Sequence[int], identities: Mapping[int, str]) -> Self:
        """Takes a count for each prompt and depth, and the prompts' identities by their rows."""
        counts = counts.filter(c("k").is_in(depths))
        found, length = from_batches(counts), [c("tokens_per_step"), *length_ends()]
        sizes = counts.group_by("k").agg(c("prompts", "steps").sum().cast(pl.Int64))
        by_depth = pl.DataFrame({"k": depths}).join(found.frame, "k", "left").join(sizes, "k", "left")
        positions = [row for depth in depths for row in _positions(weighted(counts), depth)]
        row = c("rows").list.first()
        by_prompt = counts.sort("k", row).select(
            "k",
            row.alias("row"),
            row.replace_strict(identities, return_dtype=pl.String).alias("prompt"),
            *("category", "share", "tokens", "steps"),
            tokens_per_step=pl.when(c("steps") > 0).then(c("tokens") / c("steps")),
        )
        return cls(
            by_depth.sort("k").select("k", *length, "prompts", "steps"),
            pl.DataFrame(positions, BY_POSITION, orient="row"),
            found.by_category.select("category", "share", "prompts", "k", *length),
            by_prompt,
        )
