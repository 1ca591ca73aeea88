"""Turns config.json and hf_quant_config.json into a Description, or refuses and names what is not supported."""

from typing import Any

from speccost.core.errors import Refusal
from speccost.models.description import ANY, Description, Matrix
from speccost.models.families import FAMILIES, WRAPPERS
from speccost.models.keys import Keys, head_kind
from speccost.models.quantization import quantized, read_scheme

MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules")
OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "compression_config", "quantization")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of config.json, with its architecture's defaults filled in."""
    inner: dict[str, Any] = Keys(config).typed("text_config", dict)
    text = {key: config[key] for key in OUTER_KEYS if key in config} | inner if inner else config
    family = FAMILIES.get(str(text.get("model_type")))
    if family is None or (inner and config.get("model_type") not in WRAPPERS):
        features = " and ".join(Keys(text).features())
        raise Refusal(
            f"architecture {config.get('model_type')!r} is not supported"
            + (f": it has {features}" if features else f"; these are: {', '.join(FAMILIES)}")
        )
    for name in Keys(text).typed("architectures", list):
        if str(name).lower() != f"{family.class_name}ForCausalLM".lower():
            raise Refusal(f"architecture {name!r} is not supported; {family.class_name}ForCausalLM is")
    return family.defaults | text


def describe(config: dict[str, Any], quant_file: dict[str, Any] | None = None, name: str = "") -> Description:
    if kind := head_kind(config, name):
        raise Refusal(
            f"it is a drafter's head ({kind}, {config.get('architectures')}) and not a whole model. "
            "Give it as `draft`, not as `target`"
        )
    keys = Keys(text := text_config(config))
    stack = FAMILIES[text["model_type"]].stack(keys)
    vocab = keys.size("vocab_size")
    model = Description(
        family=text["model_type"],
        hidden=keys.hidden,
        vocab=vocab,
        layers=tuple(stack.layers),
        head=Matrix("lm_head", keys.hidden, vocab),
        embedding=0 if keys.get("tie_word_embeddings") else vocab * keys.hidden,
        limit=_limit(keys),
        mtp_modules=keys.count(keys.spelled(*MTP_KEYS)) if stack.mtp_layer else 0,
        mtp_layer=stack.mtp_layer,
    )
    scheme = read_scheme(keys, quant_file or {})
    keys.refuse_unread()
    return quantized(model, scheme)


def _limit(keys: Keys) -> int:
    """Return the longest context. YaRN is often switched on without raising max_position_embeddings."""
    scaling = Keys(keys.typed(keys.spelled("rope_scaling", "rope_parameters"), dict))
    factor, limit = scaling.get("factor", 1), keys.size("max_position_embeddings", ANY)
    if "yarn" in (scaling.get("rope_type"), scaling.get("type")) and isinstance(factor, int | float):
        return max(limit, int(min(ANY, factor * scaling.size("original_max_position_embeddings", limit))))
    return limit
