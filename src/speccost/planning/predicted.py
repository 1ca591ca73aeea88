"""A prediction as a cost surface. It has joules only where a measured subject lends its power."""

import math
from collections.abc import Sequence
from typing import Any

from speccost.config.acceptance import expected_tokens
from speccost.core.errors import Refusal
from speccost.core.provenance import Replica
from speccost.core.record import PRICED
from speccost.planning.cost import Cost, Weights
from speccost.planning.decisions import Reason
from speccost.planning.surface import Limits, Prefill, Step, Unmeasured
from speccost.prediction.deployment import Deployment, Rates
from speccost.prediction.predictor import GIB, Predictor, default_batch_limit


def tokens_per_step(deployment: Deployment, rates: Rates, k: int) -> float:
    """Raises Unmeasured for a depth that the drafter or the given acceptance does not reach."""
    try:
        deployment.check_depth(k)
    except Refusal as error:
        raise Unmeasured(str(error)) from None
    if k < 0 or (k and (rates is None or (isinstance(rates, Sequence) and len(rates) < k))):
        raise Unmeasured(f"no prediction at k={k}: `acceptance` must give a rate for each draft")
    return expected_tokens(rates or 0, k)


class Power:
    """The watts that a whole replica drew, at the nearest depth, and of those at the nearest width."""

    def __init__(self, rows: Sequence[dict[str, Any]], replica: Replica, scale: float = 1) -> None:
        cells = (row for row in rows if row["status"] in PRICED and row["step_j"])
        self.step_w = {(row["n"], row["k"]): row["step_j"] / row["wall_ms"] * 1e3 * scale for row in cells}
        longest = max(replica.prefill, key=lambda each: each.tokens, default=None)
        self.prefill_w = longest.joules / longest.ms * 1e3 * scale if longest and longest.joules else None
        self.idle_w = replica.idle_w and replica.idle_w * scale

    def joules(self, n: int, k: int, ms: float) -> float:
        nearest = min(self.step_w, key=lambda at: (abs(at[1] - k), abs(math.log(at[0] / n))))
        return float(self.step_w[nearest] * ms / 1e3)


class PredictedModel(Predictor):
    default_weights = Weights()
    power: Power | None = None

    @property
    def idle_w(self) -> float | None:
        return self.power.idle_w if self.power else None

    def basis(self, n: int, k: int) -> str:
        return "prediction"

    def cost(self, n: int, k: int) -> Cost:
        if n < 1:
            raise LookupError(f"no prediction at n={n}")
        tokens = tokens_per_step(self.deployment, self.acceptance, k)
        return Step(self.step_ms(n, k), tokens, memory_gib=self.memory_gib(n, k)).cost(n)

    def gap(self, n: int, k: int, context: float) -> str | None:
        drafter = self.deployment.drafter
        is_too_deep = k > (drafter.most_depth if drafter else 0)
        return Reason.INFEASIBLE if is_too_deep or n > self.sequences_that_fit(k, context) else None

    def step(self, n: int, k: int, context: float, is_drafting: bool) -> Step:
        """`limits` keeps a batch within memory, so a step has a time whether or not it fits."""
        tokens, phases = tokens_per_step(self.deployment, self.acceptance, k), self.phases_ms(n, k, context)
        ms, ratio_spread = sum(phases.values()), self.speedup_spread if k else 0
        return Step(
            *(ms, tokens, self.power.joules(n, k, ms) if self.power else None),
            *(self.spread, self.spread, ratio_spread, ratio_spread),
            memory_gib=self.deployment.memory_bytes(n, k, context) * self.gpus / GIB,
            draft_ms=phases["draft"],
        )

    def prefill(self, tokens: int, is_drafting: bool) -> Prefill:
        (ms, stall_ms), watts = self.prefill_ms(tokens, is_drafting), self.power and self.power.prefill_w
        return Prefill(ms, stall_ms, watts * ms / 1e3 if watts else None, self.spread)

    def limits(self, k: int, context: float, is_drafting: bool) -> Limits:
        tokens_per_step(self.deployment, self.acceptance, k)
        return Limits(
            self.max_num_seqs or default_batch_limit(self.server, self.deployment.hardware, is_drafting),
            self.cache_tokens(k, context, is_drafting),
            max_tokens=self.deployment.target.limit,
            left_out=tuple(self.outside_at(round(context))),
        )
