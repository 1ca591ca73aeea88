"""A model's weights on a device, from a checkpoint or from a seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speccost.core.errors import Refusal
from speccost.engine.ops import Array, HeadWeights, Matrix, Ops
from speccost.models.checkpoint import OTHER_KINDS, Checkpoint
from speccost.models.eagle import EMBEDDING, OFFSETS, UNEMBEDDING, EagleShape
from speccost.models.shape import Shape

Parts = dict[str, tuple[int, ...]]  # tensors to stack along their first axes: name to shape
RANDOM_SCALE = 0.02  # the deviation of trained Llama weights, roughly. Zeros would draw less power.


@dataclass(frozen=True)
class Layer:
    """With a router, `gate_up` and `down` hold one expert's rows after another's."""

    attention_norm: Array
    qkv: Matrix
    head: HeadWeights
    output: Matrix
    mlp_norm: Array
    router: Matrix | None
    gate_up: Matrix
    down: Matrix


class Intake(NamedTuple):
    """What an EAGLE-3 head has beyond a model."""

    tap_norm: Array  # empty if it has none
    reduce: Matrix
    hidden_norm: Array
    token_ids: Array  # the target's, for each of its own; empty if they are the same


@dataclass(frozen=True)
class Weights:
    shape: Shape
    embedding: Matrix
    layers: list[Layer]
    norm: Array
    unembedding: Matrix
    intake: Intake | None
    seed: int | None = None  # if they are random


class _Reader(NamedTuple):
    matrix: Callable[[Parts], Matrix]
    vector: Callable[[Parts, float], Array]  # times a factor
    token_ids: Callable[[EagleShape], Array]
    has: Callable[[str], bool]


def load_weights(ops: Ops, checkpoint: Checkpoint, target: Weights | None = None) -> Weights:
    """A head borrows from its `target` what it does not have."""

    def stack(parts: Parts) -> Any:
        tensors = [checkpoint.tensor(name) for name in parts] or [np.empty(0)]
        flat = [each.reshape(-1, each.shape[-1]) if each.ndim > 2 else each for each in tensors]
        return np.concatenate(flat) if len(flat) > 1 else flat[0]

    reader = _Reader(
        lambda parts: ops.matrix(stack(parts)),
        lambda parts, factor: ops.upload(stack(parts).astype(np.float32) * np.float32(factor)),
        lambda shape: ops.upload(_token_ids(checkpoint, shape)),
        checkpoint.tensors.__contains__,
    )
    return _assemble(checkpoint.shape, reader, target)


def random_weights(ops: Ops, shape: Shape, seed: int, target: Weights | None = None) -> Weights:
    seeds, rng = count(seed << 16), np.random.default_rng(seed)

    def matrix(parts: Parts) -> Matrix:
        rows, columns = zip(*((math.prod(each[:-1]), each[-1]) for each in parts.values()), strict=True)
        return ops.random_matrix(sum(rows), columns[0], RANDOM_SCALE, next(seeds))

    def vector(parts: Parts, factor: float) -> Array:
        size = sum(size for (size,) in parts.values())
        return ops.upload(rng.uniform(0.2 * factor, 0.8 * factor, size).astype(np.float32))

    def token_ids(shape: EagleShape) -> Array:
        return ops.upload(np.linspace(0, shape.target_vocab - 1, shape.vocab).astype(np.int32))

    return replace(
        _assemble(shape, _Reader(matrix, vector, token_ids, UNEMBEDDING.__eq__), target), seed=seed
    )


def check_tensors(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that `load_weights` could not read, without reading its matrices."""

    unread = set(checkpoint.tensors)

    def check(parts: Parts, _: float = 1) -> None:
        unread.difference_update(parts)
        for name, shape in parts.items():
            checkpoint.check_tensor(name, shape)

    reader = _Reader(
        check, check, lambda shape: _token_ids(checkpoint, shape), checkpoint.tensors.__contains__
    )
    _assemble(checkpoint.shape, reader, None)
    # Heads vary more than their configs say, and one that lacks a part would only seem to draft badly.
    unread = {name for name in unread if not name.endswith(("d2t", "t2d", "inv_freq", "hidden_norm.weight"))}
    if unread and isinstance(checkpoint.shape, EagleShape):
        raise Refusal(f"{checkpoint.name}: the engine has no use for its tensor {min(unread)}. {OTHER_KINDS}")


def _token_ids(checkpoint: Checkpoint, shape: EagleShape) -> NDArray[np.int32]:
    if shape.vocab == shape.target_vocab:
        return np.empty(0, np.int32)
    checkpoint.check_tensor(OFFSETS, (shape.vocab,), ("I64", "I32"))
    ids = np.arange(shape.vocab) + checkpoint.tensor(OFFSETS)
    if ids.min() < 0 or ids.max() >= shape.target_vocab:
        raise Refusal(f"{checkpoint.name}: d2t leads outside the target's {shape.target_vocab} tokens")
    return np.asarray(ids, np.int32)


def _second_block(shape: Shape, at: str) -> tuple[Parts, Parts, Parts]:
    """The router, the gate and up projections, and the down projection."""
    hidden, inner = shape.hidden, shape.inner
    experts, sparse = shape.routing.experts if shape.routing else 0, f"{at}.block_sparse_moe"
    if shape.family == "granitemoe":
        return (
            {f"{sparse}.router.layer.weight": (experts, hidden)},
            {f"{sparse}.input_linear.weight": (experts, 2 * inner, hidden)},
            {f"{sparse}.output_linear.weight": (experts, hidden, inner)},
        )
    path, (*ups, down) = f"{at}.mlp", ("gate_proj", "up_proj", "down_proj")
    if shape.family == "mixtral":
        path, (*ups, down) = sparse, ("w1", "w3", "w2")
    paths = [f"{path}.experts.{expert}" for expert in range(experts)] or [path]
    return (
        {f"{path}.gate.weight": (experts, hidden)} if experts else {},
        {f"{each}.{up}.weight": (inner, hidden) for each in paths for up in ups},
        {f"{each}.{down}.weight": (hidden, inner) for each in paths},
    )


def _assemble(shape: Shape, read: _Reader, target: Weights | None) -> Weights:
    hidden, head, matrix = shape.hidden, shape.head_dim, read.matrix
    sizes = {"q": shape.heads * head, "k": shape.kv_heads * head, "v": shape.kv_heads * head}

    def vector(parts: Parts) -> Array:
        return read.vector(parts, 1)

    def layer(index: int) -> Layer:
        at = f"model.layers.{index}"
        attention, inputs = (
            f"{at}.self_attn",
            2 * hidden if isinstance(shape, EagleShape) and not index else hidden,
        )
        bias: Parts = {f"{attention}.{x}_proj.bias": (size,) for x, size in sizes.items()}
        router, gate_up, down = _second_block(shape, at)
        return Layer(
            attention_norm=vector({f"{at}.input_layernorm.weight": (hidden,)}),
            qkv=matrix({f"{attention}.{x}_proj.weight": (size, inputs) for x, size in sizes.items()}),
            head=HeadWeights(
                vector(bias if shape.qkv_bias else {}),
                *(vector({f"{attention}.{x}_norm.weight": (head,)} if shape.qk_norm else {}) for x in "qk"),
            ),
            output=matrix({f"{attention}.o_proj.weight": (hidden, sizes["q"])}),
            mlp_norm=vector({f"{at}.post_attention_layernorm.weight": (hidden,)}),
            router=matrix(router) if router else None,
            gate_up=matrix(gate_up),
            down=matrix(down),
        )

    if isinstance(shape, EagleShape):
        embedding, unembedding, intake = _ends_of_head(shape, read, target)
    else:
        embedding, intake = matrix({EMBEDDING: (shape.vocab, hidden)}), None
        unembedding = embedding if shape.tied else matrix({UNEMBEDDING: (shape.vocab, hidden)})
    norm = read.vector({"model.norm.weight": (hidden,)}, shape.scales.logits)
    return Weights(shape, embedding, list(map(layer, range(shape.layers))), norm, unembedding, intake)


def _ends_of_head(shape: EagleShape, read: _Reader, target: Weights | None) -> tuple[Matrix, Matrix, Intake]:
    hidden, taps = shape.hidden, len(shape.taps)
    embedding, unembedding = (target.embedding, target.unembedding) if target else (None, None)
    if read.has(EMBEDDING) or hidden != shape.target_hidden:
        embedding = read.matrix({EMBEDDING: (shape.target_vocab, hidden)})
    if read.has(UNEMBEDDING) or (shape.vocab, hidden) != (shape.target_vocab, shape.target_hidden):
        unembedding = read.matrix({UNEMBEDDING: (shape.vocab, hidden)})
    names = [f"fc_norm.{tap}" for tap in range(shape.tap_norms)] if shape.tap_norms != 1 else ["input_norm"]
    norms: Parts = {f"model.{name}.weight": (taps * shape.target_hidden // len(names),) for name in names}
    intake = Intake(
        read.vector(norms, 1),
        read.matrix({"model.fc.weight": (hidden, taps * shape.target_hidden)}),
        read.vector({"model.layers.0.hidden_norm.weight": (hidden,)}, 1),
        read.token_ids(shape),
    )
    return embedding, unembedding, intake
