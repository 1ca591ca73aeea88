"""A model as the engine runs it. Whatever the engine would compute wrongly is refused."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from speccost.core.errors import Refusal
from speccost.models.blocks import head_sizes
from speccost.models.description import Description
from speccost.models.keys import Keys
from speccost.models.reading import describe, text_config
from speccost.models.rope import Rope
from speccost.models.routing import Routing

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "granitemoe")
MOST_EXPERTS, MOST_CHOSEN, EXPERT_MULTIPLE = 512, 32, 32  # what the kernels take


class Scales(NamedTuple):
    """Granite's multipliers."""

    embedding: float = 1
    residual: float = 1  # of what each block adds
    attention: float = 1  # of the scores, beyond 1 / sqrt(head_dim)
    logits: float = 1


@dataclass(frozen=True)
class Shape:
    family: str
    vocab: int
    hidden: int
    inner: int  # of one expert, where there are experts
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    qk_norm: bool
    routing: Routing | None
    shares_sum_to_one: bool  # over the chosen experts, and not over all
    scales: Scales
    dtype: str
    limit: int
    limit_key: str  # the config.json key that sets `limit`

    @classmethod
    def from_config(
        cls, config: dict[str, Any], quant_file: dict[str, Any] | None = None, name: str = ""
    ) -> Self:
        family = config.get("model_type")
        if family not in FAMILIES:
            raise Refusal(f"architecture {family!r} is not supported; the engine runs {', '.join(FAMILIES)}")
        return cls(**fields_of(describe(config, quant_file, name), text_config(config)))

    @property
    def qkv(self) -> int:
        """The number of columns in the fused query, key and value product."""
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def expert_weights(self) -> int:
        """The number of weights in one expert, summed over all layers."""
        return 3 * self.layers * self.hidden * self.inner if self.routing else 0

    @property
    def streamed_weights(self) -> int:
        """The number of weights that every pass reads. That leaves out the experts and the input embedding."""
        second = self.routing.experts if self.routing else 3 * self.inner
        return self.hidden * (self.layers * (self.qkv + self.heads * self.head_dim + second) + self.vocab)

    @property
    def stored_weights(self) -> int:
        experts = self.routing.experts * self.expert_weights if self.routing else 0
        return self.streamed_weights + experts + (0 if self.tied else self.vocab * self.hidden)

    @property
    def cached_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def workload(self) -> dict[str, int]:
        """Return the counts that a roofline needs."""
        counts = {
            "streamed_weights": self.streamed_weights,
            "stored_weights": self.stored_weights,
            "cached_per_token": self.cached_per_token,
            "attention_width": self.layers * self.heads * self.head_dim,
        }
        if self.routing:
            counts |= self.routing._asdict() | {"expert_weights": self.expert_weights}
        return counts


def fields_of(model: Description, config: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a Shape. `config` must have its architecture's defaults filled in."""
    _refuse_unsupported(model, config)
    keys, family = Keys(config), config["model_type"]
    heads, kv_heads, head_dim = head_sizes(keys)
    if head_dim % 2:
        raise Refusal("head_dim must be even")
    # Inside its window, sliding attention is full attention.
    limit, limit_key = min(
        (keys.size("max_position_embeddings"), "max_position_embeddings"),
        *((each.window, "sliding_window") for block in model.blocks for each in block.attention),
    )
    second = model.blocks[-1]
    inner, routing = second.matrices[-1].inputs, second.routing
    if routing and (routing.experts > MOST_EXPERTS or routing.chosen > MOST_CHOSEN):
        raise Refusal(
            f"the engine runs at most {MOST_EXPERTS} experts, with at most {MOST_CHOSEN} for a token"
        )
    if routing and (inner % EXPERT_MULTIPLE or model.hidden % EXPERT_MULTIPLE):
        raise Refusal(f"with experts, the hidden and inner sizes must be multiples of {EXPERT_MULTIPLE}")
    return {
        "family": family,
        "vocab": model.vocab,
        "hidden": model.hidden,
        "inner": inner,
        "layers": len(model.layers),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "eps": keys.number("rms_norm_eps", 1e-6),
        "rope": Rope.from_config(config),
        "tied": not model.embedding,
        "qkv_bias": family == "qwen2",
        "qk_norm": family in ("qwen3", "qwen3_moe"),
        "routing": routing,
        "shares_sum_to_one": family != "qwen3_moe" or bool(keys.get("norm_topk_prob")),
        "scales": _granite_scales(keys, head_dim) if family == "granitemoe" else Scales(),
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "limit": limit,
        "limit_key": limit_key,
    }


def _granite_scales(keys: Keys, head_dim: int) -> Scales:
    embedding, residual, attention = (keys.number(f"{name}_multiplier", 1) for name in Scales._fields[:3])
    return Scales(embedding, residual, attention * head_dim**0.5, 1 / keys.number("logits_scaling", 1))


def _refuse_unsupported(model: Description, config: dict[str, Any]) -> None:
    if formats := {model.quantization, model.cache_format} - {"none"}:
        raise Refusal(
            f"the checkpoint is quantized ({min(formats)}), and the engine needs its 16-bit original"
        )
    supported = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1}
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise Refusal(f"{key}={config[key]!r} is not supported; the engine needs {value!r}")
    if model.has_experts and (
        "feed-forward" in model.features or not model.blocks[-1].matrices[-1].is_routed
    ):
        raise Refusal("dense layers or a shared expert beside the experts are not supported")
