"""Reads a config.json, and refuses one with an unread key whose name suggests that it changes the cost."""

import math
import re
from collections.abc import Collection
from typing import Any

from speccost.core.errors import Refusal

MOST_LAYERS = 4096
# The first match wins, since one name may contain another, as eagle3 does eagle.
HEADS = ("dspark", "dflash", "eagle3", "eagle", "assistant")

SIZE_WORDS = re.compile(
    r"(^|_)(experts?|moe|window|sliding|lora|rank|dims?|sizes?|width|layers?|blocks?|heads?|mamba|ssm|linear|attn"
    r"|attention|kv|mla|mlp|ffn|quant\w*|bits|spars\w+|index\w*|latent|compress\w*|mult|mtp|loops?|shared?)(_|$)"
)
# These name a size, but change no matrix and no cache.
HARMLESS = re.compile(
    r"^_|token|dropout|_bias$|softcapping|rope|_eps|implementation|flash|vision|image|audio|^(query_pre_attn_scalar|attention_multiplier)$"
    r"|^attn_(scale|temperature_tuning)$|^use_(bidirectional_attention|mamba_kernels)$|^(ep|chunk)_size$"
    r"|^(max_window_layers|qk_head_dim|rotary_dim|moe_router_dtype|moe_shared_expert_overlap|mamba_hidden_act)$"
    r"|^(vocab_size_per_layer_input|index_share_for_mtp_iteration|ignore_index|output_attentions)$"
)
FEATURES = {
    "compress_ratios": "compressed attention",
    "hc_mult": "hyper-connections",
    "linear_attn_config": "Kimi delta attention",
    "attn_res_block_size": "attention residuals",
    "hidden_size_per_layer_input": "embeddings for each layer",
    "num_kv_shared_layers": "a cache shared between layers",
}


def head_kind(config: dict[str, Any], name: str = "") -> str | None:
    """Return one of HEADS, or None for a whole model, judging by config.json or else by the name."""
    marks = [config.get(key) for key in ("architectures", "model_type", "speculators_model_type")]
    # The EAGLE authors' heads call themselves plain Llamas, of one layer.
    marks += ["eagle3"] if "draft_vocab_size" in config else []
    marks += [name.rstrip("/").rpartition("/")[2]] if config.get("num_hidden_layers", 1) == 1 else []
    text = "".join(filter(str.isalnum, str(marks).lower()))
    heads = HEADS if config or "gemma4" in text else HEADS[:-1]  # many a chat model is named "assistant"
    return next((head for head in heads if head in text), None)


class Keys:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self._config.get(key) is None else self._config[key]

    def skip(self, *keys: str) -> None:
        """Mark keys as read, because they repeat other keys or the architecture does not use them."""
        self._read.update(keys)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise Refusal(f"config.json needs a positive whole number for {key}, not {value!r}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise Refusal(f"config.json needs a positive number for {key}, not {value!r}")
        return float(value)

    def count(self, key: str) -> int:
        return self.size(key, 0, least=0)

    def spelled(self, *spellings: str) -> str:
        """Return the first of these names that the config has, or the first of all if it has none."""
        return ([key for key in spellings if self.get(key) is not None] or spellings)[0]

    def typed(self, key: str, kind: type) -> Any:
        """Return a value that must be a list, a dict or a str, as `kind` says. An absent one is empty."""
        if not isinstance(value := self.get(key, kind()), kind):
            raise Refusal(f"config.json needs a {kind.__name__} for {key}, not {value!r}")
        return value

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def layers(self) -> int:
        if (layers := self.size("num_hidden_layers")) > MOST_LAYERS:
            raise Refusal(f"num_hidden_layers is {layers}, and at most {MOST_LAYERS} are supported")
        return layers

    def each_layer(self, key: str, known: Collection[str], default: list[str]) -> list[str]:
        kinds = list(self.typed(key, list)) or default
        if unknown := [kind for kind in kinds if not isinstance(kind, str) or kind not in known]:
            raise Refusal(f"{key} has {unknown[0]!r}, which is not supported; these are: {', '.join(known)}")
        if len(kinds) < self.layers:
            raise Refusal(f"{key} lists {len(kinds)} layers, but num_hidden_layers is {self.layers}")
        return kinds[: self.layers]

    def features(self) -> list[str]:
        """Return the unsupported features, of those in FEATURES, that the model has."""
        return [f"{feature} ({key})" for key, feature in FEATURES.items() if self._config.get(key)]

    def refuse_unread(self) -> None:
        unread = [key for key, value in self._config.items() if value and key not in self._read]
        odd = self.features() or [
            key for key in unread if SIZE_WORDS.search(key) and not HARMLESS.search(key)
        ]
        if odd:
            raise Refusal(f"config.json has {', '.join(odd)}, which may change the cost and is not supported")
