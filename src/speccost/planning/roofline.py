"""The least that a step could cost on a device. Always a prediction.

A pass takes the longer of its bytes over the bandwidth and its arithmetic over the peak rate, as models/work.py
counts them. A step is the target's pass of k + 1 rows and the drafter's passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from speccost.devices.cards import Hardware
from speccost.models.description import Attention, Block, Description, Format, Matrix
from speccost.models.drafter import DrafterShape
from speccost.models.routing import Routing
from speccost.models.work import Pass, Shard
from speccost.planning.cost import Cost, Weights
from speccost.planning.predicted import tokens_per_step
from speccost.planning.surface import Step
from speccost.prediction.deployment import Deployment, Rates, peak_tflops, read_hardware, read_rates

Workload = dict[str, int]  # as Shape.workload gives it


def _described(workload: Workload, weight_bytes: int) -> Description:
    """Returns a model of one block that has a whole model's counts."""
    streamed, width = workload["streamed_weights"], 2 * workload["attention_width"]
    matrix = Matrix("all", streamed, 1, format=Format("none", weight_bytes, 16))
    block = Block("all", (matrix,), 0, (Attention(1, 1, workload["cached_per_token"], width, width),))
    rest = workload["stored_weights"] - streamed - workload.get("intake_weights", 0)
    if expert := workload.get("expert_weights"):
        routed = matrix._replace(inputs=expert, is_routed=True)
        block = block._replace(
            matrices=(matrix, routed), routing=Routing(workload["experts"], workload["chosen"])
        )
        rest -= expert * workload["experts"]
    return Description("stored", 0, 0, ((block,),), embedding=rest * weight_bytes // 2)  # in 16-bit values


def _drafter(workload: Workload, weight_bytes: int) -> DrafterShape:
    body = _described(workload, weight_bytes)
    if not (intake := workload.get("intake_weights")):
        return DrafterShape("model", {"body": body})
    # Only the last row of a pass goes through the output head.
    (block,), logits = body.blocks, workload["unembedding_weights"]
    (matrix,) = block.matrices
    layers = ((block._replace(matrices=(matrix._replace(inputs=matrix.inputs - logits),)),),)
    reduce = ((Block("all", (matrix._replace(inputs=intake),), 0),),)
    parts = {"body": replace(body, layers=layers, head=matrix._replace(inputs=logits))}
    return DrafterShape("eagle3", parts | {"intake": replace(body, layers=reduce)})


@dataclass(frozen=True)
class RooflineModel:
    deployment: Deployment
    context: int
    acceptance: Rates = None
    default_weights = Weights()

    @classmethod
    def of(
        cls,
        hardware: str | dict[str, object],
        target: str,
        draft: str | None = None,
        context: int = 256,
        acceptance: float | Sequence[float] | dict[str, object] | None = None,
    ) -> Self:
        """Builds it from a card's name or figures, and models named as a subject names them."""
        return cls(
            Deployment.of(read_hardware(hardware), target, draft or "ngram"), context, read_rates(acceptance)
        )

    @classmethod
    def stored(
        cls,
        hardware: Hardware,
        workloads: Sequence[Workload],
        context: int,
        weight_bytes: int = 2,
        cache_bytes: int = 2,
    ) -> Self:
        """Builds it from the counts in a result: the target's, then the draft model's if there is one."""
        target, drafts = _described(workloads[0], weight_bytes), workloads[1:]
        drafter = _drafter(drafts[0], weight_bytes) if drafts else DrafterShape("ngram", {})
        return cls(Deployment(hardware, target, drafter, 1, cache_bytes), context)

    @property
    def hardware(self) -> Hardware:
        return self.deployment.hardware

    @property
    def name(self) -> str:
        return f"{self.hardware.name} (prediction)"

    def basis(self, n: int, k: int) -> str:
        return "prediction"

    def _pass_ms(self, shard: Shard, run: Pass) -> float:
        work, card = shard.work(run), self.hardware
        moving = sum(each.bytes for each in work) / card.bandwidth_gb_s / 1e6
        return max(moving, sum(each.operations / peak_tflops(card, each.format) for each in work) / 1e9)

    def memory_gib(self, n: int, k: int) -> float:
        return self.deployment.memory_bytes(n, k, self.context) / 2**30

    def step_ms(self, n: int, k: int, experts_touched: float | None = None) -> float:
        """Returns infinity if the weights and caches do not fit."""
        if self.memory_gib(n, k) > (self.hardware.memory_gib or float("inf")):
            return float("inf")
        drafts = self.deployment.draft_passes(n, k, self.context)
        verify = self._pass_ms(
            self.deployment.shard, Pass(n, k + 1, k + 1, self.context, touched=experts_touched)
        )
        return verify + sum(times * self._pass_ms(shard, run) for shard, run, times in drafts)

    def cost(self, n: int, k: int) -> Cost:
        if n < 1:
            raise LookupError(f"no prediction at n={n}")
        tokens = tokens_per_step(self.deployment, self.acceptance, k)
        return Step(self.step_ms(n, k), tokens, memory_gib=self.memory_gib(n, k)).cost(n)


def roofline_frame(
    table: pl.DataFrame, own: RooflineModel | None, others: Sequence[RooflineModel]
) -> pl.DataFrame:
    """Returns each cell's limit. On the measured device, `share_of_limit` is the limit over the time."""
    rows = []
    for model in filter(None, [own, *others]):
        for n, k, status, wall_ms, tokens, touched in table.select(
            "n", "k", "status", "wall_ms", "tokens_per_step", "experts_touched"
        ).iter_rows():
            limit = model.step_ms(n, k, touched)
            share = limit / wall_ms if model is own and status == "measured" else None
            rows.append(
                (model.hardware.name, n, k, model.basis(n, k), limit, tokens and limit / tokens, share)
            )
    figures = dict.fromkeys(("predicted_ms", "predicted_ms_per_token", "share_of_limit"), pl.Float64)
    schema = {"hardware": pl.String, "n": pl.Int64, "k": pl.Int64, "basis": pl.String, **figures}
    return pl.DataFrame(rows, schema, orient="row")
