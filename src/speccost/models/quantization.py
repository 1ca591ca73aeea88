"""Which matrices are stored in which format.

A weight costs its bits and its share of a group's scale: FP8 1 byte, NVFP4 1/2 + 1/16, MXFP4 1/2 + 1/32, and
INT4 1/2 + 2.5 / group. Routers and embeddings stay at 16 bits, and so does the output head unless it is named.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from speccost.core.errors import Refusal
from speccost.models.description import PLAIN, Block, Description, Format, Layer, Matrix
from speccost.models.keys import Keys

FP8 = Format("fp8", 1, 8)
NVFP4 = Format("nvfp4", 1 / 2 + 1 / 16, 4)
MXFP4 = Format("mxfp4", 1 / 2 + 1 / 32, 8)
NEVER = ("router", "mlp.shared_expert_gate", "self_attn.indexer.weights_proj")
PREFIXES = ("model", "model.language_model", "language_model.model", "backbone")
EVERY = "*"
FUSED = {
    "qkv_proj": "[qkv]_proj",
    "gate_up_proj": "(gate|up)_proj",
    "in_proj_qkvz": "in_proj_(qkv|z)",
    "in_proj_ba": "in_proj_[ab]",
}
UNPRICED = re.compile("vis|audio|mtp|projector")


def int4(group: Any = 128) -> Format:
    return Format("int4", 1 / 2 + (2.5 / group if type(group) is int and group > 0 else 0), 16)


FORMATS = {format.name: format for format in (PLAIN, FP8, int4(), NVFP4, MXFP4)}
MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), FP8),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), NVFP4),
    "W4A16_NVFP4": NVFP4._replace(activation_bits=16),
    "W4A16_AWQ": int4(),
    "W4A8_AWQ": int4()._replace(activation_bits=8),
    "MXFP4": MXFP4,
}


class Scheme(NamedTuple):
    targets: dict[Format, list[str]]
    ignored: list[str]
    cache_format: str = "none"


def _unknown(what: str, value: Any) -> Refusal:
    return Refusal(
        f"it is quantized with {what} {value!r}, which is not supported; FP8, INT4, NVFP4 and MXFP4 are"
    )


def read_scheme(config: Keys, quant_file: dict[str, Any]) -> Scheme:
    """Return how the model is quantized. hf_quant_config.json overrides config.json, as it does in servers."""
    keys = Keys(config.typed(key := config.spelled("quantization_config", "compression_config"), dict))
    if quant_file:
        return _modelopt(Keys(Keys(quant_file).typed("quantization", dict) or quant_file))
    if config.get("quantization"):
        raise _unknown("the key", "quantization")
    if not config.get(key):
        if re.search("int|float[48]", dtype := str(config.get(config.spelled("dtype", "torch_dtype")))):
            raise _unknown("the dtype", dtype)
        return Scheme({}, [])
    if keys.get("quant_algo"):
        return _modelopt(keys)
    method = str(keys.get("quant_method")).lower()
    if method == "compressed-tensors":
        return _compressed_tensors(keys)
    ignored = [*keys.typed("modules_to_not_convert", list), *keys.typed("ignored_layers", list)]
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        return Scheme({MXFP4 if method == "mxfp4" else FP8: [EVERY]}, ignored)
    if method not in ("awq", "gptq"):
        raise _unknown("quant_method", keys.get("quant_method"))
    if (bits := keys.get(keys.spelled("bits", "w_bit"))) != 4:
        raise _unknown(f"{method} bits", bits)
    for rule in keys.typed("dynamic", dict):
        if not rule.startswith("-:"):
            raise _unknown("the dynamic rule", rule)
        ignored.append(f"re:{rule[2:]}")
    return Scheme(
        {int4(keys.get("group_size", 128)): [EVERY, "lm_head"] if keys.get("lm_head") else [EVERY]}, ignored
    )


def _cache_format(given: Any) -> str:
    if not given:
        return "none"
    if str(given).upper() == "FP8" or (isinstance(given, dict) and given.get("num_bits") == 8):
        return "fp8"
    raise _unknown("a KV cache in", given)


def _modelopt(keys: Keys) -> Scheme:
    algorithm = keys.get("quant_algo")
    algorithms = {EVERY: algorithm} if algorithm else {}
    if algorithm == "MIXED_PRECISION" and (layers := keys.typed("quantized_layers", dict)):
        algorithms = {name: Keys(layers).typed(name, dict).get("quant_algo") for name in layers}
    targets: dict[Format, list[str]] = {}
    for name, each in algorithms.items():
        if str(each) not in MODELOPT:
            raise _unknown("quant_algo", each)
        targets.setdefault(MODELOPT[each], []).append(name)
    cache = _cache_format(keys.get(keys.spelled("kv_cache_quant_algo", "kv_cache_scheme")))
    if not targets and cache == "none":
        raise _unknown("quant_algo", algorithm)
    return Scheme(targets, keys.typed(keys.spelled("exclude_modules", "ignore"), list), cache)


def _compressed_tensors(keys: Keys) -> Scheme:
    if sparsity := keys.typed("sparsity_config", dict):
        raise _unknown("sparsity_config", sparsity.get("format"))
    targets: dict[Format, list[str]] = {}
    for name in (groups := keys.typed("config_groups", dict)):
        group = Keys(Keys(groups).typed(name, dict))
        weights = group.typed("weights", dict)
        kind, size = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("group_size")
        format = {"float8": FP8, "int4": int4(size), "float4": MXFP4 if size == 32 else NVFP4}.get(kind)
        if format is None:
            raise _unknown("weights in", kind)
        bits = Keys(group.typed("input_activations", dict)).size("num_bits", 16)
        names = [EVERY if each == "Linear" else each for each in group.typed("targets", list) or ["Linear"]]
        targets.setdefault(format._replace(activation_bits=bits), []).extend(names)
    return Scheme(targets, keys.typed("ignore", list), _cache_format(keys.get("kv_cache_scheme")))


def _matcher(patterns: Iterable[Any]) -> Callable[[list[str]], bool]:
    """Return a test of layer names. A pattern is `re:` and a regex, or parts of a dotted name with * wildcards."""
    parts = set()
    for pattern in map(str, patterns):
        plain = re.escape(pattern).replace(r"\*", ".*")
        # The first expert stands for them all.
        plain = re.sub(r"experts(\\\.\d+)?", r"experts(\\.0)?", plain)
        for fused, spelled_out in FUSED.items():
            plain = plain.replace(fused, spelled_out)
        parts.add(f"^(?:{pattern[3:]})" if pattern.startswith("re:") else rf"(?<![^.]){plain}(?![^.])")
    try:
        compiled = re.compile("|".join(sorted(parts)) or "(?!)")
    except re.error as error:
        raise Refusal(f"its quantization config has an invalid regular expression: {error}") from None
    return lambda names: any(map(compiled.search, names))


def _with_formats(model: Description, format_of: Callable[[str, Block, Matrix], Format]) -> Description:
    def convert(path: str, layer: Layer) -> Layer:
        return tuple(
            block._replace(
                matrices=tuple(
                    each if each.name in NEVER else each._replace(format=format_of(path, block, each))
                    for each in block.matrices
                )
            )
            for block in layer
        )

    layers = tuple(convert(f"layers.{index}", layer) for index, layer in enumerate(model.layers))
    return replace(model, layers=layers, mtp_layer=convert("mtp", model.mtp_layer))


def quantized(model: Description, scheme: Scheme) -> Description:
    model = replace(model, cache_format=scheme.cache_format)
    if not scheme.targets:
        return model
    is_ignored = _matcher(scheme.ignored)
    # A format that names its matrices goes before one that takes all the rest.
    named = {format: _matcher(set(names) - {EVERY}) for format, names in scheme.targets.items()}
    rest = next((format for format, names in scheme.targets.items() if EVERY in names), PLAIN)

    seen: list[str] = []

    def chosen(names: list[str], otherwise: Format) -> Format:
        seen.extend(names)
        if is_ignored(names):
            return PLAIN
        return next((format for format, matches in named.items() if matches(names)), otherwise)

    def format_of(path: str, block: Block, matrix: Matrix) -> Format:
        paths = [f"{prefix}.{path}" for prefix in PREFIXES]
        if path == "mtp":
            paths = ["mtp.layers.0", f"model.layers.{len(model.layers)}"]
        return chosen([f"{each}.{matrix.name}" for each in paths], rest)

    head = model.head and model.head._replace(format=chosen(["lm_head", "language_model.lm_head"], PLAIN))
    model = replace(_with_formats(model, format_of), head=head)
    # One of each kind will do, since the layers repeat.
    kinds = {re.sub(r"\d+", "", str(name)): name for names in scheme.targets.values() for name in names[::-1]}
    for kind, name in kinds.items():
        if not UNPRICED.search(kind) and not _matcher([name])(seen):
            raise Refusal(f"its quantization config names {name!r}, which matches no known weight matrix")
    return model


def requantized(model: Description, name: str) -> Description:
    """Return the model as it is usually shipped in this format: with experts, FP4 leaves attention at 16 bits."""
    spares_mixers = name.endswith("fp4") and model.has_experts

    def format_of(path: str, block: Block, matrix: Matrix) -> Format:
        return PLAIN if spares_mixers and (block.attention or block.state) else FORMATS[name]

    head = model.head and model.head._replace(format=PLAIN)
    return replace(_with_formats(model, format_of), head=head, cache_format="none")
