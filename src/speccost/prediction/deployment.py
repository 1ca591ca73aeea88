"""A target and its drafter on some cards: the passes of a step, and the memory of each GPU.

Memory is the weights, and for each sequence its cache and state. At k=0 no drafter is loaded.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from speccost.config.acceptance import Acceptance
from speccost.config.faults import describe
from speccost.core.errors import Refusal
from speccost.devices.cards import CARDS, Hardware
from speccost.models import checkpoint
from speccost.models.description import Description, Format
from speccost.models.drafter import BLOCK_KINDS, DrafterShape, drafter_for
from speccost.models.quantization import FORMATS, requantized
from speccost.models.work import Pass, Shard

Rates = float | Sequence[float] | None
CACHE_BYTES = {"none": 2, "fp8": 1}
NODE = 8


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(dict[str, kind])


def validated(name: str, kind: Any, given: Any) -> Any:
    try:
        return _adapter(kind).validate_python({name: given})[name]
    except ValidationError as error:
        raise Refusal("; ".join(describe(error, {name: given}))) from None


def read_hardware(given: Any) -> Hardware:
    hardware: Hardware = validated("hardware", Hardware, given)
    return hardware


def read_rates(given: Any) -> Rates:
    return None if given is None else validated("acceptance", Acceptance, given).rates


def has_arithmetic(card: Hardware, name: str) -> bool:
    return {"fp8": card.fp8_tflops, "nvfp4": card.fp4_tflops, "mxfp4": card.fp4_tflops}.get(
        name, True
    ) is not None


def peak_tflops(card: Hardware, format: Format) -> float:
    """A card that lacks a format's arithmetic unpacks the weights and multiplies in 16 bits."""
    narrow = {8: card.fp8_tflops, 4: card.fp4_tflops}.get(format.activation_bits)
    return narrow if narrow and has_arithmetic(card, format.name) else card.tflops


def _check_format(card: Hardware, name: str) -> None:
    # MXFP4 is shipped to be unpacked where need be.
    if name != "mxfp4" and not has_arithmetic(card, name):
        others = ", ".join(each for each in FORMATS if each == "mxfp4" or has_arithmetic(card, each))
        figure = "" if card.name in CARDS else f", or give its {name[-3:]}_tflops"
        raise Refusal(f"{card.name} has no {name} arithmetic. Set `quantization` to one of {others}{figure}")


def possible_gpus(card: Hardware, model: Description) -> list[int]:
    return [gpus for gpus in range(1, (NODE if card.link_gb_s else 1) + 1) if model.splits_over(gpus)]


def _check_gpus(card: Hardware, model: Description, gpus: int) -> None:
    if gpus in (possible := possible_gpus(card, model)):
        return
    fault = "does not divide the target's heads" if gpus <= NODE else f"is more than a node's {NODE} GPUs"
    if not card.link_gb_s:
        fault = f"needs a link between cards, and {card.name} has no link_gb_s"
    raise Refusal(f"tensor_parallel {gpus} {fault}. Set it to {' or '.join(map(str, possible))}")


class Deployment:
    def __init__(
        self,
        hardware: Hardware,
        target: Description,
        drafter: DrafterShape | None,
        gpus: int,
        cache_bytes: float,
    ) -> None:
        self.hardware, self.target, self.drafter, self.gpus = hardware, target, drafter, gpus
        self.shard = Shard(target, gpus, cache_bytes)

    @classmethod
    def of(
        cls,
        hardware: Hardware,
        target: str,
        draft: str | None = None,
        gpus: int = 1,
        quantization: str | None = None,
        kv_cache: str | None = None,
    ) -> Self:
        model = checkpoint.fetch_config(target).description
        if quantization and quantization != model.quantization:
            _check_format(hardware, quantization)
            model = requantized(model, quantization)
        _check_gpus(hardware, model, gpus)
        drafter = drafter_for(draft, model) if draft else None
        return cls(hardware, model, drafter, gpus, CACHE_BYTES[kv_cache or model.cache_format])

    @cached_property
    def draft_shards(self) -> dict[str, Shard]:
        """A drafter whose heads do not divide among the GPUs runs whole on each."""
        parts = self.drafter.parts if self.drafter else {}
        gpus = self.gpus if all(part.splits_over(self.gpus) for part in parts.values()) else 1
        return {name: Shard(part, gpus, self.shard.cache_bytes) for name, part in parts.items()}

    def check_depth(self, k: int) -> None:
        if k and not self.drafter:
            raise Refusal(f"k={k} needs a drafter: set `draft`")
        if self.drafter and k > self.drafter.most_depth:
            most = self.drafter.most_depth
            raise Refusal(
                f"the {self.drafter.kind} head's block holds {most} drafts, not {k}: keep the depth to {most}"
            )

    def draft_passes(self, n: float, k: int, context: float) -> list[tuple[Shard, Pass, int]]:
        """Each with how many times a step runs it."""
        self.check_depth(k)
        return [
            (self.draft_shards[each.part], Pass(n, each.rows, each.logits, context), each.times)
            for each in (self.drafter.passes(k) if self.drafter else [])
        ]

    def prefill_shards(self, is_drafting: bool) -> list[Shard]:
        """Those that a prompt passes through. A block drafter makes its cache from the target's layers."""
        parts = ["intake"] if self.drafter and self.drafter.kind in BLOCK_KINDS else ["intake", "body"]
        return [
            self.shard,
            *(shard for part, shard in self.draft_shards.items() if is_drafting and part in parts),
        ]

    def loaded(self, k: int, is_drafting: bool = False) -> list[Shard]:
        """In a schedule's tier of 0 the drafter stays loaded."""
        modules = min(self.drafter.modules, max(k, is_drafting)) if self.drafter else 0
        return [self.shard, *list(self.draft_shards.values()) * modules]

    def memory_bytes(self, n: float, k: int, context: float) -> float:
        return sum(shard.weight_bytes + n * shard.sequence_bytes(context, k) for shard in self.loaded(k))
