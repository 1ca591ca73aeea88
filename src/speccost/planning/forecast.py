"""A prediction as a cost table. Its intervals are the predictor's known error."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import polars as pl

from speccost.core.estimate import Estimate, columns, with_ends
from speccost.planning.predicted import PredictedModel
from speccost.planning.surface import Unmeasured
from speccost.tables.cost import GAINS, SCHEMA

UNFITTING = {"status": "infeasible"} | dict.fromkeys(
    [*with_ends("wall_ms"), "verify_ms", "ms_per_token"], math.inf
)


def _row(model: PredictedModel, n: int, k: int) -> dict[str, Any]:
    try:
        step, plain = (model.step(n, depth, model.context, False) for depth in (k, 0))
    except Unmeasured as error:
        return UNFITTING | {"reason": str(error)}
    if not model.fits(n, k):
        return UNFITTING | {"reason": "the weights and caches are predicted not to fit"}
    assert step.tokens and step.memory_gib and step.draft_ms is not None
    row: dict[str, Any] = {
        "status": "predicted",
        "verify_ms": step.ms - step.draft_ms,
        "draft_ms": step.draft_ms,
        "tokens_per_step": step.tokens,
        "ms_per_token": step.ms / step.tokens,
        "peak_memory_mib": step.memory_gib * 1024,
        "context_tokens": model.context,
        "acceptance_source": "given" if k else None,
    }
    costs = ("wall_ms", step.ms, plain.ms), ("step_j", step.joules, plain.joules)
    for (gain, ratio), (name, own, base) in zip(GAINS.items(), costs, strict=True):
        if own and base:
            gains = {ratio: own / base, gain: step.tokens * base / own}
            row |= columns(**{name: Estimate.around(own, step.spread)})
            row |= columns(
                **{key: Estimate.around(each, step.ms_ratio_spread) for key, each in gains.items()}
            )
    return row


def predicted_table(model: PredictedModel, widths: Sequence[int], depths: Sequence[int]) -> pl.DataFrame:
    return pl.DataFrame([{"n": n, "k": k} | _row(model, n, k) for n, k in product(widths, depths)], SCHEMA)
