"""The layers of each architecture that is supported, by its `model_type`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from speccost.core.errors import Refusal
from speccost.models import blocks
from speccost.models.blocks import UNGATED, experts, feed_forward, grouped_attention, projections
from speccost.models.description import ANY, Block, Layer, Matrix
from speccost.models.keys import Keys

FULL, SLIDING, CHUNKED, LINEAR = (f"{kind}_attention" for kind in ("full", "sliding", "chunked", "linear"))


class Stack(NamedTuple):
    layers: list[Layer]
    mtp_layer: Layer = ()


def _layer_types(keys: Keys, usual: str, full_every: int) -> list[str]:
    default = [usual if (index + 1) % full_every else FULL for index in range(keys.layers)]
    return keys.each_layer("layer_types", (usual, FULL), default)


def _windows(keys: Keys, full_every: int) -> list[int]:
    keys.skip("sliding_window")
    kinds = _layer_types(keys, SLIDING, full_every)
    return [ANY if kind == FULL else keys.size("sliding_window") for kind in kinds]


def _qwen_windows(keys: Keys) -> list[int]:
    is_sliding = keys.get("use_sliding_window") and keys.get("sliding_window")
    if keys.get("layer_types") or not is_sliding:
        return _windows(keys, 1)
    first = keys.size("max_window_layers", 28, least=0)
    return [ANY if index < first else keys.size("sliding_window") for index in range(keys.layers)]


def _dense(keys: Keys, windows: list[int]) -> Stack:
    return Stack([(grouped_attention(keys, window), feed_forward(keys)) for window in windows])


def llama(keys: Keys) -> Stack:
    return _dense(keys, _windows(keys, 1))


def mistral(keys: Keys) -> Stack:
    return _dense(keys, _windows(keys, ANY if keys.get("sliding_window") else 1))


def qwen(keys: Keys) -> Stack:
    return _dense(keys, _qwen_windows(keys))


def gemma3(keys: Keys) -> Stack:
    return _dense(keys, _windows(keys, keys.size("sliding_window_pattern", 6)))


def mixtral(keys: Keys) -> Stack:
    routed = experts(
        keys, keys.size("intermediate_size"), path="block_sparse_moe.experts", names=("w1", "w3", "w2")
    )
    layer = grouped_attention(keys, keys.size("sliding_window", ANY)), routed
    return Stack([layer] * keys.layers, layer)


def granite_moe(keys: Keys) -> Stack:
    routed = experts(keys, keys.size("intermediate_size"), path="block_sparse_moe.experts")
    return Stack([(grouped_attention(keys), routed)] * keys.layers)


def minimax(keys: Keys) -> Stack:
    if keys.size("mtp_transformer_layers", 1) > 1 or any(
        kind != 1 for kind in keys.typed("attn_type_list", list)
    ):
        raise Refusal(
            "lightning attention (attn_type_list) and deep MTP (mtp_transformer_layers) are not supported"
        )
    keys.skip("use_mtp", "mlp_intermediate_size")
    return mixtral(keys)


def gpt_oss(keys: Keys) -> Stack:
    routed = experts(keys, keys.size("intermediate_size"))
    return Stack([(grouped_attention(keys, window), routed) for window in _windows(keys, 2)])


def _qwen_experts(keys: Keys) -> list[Block]:
    keys.skip("intermediate_size")
    shared: tuple[Matrix, ...] = ()
    if inner := keys.count("shared_expert_intermediate_size"):
        gate = Matrix("mlp.shared_expert_gate", keys.hidden, 1, 1)
        shared = (*projections("mlp.shared_expert", keys.hidden, inner), gate)
    routed = experts(keys, keys.size("moe_intermediate_size"), shared)
    dense, every = keys.typed("mlp_only_layers", list), keys.size("decoder_sparse_step", 1)
    return [
        feed_forward(keys) if index in dense or (index + 1) % every else routed
        for index in range(keys.layers)
    ]


def qwen_moe(keys: Keys) -> Stack:
    window = keys.size("sliding_window", ANY) if keys.get("use_sliding_window") else ANY
    keys.skip("sliding_window")
    return Stack([(grouped_attention(keys, window), routed) for routed in _qwen_experts(keys)])


def _qwen_hybrid(keys: Keys, second: list[Block]) -> Stack:
    full = grouped_attention(keys, has_gate=bool(keys.get("attn_output_gate", True)))
    mixers = {FULL: full, LINEAR: blocks.gated_delta_net(keys)}
    kinds = _layer_types(keys, LINEAR, keys.size("full_attention_interval", 4))
    return Stack(
        [(mixers[kind], block) for kind, block in zip(kinds, second, strict=True)], (full, second[-1])
    )


def qwen_hybrid(keys: Keys) -> Stack:
    return _qwen_hybrid(keys, [feed_forward(keys)] * keys.layers)


def qwen_hybrid_moe(keys: Keys) -> Stack:
    return _qwen_hybrid(keys, _qwen_experts(keys))


def gemma4(keys: Keys) -> Stack:
    heads, kv_heads, size = blocks.head_sizes(keys)
    is_key_value = bool(keys.get("attention_k_eq_v"))
    global_heads = keys.size("num_global_key_value_heads", kv_heads)
    global_size = keys.size("global_head_dim", 512)
    second = feed_forward(keys)
    if keys.get("enable_moe_block"):
        inner = keys.size(keys.spelled("moe_intermediate_size", "expert_intermediate_size"))
        second = experts(keys, inner, second.matrices, path="experts")
    # transformers 5 saves the full layers' sizes by layer, in place of the global keys.
    own = {
        str(index).lstrip("0") or "0": given for index, given in keys.typed("per_layer_config", dict).items()
    }
    windows = _windows(keys, 6)
    if not keys.get("layer_types"):
        windows[-1] = ANY
    layers: list[Layer] = []
    for index, window in enumerate(windows):
        is_full = window == ANY
        given = Keys(Keys(own).typed(str(index), dict))
        sizes = (
            heads,
            given.size("num_key_value_heads", global_heads if is_full and is_key_value else kv_heads),
            given.size("head_dim", global_size if is_full and not own else size),
        )
        given.refuse_unread()
        layers.append(
            (grouped_attention(keys, window, sizes=sizes, has_values=not (is_full and is_key_value)), second)
        )
    return Stack(layers)


def llama4(keys: Keys) -> Stack:
    inner, every = keys.size("intermediate_size"), keys.size("interleave_moe_layer_step", 1)
    shared = projections("feed_forward.shared_expert", keys.hidden, inner)
    routed = experts(keys, inner, shared, path="feed_forward.experts")
    dense = feed_forward(keys, "intermediate_size_mlp", "feed_forward")
    with_experts = keys.typed("moe_layers", list) or range(every - 1, keys.layers, every)
    chunk = keys.size("attention_chunk_size", ANY)
    kinds = _layer_types(keys, CHUNKED, keys.size("no_rope_layer_interval", 4))
    if rotated := keys.typed("no_rope_layers", list):
        kinds = keys.each_layer(
            "layer_types", (CHUNKED, FULL), [CHUNKED if each else FULL for each in rotated]
        )
    mixers = [grouped_attention(keys, ANY if kind == FULL else chunk) for kind in kinds]
    return Stack([(mixer, routed if index in with_experts else dense) for index, mixer in enumerate(mixers)])


def _dense_then_experts(keys: Keys, mixers: list[Block], mtp_mixer: Block) -> Stack:
    inner, first = keys.size("moe_intermediate_size"), keys.count("first_k_dense_replace")
    shared = keys.count("n_shared_experts") * inner
    routed = experts(keys, inner, projections("mlp.shared_experts", keys.hidden, shared) if shared else ())
    second, every = {"dense": feed_forward(keys), "sparse": routed}, keys.size("moe_layer_freq", 1)
    default = ["dense" if index < first or index % every else "sparse" for index in range(keys.layers)]
    kinds = keys.each_layer("mlp_layer_types", second, default)
    return Stack(
        [(mixer, second[kind]) for mixer, kind in zip(mixers, kinds, strict=True)], (mtp_mixer, routed)
    )


def glm(keys: Keys) -> Stack:
    return _dense_then_experts(keys, [mixer := grouped_attention(keys)] * keys.layers, mixer)


def deepseek(keys: Keys) -> Stack:
    return _dense_then_experts(keys, [mixer := blocks.latent_attention(keys)] * keys.layers, mixer)


def deepseek_indexed(keys: Keys) -> Stack:
    if keys.get("indexer_types"):
        keys.skip("index_topk_freq", "index_skip_topk_offset", "index_topk_pattern")
    keys.each_layer("layer_types", ("indexed_attention",), ["indexed_attention"] * keys.layers)
    mixers = {
        kind: blocks.latent_attention(keys, keys.size("index_topk"), kind == "full")
        for kind in ("full", "shared")
    }
    kinds = keys.each_layer("indexer_types", mixers, ["full"] * keys.layers)
    return _dense_then_experts(keys, [mixers[kind] for kind in kinds], mixers["full"])


def _nemotron_experts(keys: Keys) -> Block:
    shared = projections(
        "mixer.shared_experts", keys.hidden, keys.size("moe_shared_expert_intermediate_size"), UNGATED
    )
    if latent := keys.count("moe_latent_size"):
        shared += (
            Matrix("mixer.fc1_latent_proj", keys.hidden, latent, 1),
            Matrix("mixer.fc2_latent_proj", latent, keys.hidden, 1),
        )
    return experts(
        keys, keys.size("moe_intermediate_size"), shared, path="mixer.experts", names=UNGATED, width=latent
    )


def nemotron_h(keys: Keys) -> Stack:
    keys.skip("intermediate_size", "mlp_hidden_act", "n_shared_experts")
    builders: dict[str, Callable[[Keys], Block]] = {
        "M": blocks.mamba,
        "*": lambda keys: grouped_attention(keys, path="mixer"),
        "-": lambda keys: feed_forward(keys, path="mixer", names=UNGATED),
        "E": _nemotron_experts,
    }
    # transformers 5 saves the patterns as lists of words.
    words = {"mamba": "M", LINEAR: "M", "attention": "*", FULL: "*", "mlp": "-", "moe": "E"}

    def read(pattern: str, listed: str) -> list[Block]:
        kinds = [words.get(str(kind), str(kind)) for kind in keys.typed(listed, list)]
        kinds = list(keys.typed(pattern, str)) or kinds
        if unknown := set(kinds) - set(builders):
            raise Refusal(f"{keys.spelled(pattern, listed)} has {min(unknown)!r}, which is not supported")
        return [builders[kind](keys) for kind in kinds]

    layers: list[Layer] = [(block,) for block in read("hybrid_override_pattern", "layers_block_type")]
    if not layers or len(layers) != keys.size("num_hidden_layers", len(layers)):
        raise Refusal("hybrid_override_pattern must have a letter for each of num_hidden_layers")
    return Stack(layers, tuple(read("mtp_hybrid_override_pattern", "mtp_layers_block_type")))


class Family(NamedTuple):
    class_name: str  # without the suffix ForCausalLM
    stack: Callable[[Keys], Stack]
    defaults: dict[str, Any] = {}  # noqa: RUF012  (what transformers assumes where config.json is silent)


QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
FAMILIES = {
    "llama": Family("Llama", llama, {"max_position_embeddings": 2048}),
    "mistral": Family(
        "Mistral",
        mistral,
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2", qwen, QWEN),
    "qwen3": Family("Qwen3", qwen, QWEN | {"head_dim": 128}),
    "mixtral": Family(
        "Mixtral",
        mixtral,
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
        },
    ),
    "granitemoe": Family("GraniteMoe", granite_moe, {"max_position_embeddings": 2048}),
    "qwen3_moe": Family("Qwen3Moe", qwen_moe, {"max_position_embeddings": 32768, "num_key_value_heads": 4}),
    "qwen3_next": Family(
        "Qwen3Next", qwen_hybrid_moe, {"num_key_value_heads": 2, "head_dim": 256, "mtp_num_hidden_layers": 1}
    ),
    "qwen3_5_text": Family("Qwen3_5", qwen_hybrid, {"num_key_value_heads": 4, "head_dim": 256}),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", qwen_hybrid_moe, {"num_key_value_heads": 2, "head_dim": 256}),
    "gemma3_text": Family("Gemma3", gemma3, GEMMA | {"vocab_size": 262208}),
    "gemma4_text": Family("Gemma4", gemma4, GEMMA | {"hidden_size_per_layer_input": 256}),
    "llama4_text": Family(
        "Llama4", llama4, {"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192}
    ),
    "gpt_oss": Family("GptOss", gpt_oss, {"num_key_value_heads": 8, "head_dim": 64}),
    "minimax_m2": Family("MiniMaxM2", minimax, {"num_key_value_heads": 8, "head_dim": 128}),
    "glm4_moe": Family("Glm4Moe", glm, {"num_key_value_heads": 8}),
    "deepseek_v3": Family("DeepseekV3", deepseek),
    "kimi_k2": Family("DeepseekV3", deepseek),
    "deepseek_v32": Family("DeepseekV32", deepseek_indexed),
    "glm_moe_dsa": Family("GlmMoeDsa", deepseek_indexed),
    "nemotron_h": Family("NemotronH", nemotron_h, {"num_key_value_heads": 8, "head_dim": 128}),
}
# Multimodal models whose text passes through `text_config` and nothing else.
WRAPPERS = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "llama4", "kimi_k25", "mistral3")
