"""What a step and a prefill would cost on a server, and how far off that may be.

A step is the target's pass of k + 1 rows, the drafter's passes, and the server's own work for the step and for
each sequence. A server keeps its weights and caches within a share of each GPU's memory.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from speccost.config.section import Context, Whole, also
from speccost.core.errors import Refusal
from speccost.core.provenance import PrefillCost, Replica
from speccost.devices.cards import Hardware
from speccost.models.work import Pass
from speccost.prediction.calibration import Calibration, shipped
from speccost.prediction.deployment import (
    Deployment,
    Rates,
    possible_gpus,
    read_hardware,
    read_rates,
    validated,
)
from speccost.prediction.outside import outside
from speccost.prediction.pricing import Pricer

PLAIN_WORDS = dict.fromkeys(("off", "bf16", "fp16", "bfloat16", "float16"), "none")
Server = Annotated[Literal["vllm", "sglang", "trtllm"], also({"tensorrt-llm": "trtllm"})]
Quantization = Annotated[Literal["none", "fp8", "int4", "nvfp4", "mxfp4"], also(PLAIN_WORDS)]
KvCache = Annotated[Literal["none", "fp8"], also(PLAIN_WORDS)]
Count = Annotated[Whole, Field(ge=1)]

GIB = 2**30
USABLE = 0.92  # of a GPU's memory; activations and graphs take the rest
PREFILLS_ALONE = ("sglang",)  # the others add prompts to a decoding step
# Set so that EAGLE's steps for Llama-3.1-8B at k = 2 to 7 are those in vLLM's issue 20780.
REJECTION_MS, DRAFT_PASS_MS = 0.6, 0.095
# The host's least time for each layer of a draft pass. Set so that Qwen3-0.6B's is 37.5% of Qwen3-8B's on an H100,
# as arXiv 2601.11580 measured in vLLM.
DRAFT_LAYER_MS = 0.088


def default_batch_limit(server: str, card: Hardware, is_drafting: bool) -> int:
    """Returns the most sequences that a server runs at once, unless a flag raises that."""
    if server == "vllm":
        is_large = (card.memory_gib or 0) >= 70 and card.name not in ("a100", "gb10")
        return 1024 if is_large else 256
    return 48 if server == "sglang" and is_drafting else 2048


class Predictor:
    def __init__(
        self,
        deployment: Deployment,
        context: int = 256,
        acceptance: Rates = None,
        server: str = "vllm",
        calibration: Calibration | None = None,
        max_num_seqs: int | None = None,
    ) -> None:
        self.deployment, self.context, self.acceptance, self.server = deployment, context, acceptance, server
        self.calibration, self.max_num_seqs = calibration or shipped(), max_num_seqs
        self._pricers = {
            shard: Pricer(shard, deployment.hardware, server, self.calibration.constants)
            for shard in (deployment.shard, *deployment.draft_shards.values())
        }
        self._usable_bytes = USABLE * GIB * (deployment.hardware.memory_gib or math.inf)

    @classmethod
    def of(
        cls,
        hardware: Any,
        target: str,
        draft: str | None = None,
        context: int = 256,
        acceptance: Any = None,
        tensor_parallel: int = 1,
        quantization: str | None = None,
        server: str = "vllm",
        *,
        kv_cache: str | None = None,
        max_num_seqs: int | None = None,
    ) -> Self:
        """Builds it from a card's name or figures, and models named as a subject names them. Raises Refusal.

        `quantization` and `kv_cache` are the checkpoint's own unless they are given.
        """
        deployment = Deployment.of(
            read_hardware(hardware),
            str(target),
            None if draft is None else str(draft),
            validated("tensor_parallel", Count, tensor_parallel),
            None if quantization is None else validated("quantization", Quantization, quantization),
            None if kv_cache is None else validated("kv_cache", KvCache, kv_cache),
        )
        context = validated("context", Context, context)
        if context > (limit := deployment.target.limit):
            raise Refusal(
                f"context {context:,} is past {target}'s limit. Keep it, or a load's requests, to {limit:,} tokens"
            )
        batch = validated("max_num_seqs", Count | None, max_num_seqs)
        server = validated("server", Server, server)
        model = cls(deployment, context, read_rates(acceptance), server, max_num_seqs=batch)
        model._check_fit(str(target))
        return model

    def _check_fit(self, name: str) -> None:
        if self.fits(1, 0):
            return
        card, target, cache_bytes = (
            self.deployment.hardware,
            self.deployment.target,
            self.deployment.shard.cache_bytes,
        )
        enough = [
            gpus
            for gpus in possible_gpus(card, target)
            if Deployment(card, target, None, gpus, cache_bytes).memory_bytes(1, 0, self.context)
            <= self._usable_bytes
        ]
        mends = [f"set `tensor_parallel` to {enough[0]}"] if enough else []
        if self.deployment.shard.weight_bytes < self._usable_bytes:
            mends.append("shorten `context`")
        if not target.quantization.endswith("4"):
            mends.append("set a narrower `quantization`")
        mend = ", or ".join([*mends, "take a larger card"])
        raise Refusal(
            f"{name} does not fit {self.gpus} x {card.name}: one sequence needs {self.memory_gib(1, 0):.1f} GiB "
            f"on each, of a usable {self._usable_bytes / GIB:.1f}. To fit, {mend}"
        )

    @property
    def name(self) -> str:
        return f"{self.deployment.hardware.name} (prediction)"

    @property
    def gpus(self) -> int:
        return self.deployment.gpus

    def memory_gib(self, n: int, k: int) -> float:
        """Returns the weights, caches and states on each GPU."""
        self.deployment.check_depth(k)
        return self.deployment.memory_bytes(n, k, self.context) / GIB

    def sequences_that_fit(self, k: int, context: float, is_drafting: bool = False) -> float:
        loaded = self.deployment.loaded(k, is_drafting)
        free = self._usable_bytes - sum(shard.weight_bytes for shard in loaded)
        return max(free, 0) / sum(shard.sequence_bytes(context, k) for shard in loaded)

    def fits(self, n: int, k: int) -> bool:
        return n <= self.sequences_that_fit(k, self.context)

    def verify_ms(self, n: int, k: int, context: float | None = None) -> float:
        """Returns the time of the target's pass alone."""
        if n < 1 or k < 0:
            raise Refusal(f"n must be at least 1 and k at least 0, not n={n} k={k}")
        return self._pricers[self.deployment.shard].ms(Pass(n, k + 1, k + 1, context or self.context))

    def draft_ms(self, n: int, k: int, context: float | None = None) -> float:
        total = 0.0
        for shard, run, times in self.deployment.draft_passes(n, k, context or self.context):
            ms, layers = self._pricers[shard].ms(run), shard.model.mixers
            total += times * (DRAFT_PASS_MS + max(ms, layers * DRAFT_LAYER_MS) if layers else ms)
        return total

    def phases_ms(self, n: int, k: int, context: float | None = None) -> dict[str, float]:
        """Returns the parts of a step, whether or not it fits."""
        constants = self.calibration.constants
        overhead = constants.step_ms + n * constants.sequence_ms + (REJECTION_MS if k else 0)
        return {
            "verify": self.verify_ms(n, k, context),
            "draft": self.draft_ms(n, k, context),
            "overhead": overhead,
        }

    def step_ms(self, n: int, k: int) -> float:
        """Returns infinity if the weights and caches do not fit."""
        ms = sum(self.phases_ms(n, k).values())
        return ms if self.fits(n, k) else math.inf

    def prefill_ms(self, tokens: int, is_drafting: bool) -> tuple[float, float]:
        """Returns the TTFT on an idle replica, and the part of that which holds up other sequences."""
        run = Pass(1, tokens, 1, tokens, is_prefill=True)
        stall = sum(self._pricers[shard].ms(run) for shard in self.deployment.prefill_shards(is_drafting))
        ms = stall + self.calibration.constants.step_ms
        return ms, ms if self.server in PREFILLS_ALONE else stall

    def replica(self, depth: int = 1, draft: str | None = None) -> Replica:
        """`depth` is the deepest that it drafts, since recurrent states take a copy for each draft."""
        lengths = sorted({self.context, *(4**power for power in range(2, 11) if 4**power < self.context)})
        drafter, prefills = self.deployment.drafter, []
        for is_drafting in (False, True) if drafter else (False,):
            for tokens in lengths:
                ms, stall = self.prefill_ms(tokens, is_drafting)
                prefills.append(
                    PrefillCost(
                        tokens=tokens, is_drafting=is_drafting, ms=ms, stall_ms=stall, spread=self.spread
                    )
                )
        return Replica(
            context=self.context,
            draft=draft,
            gpus=self.gpus,
            cache_tokens=self.cache_tokens(0, self.context),
            drafting_cache_tokens=self.cache_tokens(depth, self.context, True) if drafter else None,
            prefill=prefills,
        )

    def cache_tokens(self, k: int, context: float, is_drafting: bool = False) -> int | None:
        """Returns the cache's room, counted in sequences of this context: windows and states do not grow."""
        tokens = context * self.sequences_that_fit(k, context, is_drafting)
        return int(tokens) if math.isfinite(tokens) else None

    @property
    def spread(self) -> float:
        """Half the 95% interval of a time's logarithm."""
        return self.calibration.spread

    @property
    def speedup_spread(self) -> float:
        """The same for a step's ratio to k=0."""
        return self.calibration.speedup_spread

    @property
    def error_basis(self) -> str:
        fit = self.calibration
        return (
            f"Times per token were off by a median of {fit.median_error:.0%}, and 95% by under a factor of "
            f"{math.exp(fit.spread):.2f}, in {fit.rows:,} runs of real servers without speculation at widths up to "
            f"{fit.covered.widest}, with each of their {fit.models} models left out of the fit in turn. For times to "
            f"the first token that factor is {math.exp(fit.first_token_spread):.1f}. Speedups were within a factor "
            f"of {math.exp(fit.speedup_spread):.2f} of all {fit.speedups} in the EAGLE-3 and DFlash papers' tables "
            "by width, whose requests' lengths had to be guessed. Acceptance is taken as given."
        )

    def outside_at(self, context: int) -> list[str]:
        """Says where the prediction leaves what was calibrated, so that its error may be larger."""
        return outside(self.deployment, self.server, context, self.calibration.covered)
