"""A cost table as a cost surface: linear between measured widths, contexts and lengths of prompts.

The longest context stands for lengths up to 15% or 128 tokens past it, whichever is more, and the shortest for
all below it. A width fits only if both of its neighbours were measured to fit.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import polars as pl

from speccost.core.errors import REFUSED_DEPTH
from speccost.core.estimate import Estimate
from speccost.core.provenance import Replica
from speccost.planning.cost import Cost, Weights
from speccost.planning.decisions import Reason
from speccost.planning.surface import Limits, Prefill, Step, Unmeasured, blend, neighbours
from speccost.tables.cost import SAMPLED, ZERO_TIER, without_drift
from speccost.tables.table import CostTable

Row = dict[str, Any]
NEAR_SHARE, NEAR_TOKENS = 0.15, 128
UNFITTING = (Reason.INFEASIBLE, REFUSED_DEPTH)


def is_near(length: float, measured: int) -> bool:
    return length <= measured + max(NEAR_SHARE * measured, NEAR_TOKENS)


def _check_length(what: str, length: float, measured: int) -> None:
    if measured and not is_near(length, measured):
        context = math.ceil(length / NEAR_TOKENS) * NEAR_TOKENS
        said = f"{what} was measured up to {measured:,} tokens, and this load reaches {length:,.0f}"
        raise Unmeasured(f"{said}. Add {context} to `context`", context=context)


UNKNOWN_CACHE = (
    "The size of the KV cache is not known, so it is taken to hold every batch size that was measured."
)


def _spread(row: Row, name: str) -> float | None:
    return found.spread if (found := Estimate.of(row, name)) else None


def _step_of(row: Row, plain: Row, is_zero_tier: bool) -> Step:
    tokens_spread = math.inf if row["acceptance_source"] in SAMPLED else 0.0
    if (speedup_spread := _spread(row, "speedup")) is not None:
        tokens_spread = max(speedup_spread**2 - (_spread(row, "cost_ratio") or 0) ** 2, 0) ** 0.5

    def figures(cost: str, ratio: str, tier: str) -> tuple[float, float | None, float]:
        has_tier = is_zero_tier and row[tier]
        ratio_spread = _spread(row, tier if has_tier else ratio) or 0.0
        # Without drift, a cell with visits is its ratio times the k=0 row, and its own ends no longer apply.
        own, other = (_spread(plain, cost), ratio_spread) if row["visits"] else (_spread(row, cost), 0)
        spread = own and math.hypot(own, other, _spread(row, "tokens_per_step") or 0)
        return row[cost] and row[cost] / (row[tier] if has_tier else 1), spread, ratio_spread

    ms, spread, ms_ratio_spread = figures("wall_ms", "cost_ratio", ZERO_TIER["speedup"])
    joules, joules_spread, joules_ratio_spread = figures("step_j", "energy_ratio", ZERO_TIER["energy_gain"])
    return Step(
        ms,
        row["tokens_per_step"],
        joules,
        spread,
        joules_spread,
        ms_ratio_spread,
        joules_ratio_spread,
        tokens_spread,
        request_scatter=row["request_scatter"] or 0.0,
        p95_ms=row["p95_ms"],
        memory_gib=row["peak_memory_mib"] and row["peak_memory_mib"] / 1024,
        draft_ms=row["draft_ms"],
        draft_joules=row["draft_j"],
    )


def _prefills(replicas: Sequence[Replica], is_drafting: bool) -> dict[int, Prefill]:
    """Returns them by length. A length that was measured at several contexts takes their mean."""
    found: dict[int, list[Prefill]] = {}
    for each in (cost for replica in replicas for cost in replica.prefill if cost.is_drafting == is_drafting):
        stall = each.ms if each.stall_ms is None else max(each.stall_ms, 0.0)
        found.setdefault(each.tokens, []).append(Prefill(each.ms, stall, each.joules, each.spread))
    return {tokens: Prefill(*blend(same, [1] * len(same))) for tokens, same in sorted(found.items())}


class MeasuredModel:
    """The costs of one drafter. Nothing is known outside the measured widths and contexts."""

    default_weights = Weights()

    def __init__(self, name: str, table: pl.DataFrame, replicas: Sequence[Replica] = ()) -> None:
        if table["draft"].n_unique() > 1:
            raise ValueError(f"the table of {name} has several drafters: give the rows of one")
        self.name, self._replicas, self._is_predicted = name, replicas, "predicted" in table["status"]
        # The context is 0 where it is not known.
        self._rows = {
            (row["context"] or 0, row["n"], row["k"]): row
            for row in without_drift(table).iter_rows(named=True)
        }
        self._contexts = sorted({context for context, _, _ in self._rows})
        self._widths = sorted(set(table["n"]))
        self._prefills = {is_drafting: _prefills(replicas, is_drafting) for is_drafting in (False, True)}
        self.gpus, self.idle_w = self._least("gpus"), self._least("idle_w")

    @classmethod
    def load(cls, path: str | Path, context: int | None = None, draft: str | None = None) -> Self:
        """Reads a cost_table.parquet: the named drafter, at one context or all. It takes its subject's name."""
        frame, provenance = CostTable.read(Path(path))
        name, replicas = provenance.subject, provenance.replicas
        known = {column: frame[column].unique(maintain_order=True) for column in ("context", "draft")}
        for column, wanted in (("context", context), ("draft", draft)):
            if wanted is None and (column == "context" or len(known[column]) == 1):
                continue
            if wanted not in known[column].to_list():
                listed = {each: ", ".join(map(str, found)) for each, found in known.items()}
                also = (
                    f", at contexts {listed['context']}" if not context and len(known["context"]) > 1 else ""
                )
                raise LookupError(f"give a {column} of {path}: it has {listed[column]}{also}")
            if len(known[column]) > 1:
                frame, name = frame.filter(pl.col(column).eq_missing(wanted)), f"{name} {wanted}"
                replicas = [each for each in replicas if getattr(each, column) == wanted]
        return cls(name, frame, replicas)

    def _least(self, name: str) -> Any:
        figures = (getattr(each, name) for each in self._replicas)
        return min((figure for figure in figures if figure is not None), default=None)

    def _cell_gap(self, context: int, n: int, k: int) -> str | None:
        row = self._rows.get((context, n, k), {"status": "skipped", "reason": Reason.SUBSUMED})
        if "infeasible" in (row["status"], self._rows.get((context, n, 0), row)["status"]):
            return REFUSED_DEPTH if str(row["reason"]).startswith(REFUSED_DEPTH) else Reason.INFEASIBLE
        return row["reason"] if row["status"] == "skipped" else None

    def _cells(self, n: int, k: int, context: float) -> dict[tuple[int, int, int], float]:
        """Returns the cells around this point, with their weights."""
        _check_length(self.name, context, self._contexts[-1])
        widths, contexts = neighbours(self._widths, n), neighbours(self._contexts, context)
        # Just past a context, that one stands in at the widths which the next one lacks.
        if is_near(context, min(contexts)) and self._cell_gap(max(contexts), max(widths), k):
            contexts = {min(contexts): 1.0}
        return {(at, width, k): contexts[at] * widths[width] for at in contexts for width in widths}

    def gap(self, n: int, k: int, context: float) -> str | None:
        gaps = filter(None, (self._cell_gap(*cell) for cell in self._cells(n, k, context)))
        return min(gaps, key=lambda gap: gap not in UNFITTING, default=None)

    def step(self, n: int, k: int, context: float, is_drafting: bool) -> Step:
        gap, cells = self.gap(n, k, context), self._cells(n, k, context)
        if gap in UNFITTING:
            return Step(math.inf)
        if gap or not self._widths[0] <= n <= self._widths[-1]:
            raise Unmeasured(f"{self.name} was not measured at or around width {n} at depth {k}", width=n)
        rows = [(self._rows[cell], self._rows.get((*cell[:2], 0), self._rows[cell])) for cell in cells]
        return Step(*blend((_step_of(*pair, is_drafting and not k) for pair in rows), cells.values()))

    def prefill(self, tokens: int, is_drafting: bool) -> Prefill | None:
        if not (prefills := self._prefills[is_drafting] or self._prefills[not is_drafting]):
            return None
        _check_length(f"The prefill of {self.name}", tokens, max(prefills))
        around, scale = neighbours(list(prefills), tokens), max(tokens / max(prefills), 1)
        ms, stall_ms, joules, spread = blend(map(prefills.__getitem__, around), around.values())
        return Prefill(ms * scale, stall_ms * scale, joules and joules * scale, spread)

    def _cache_tokens(self, name: str, context: float) -> int | None:
        """Windows and recurrent states do not grow, so a cache holds more tokens at a longer context."""
        known = {each.context or 0: tokens for each in self._replicas if (tokens := getattr(each, name))}
        if not known:
            return None if name == "cache_tokens" else self._cache_tokens("cache_tokens", context)
        return int(known[max((at for at in known if at <= context), default=min(known))])

    def limits(self, k: int, context: float, is_drafting: bool) -> Limits:
        def is_known(n: int) -> bool:
            return not self.gap(n, k, context) and bool(self.step(n, k, context, is_drafting).tokens)

        known = list(takewhile(is_known, self._widths))
        widest, following = max(known, default=0), self._widths[len(known) : len(known) + 1]
        unfitting = following[0] if following and self.gap(following[0], k, context) in UNFITTING else None
        if not known and not unfitting:
            raise Unmeasured(
                f"{self.name} has no cost or no acceptance at depth {k}. Add it to `depths`, with `search: full`"
            )
        cache = self._cache_tokens("drafting_cache_tokens" if is_drafting else "cache_tokens", context)
        max_width, left_out = self._least("max_width"), self._left_out(context, is_drafting)
        if unfitting:
            if known and widest + 1 < min(unfitting, max_width or math.inf, (cache or math.inf) / context):
                left_out.append(
                    f"Batch size {unfitting} does not fit at k={k}, so batches are held to {widest}. "
                    "Measuring widths between them, or this load's own context, may allow more."
                )
            max_width = min(max_width or widest, widest)
        if not (cache or self._is_predicted):
            left_out.append(UNKNOWN_CACHE)
        return Limits(
            max_width,
            cache,
            max_tokens=self._least("max_tokens"),
            narrowest_known=self._widths[0],
            widest_known=widest,
            left_out=tuple(left_out),
        )

    def _left_out(self, context: float, is_drafting: bool) -> list[str]:
        shortest = self._contexts[0]
        said = {
            "The table does not say at what context it was measured, and is taken to hold at this one.": (
                not shortest
            ),
            f"This load's sequences are shorter than {shortest:,} tokens, but are priced at that context.": (
                not is_near(shortest, round(context))
            ),
            "Prefill was not measured both with and without the drafter, and is taken to be the same.": (
                self._prefills[not is_drafting] and not self._prefills[is_drafting]
            ),
        }
        return [sentence for sentence, applies in said.items() if applies]

    def basis(self, n: int, k: int) -> str:
        self.cost(n, k)
        return "prediction" if self._is_predicted else "measured" if n in self._widths else "interpolated"

    def cost(self, n: int, k: int) -> Cost:
        if len(self._contexts) > 1:
            raise LookupError(f"give a context of {self.name}: it has {', '.join(map(str, self._contexts))}")
        if not self._widths[0] <= n <= self._widths[-1]:
            raise LookupError(
                f"{self.name} was measured at widths {self._widths[0]} to {self._widths[-1]}, not {n}"
            )
        return self.step(n, k, self._contexts[0], False).cost(n)
