"""Builds each kind of block from a config's keys. h is the hidden size.

| Block | Weights | Kept of a sequence |
|---|---|---|
| grouped attention | 2 h d (heads + KV heads) | 2 d for each KV head and token |
| latent attention | low-rank queries, keys and values | rank + rotary size for each token, whole on every GPU |
| gated delta net, Mamba | one projection in and one out | heads x head size x state size |
| feed-forward | 3 h inner, or 2 without a gate | |
| experts | that for each expert, a router, and the shared expert | |
"""

from speccost.core.errors import Refusal
from speccost.models.description import ANY, Attention, Block, Matrix, State
from speccost.models.keys import Keys
from speccost.models.routing import Routing

GATED, UNGATED = ("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj")


def head_sizes(keys: Keys) -> tuple[int, int, int]:
    """Return the number of query heads, the number of KV heads, and the size of a head."""
    heads = keys.size("num_attention_heads")
    return heads, keys.size("num_key_value_heads", heads), keys.size("head_dim", keys.hidden // heads)


def grouped_attention(
    keys: Keys,
    window: int = ANY,
    *,
    sizes: tuple[int, int, int] | None = None,
    inputs: int | None = None,
    has_gate: bool = False,
    has_values: bool = True,
    path: str = "self_attn",
) -> Block:
    heads, kv_heads, size = sizes or head_sizes(keys)
    if heads % kv_heads:
        raise Refusal("num_key_value_heads must divide num_attention_heads")
    inputs = inputs or keys.hidden
    matrices = [
        Matrix(f"{path}.q_proj", inputs, heads * size * (2 if has_gate else 1)),
        Matrix(f"{path}.k_proj", inputs, kv_heads * size, kv_heads),
        Matrix(f"{path}.o_proj", heads * size, keys.hidden),
    ]
    if has_values:
        matrices.append(Matrix(f"{path}.v_proj", inputs, kv_heads * size, kv_heads))
    attention = Attention(heads, kv_heads, 2 * size, 2 * size, 2 * size, window)
    # Norm, projection in, rotation, cache write, attention, its merge, projection out.
    return Block("grouped attention", tuple(matrices), 8 if has_gate else 7, (attention,))


def latent_attention(keys: Keys, picked: int = ANY, has_indexer: bool = False) -> Block:
    keys.skip("num_key_value_heads", "head_dim")
    heads, rank, rotary = map(keys.size, ("num_attention_heads", "kv_lora_rank", "qk_rope_head_dim"))
    plain, value = keys.size("qk_nope_head_dim"), keys.size("v_head_dim")
    query_rank = keys.count("q_lora_rank")
    matrices = [
        Matrix("self_attn.kv_a_proj_with_mqa", keys.hidden, rank + rotary, 1),
        Matrix("self_attn.kv_b_proj", rank, heads * (plain + value)),
        Matrix("self_attn.o_proj", heads * value, keys.hidden),
    ]
    if query_rank:
        matrices.append(Matrix("self_attn.q_a_proj", keys.hidden, query_rank, 1))
        matrices.append(Matrix("self_attn.q_b_proj", query_rank, heads * (plain + rotary)))
    else:
        matrices.append(Matrix("self_attn.q_proj", keys.hidden, heads * (plain + rotary)))
    attention = [Attention(heads, 1, rank + rotary, 2 * rank + rotary, plain + rotary + value, picked=picked)]
    if has_indexer:
        index_heads, size = keys.size("index_n_heads"), keys.size("index_head_dim")
        matrices.append(Matrix("self_attn.indexer.wq_b", query_rank, index_heads * size, 1))
        matrices.append(Matrix("self_attn.indexer.wk", keys.hidden, size, 1))
        matrices.append(Matrix("self_attn.indexer.weights_proj", keys.hidden, index_heads, 1))
        attention.append(Attention(index_heads, 1, size, size, size, is_indexer=True))
    # Beyond grouped attention: two norms, the second query projection, and two absorbed products.
    return Block("latent attention", tuple(matrices), 19 if has_indexer else 12, tuple(attention))


def _state(keys: Keys, heads: int, values: int, convolved: int) -> State:
    dtype = keys.get(keys.spelled("mamba_ssm_dtype", "mamba_ssm_cache_dtype"), "float32")
    return State(heads, values, values * (2 if dtype in ("bfloat16", "float16") else 4) + 2 * convolved)


def gated_delta_net(keys: Keys) -> Block:
    heads, key_size = keys.size("linear_num_value_heads"), keys.size("linear_key_head_dim")
    values = heads * keys.size("linear_value_head_dim")
    mixed = 2 * keys.size("linear_num_key_heads") * key_size + values
    outputs = {"qkv": mixed, "z": values, "a": heads, "b": heads}
    matrices = [Matrix(f"linear_attn.in_proj_{name}", keys.hidden, size) for name, size in outputs.items()]
    matrices.append(Matrix("linear_attn.out_proj", values, keys.hidden))
    state = _state(keys, heads, values * key_size, mixed * (keys.size("linear_conv_kernel_dim") - 1))
    # Norm, two projections in, convolution, gates, recurrence, gated norm, projection out.
    return Block("gated delta net", tuple(matrices), 8, state=state)


def mamba(keys: Keys) -> Block:
    heads, size = keys.size("mamba_num_heads"), keys.size("ssm_state_size")
    inner = heads * keys.size("mamba_head_dim")
    mixed = inner + 2 * keys.size("n_groups") * size
    matrices = (
        Matrix("mixer.in_proj", keys.hidden, inner + mixed + heads),
        Matrix("mixer.out_proj", inner, keys.hidden),
    )
    state = _state(keys, heads, inner * size, mixed * (keys.size("conv_kernel") - 1))
    return Block("Mamba", matrices, 6, state=state)


def projections(path: str, width: int, inner: int, names: tuple[str, ...] = GATED) -> tuple[Matrix, ...]:
    *ups, down = names
    return *(Matrix(f"{path}.{up}", width, inner) for up in ups), Matrix(f"{path}.{down}", inner, width)


def feed_forward(
    keys: Keys, key: str = "intermediate_size", path: str = "mlp", names: tuple[str, ...] = GATED
) -> Block:
    # Norm, projection up, activation, projection down.
    return Block("feed-forward", projections(path, keys.hidden, keys.size(key), names), 4)


def experts(
    keys: Keys,
    inner: int,
    shared: tuple[Matrix, ...] = (),
    *,
    path: str = "mlp.experts",
    names: tuple[str, ...] = GATED,
    width: int | None = None,
) -> Block:
    """Return a mixture-of-experts block. `shared` are the matrices beside the experts, which every token uses."""
    routing = Routing(
        keys.size(keys.spelled("num_experts", "num_local_experts", "n_routed_experts")),
        keys.size(keys.spelled("num_experts_per_tok", "experts_per_token", "top_k_experts")),
    )
    if routing.chosen > routing.experts:
        raise Refusal(f"config.json chooses {routing.chosen} of only {routing.experts} experts")
    routed = [
        each._replace(is_routed=True) for each in projections(f"{path}.0", width or keys.hidden, inner, names)
    ]
    router = Matrix("router", keys.hidden, routing.experts, 1)
    # Beyond a feed-forward: the router, its choice, the sort by expert, and the weighted sum.
    return Block("experts", (router, *routed, *shared), 8 + len(shared), routing=routing)
