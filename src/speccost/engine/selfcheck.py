"""Checks a device's ops against the CPU's, so that a wrong kernel cannot yield a table.

Both run the same small inputs, with the real model's heads and count of experts. Each op's output is compared and then
replaced by the CPU's, so that a mismatch names the op at fault and rounding does not build up.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from speccost.core.errors import Refusal
from speccost.engine.cpu.ops import CpuOps
from speccost.engine.ops import Array, Cache, Draw, HeadWeights, Ops, Span
from speccost.models.eagle import EagleShape
from speccost.models.shape import Shape

TOLERANCE = {"bfloat16": 0.02, "float16": 0.003}  # of a row's length; rounding stays under half of it
HIDDEN, INNER, VOCAB, RING = 144, 1184, 1501, 7
EXPERT_HIDDEN, EXPERT_INNER = 288, 96
ROUTED_ROWS = (
    150,
    32,
    1,
)  # in a batch, at most: two jobs for one expert, the most that count as few, and a step at k=0
Seen = Callable[[str, Array], None]
DRAWS = (
    Draw(),
    Draw(1.5, seed=1),
    Draw(2, 0.4, seed=2),
    Draw(3, top_k=6, seed=3),
    Draw(4, 0.5, 40, 2**31 - 1),
)
DRAWN_ROWS = 4


def check_ops(ops: Ops, shape: Shape, lengths: tuple[int, ...] = (700, 7, 66), depth: int = 4) -> None:
    """The first length fills the largest card, so that attention also runs with its keys in a single split."""
    shape = replace(shape, hidden=HIDDEN, inner=INNER, vocab=VOCAB)
    expected: list[NDArray[Any]] = []
    _exercise(CpuOps(ops.dtype), shape, lengths, depth, lambda _, array: expected.append(array.copy()))
    remaining = iter(expected)

    def compare(op: str, array: Array) -> None:
        wanted, found = next(remaining), ops.download(array)
        is_half = found.dtype == np.uint16
        values = (found.view(ops.dtype) if is_half else found).astype(np.float64)
        error = np.linalg.norm(values - wanted, axis=-1) / np.maximum(np.linalg.norm(wanted, axis=-1), 1e-9)
        if not error.max() <= (0 if found.dtype == np.int32 else TOLERANCE[ops.dtype]):
            raise Refusal(
                f"the CUDA op `{op}` differs from the CPU's by {error.max():.2%} in {ops.dtype} with "
                f"{shape.heads} heads of {shape.head_dim}, so nothing was measured. Please report this"
            )
        ops.copy(ops.upload(wanted.astype(ops.dtype).view(np.uint16) if is_half else wanted), array)

    _exercise(ops, shape, lengths, depth, compare)


def sampled_logits() -> NDArray[Any]:
    """The same for every model and version of NumPy, so that a test can show that no draw is a close call."""
    rng, levels = np.random.RandomState(0), -3 * np.log1p(np.arange(VOCAB, dtype=np.float32) / 8)
    return np.stack([rng.permutation(levels) for _ in range(len(DRAWS) * DRAWN_ROWS)])


def draw_tokens(ops: Ops, logits: NDArray[Any], draws: Sequence[Draw]) -> Array:
    span = Span(ops.upload(np.arange(len(draws), dtype=np.int32)), 0, DRAWN_ROWS)
    out = ops.zeros((len(draws), len(draws) + DRAWN_ROWS), np.int32)
    ops.sample(ops.upload(logits), VOCAB - 200, ops.upload(np.array(draws, np.float64)), span, out)
    return out


def _exercise(ops: Ops, shape: Shape, sizes: tuple[int, ...], depth: int, seen: Seen) -> None:
    rng = np.random.default_rng(0)
    width, capacity, attended_columns = len(sizes), max(sizes) + depth + 1, shape.heads * shape.head_dim

    def matrix(rows: int, columns: int) -> Any:
        return ops.matrix(rng.normal(0, 1.5 / columns**0.5, (rows, columns)).astype(np.float32))

    def normal(*size: int) -> NDArray[Any]:
        return rng.standard_normal(size, np.float32)

    def vector(size: int) -> Array:
        return ops.upload(rng.uniform(0.5, 1.5, size).astype(np.float32))

    def run(op: str, inputs: tuple[Any, ...], rows: int, columns: int, dtype: Any = ops.activation) -> Array:
        out = ops.zeros((rows, columns), dtype)
        getattr(ops, op)(*inputs, out)
        seen(op, out)
        return out

    table, to_qkv = matrix(VOCAB, HIDDEN), matrix(shape.qkv, HIDDEN)
    to_hidden, to_inner, gain = matrix(HIDDEN, attended_columns), matrix(2 * INNER, HIDDEN), vector(HIDDEN)
    extra = HeadWeights(
        vector(shape.qkv * shape.qkv_bias), *(vector(shape.head_dim * shape.qk_norm) for _ in "qk")
    )
    rope, cache = ops.upload(shape.rope.table(shape.head_dim, capacity)), ops.cache(shape, width, capacity)
    # Few distinct tokens, so that lookups match and some drafts agree.
    text = rng.choice([0, 33, 700, 1499, VOCAB - 1], (width, capacity)).astype(np.int32)
    tokens, lengths = ops.upload(text), ops.upload(np.array(sizes, np.int32))

    prefills = [(slice(s, s + 1), -size, size - 1) for s, size in enumerate(sizes)]
    for which, offset, rows in [*prefills, (slice(None), -1, 1), (slice(None), -1, depth + 1)]:
        span = Span(lengths[which], offset, rows)
        total, own = len(span.lengths) * rows, Cache(cache.keys[which], cache.values[which])
        x = run("embed", (table, 1.5, tokens[which], span), total, HIDDEN, np.float32)
        normed = run("norm", (x, gain, shape.eps, rows, rows), total, HIDDEN)
        qkv = run("linear", (normed, to_qkv), total, shape.qkv)
        ops.rotate(qkv, extra, rope, shape, span, own)  # its keys and values show in the attention
        attended = run("attend", (qkv, shape, span, own), total, attended_columns)
        ops.linear(attended, to_hidden, x, add=True)
        seen("linear", x)

    gated = run("gate", (run("linear", (normed, to_inner), total, 2 * INNER),), total, INNER)
    ops.linear(gated, matrix(HIDDEN, INNER), x, add=True)
    seen("linear", x)
    normed = run("norm", (x, gain, shape.eps, rows, 2), 2 * width, HIDDEN)
    logits = run("linear", (normed, matrix(VOCAB, HIDDEN)), 2 * width, VOCAB, np.float32)
    for ids in (np.empty(0), rng.permutation(VOCAB)):
        run(
            "choose",
            (logits, VOCAB - 200, ops.upload(ids.astype(np.int32)), span.last(2)),
            width,
            capacity,
            np.int32,
        )
    if isinstance(shape, EagleShape):
        ring = ops.zeros((width, max(RING, rows), 3 * HIDDEN), ops.activation)
        for tap in range(3):
            ops.stash(x, 0.5 + tap, tap, span, ring)
        seen("stash", ring)
        for norms in (0, 1, 3):
            run("recall", (ring, vector(3 * HIDDEN * bool(norms)), norms, shape.eps, span), total, 3 * HIDDEN)
        for keep, is_normed in ((rows, False), (1, True)):
            embedded, kept = (
                ops.upload(normal(width * keep, HIDDEN)),
                ops.zeros((width * keep, HIDDEN), np.float32),
            )
            gains = gain, vector(HIDDEN)
            run(
                "join", (embedded, x, gains, shape.eps, rows, keep, is_normed, kept), width * keep, 2 * HIDDEN
            )
            seen("join", kept)
    if shape.routing:
        _exercise_experts(ops, shape, lengths, seen)
    seen("sample", draw_tokens(ops, sampled_logits(), DRAWS))
    run("look_up", (tokens, span), width, capacity, np.int32)
    for sequence, size in enumerate(sizes[1:], 1):
        text[sequence, size + min(sequence - 1, depth)] += 1
    emitted = ops.mailbox((width, depth + 2))
    ops.accept(tokens, ops.upload(text), lengths, True, emitted)
    ops.synchronize()
    for array in (tokens, lengths, ops.upload(emitted)):
        seen("accept", array)


def _exercise_experts(ops: Ops, shape: Shape, lengths: Array, seen: Seen) -> None:
    """The scores are whole numbers, so that some tie, and one expert is in every row."""
    assert shape.routing
    (experts, chosen), rng = shape.routing, np.random.default_rng(1)
    shape, touched = replace(shape, hidden=EXPERT_HIDDEN, inner=EXPERT_INNER), ops.zeros((1,), np.int32)
    gate_up, down = (
        ops.matrix(rng.standard_normal((experts * rows, columns), np.float32) * 1.5 / columns**0.5)
        for rows, columns in ((2 * shape.inner, shape.hidden), (shape.hidden, shape.inner))
    )
    routes, gain = (
        ops.routes(shape, max(ROUTED_ROWS)),
        ops.upload(np.ones(shape.hidden, np.float32)),
    )
    for most in ROUTED_ROWS:
        span, is_ring = Span(lengths, -1, max(most // len(lengths), 1)), most == 1
        scores = rng.integers(-6, 3, (len(lengths), RING, experts) if is_ring else (span.total, experts))
        scores[..., experts // 2] = 3
        ops.route(ops.upload(scores.astype(np.float32)), shape, span, routes)
        seen("route", routes.choices)
        seen("route", routes.shares)
        x = ops.upload(rng.standard_normal((span.total, shape.hidden), np.float32) / 50)
        normed = ops.zeros(x.shape, ops.activation)
        ops.norm(x, gain, shape.eps, 1, 1, normed)
        gated = ops.zeros((span.total * chosen, shape.inner), ops.activation)
        ops.expand(normed, gate_up, routes, gated)
        seen("expand", gated)
        ops.contract(gated, down, routes, touched, x)
        seen("contract", x)
        seen("contract", touched)
