"""`Ops` on the CPU. Weights stay in their own type; all arithmetic is float32."""

import math
import time
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numba
import numpy as np
from numpy.typing import DTypeLike, NDArray

from speccost.engine.cpu import experts, kernels, sampler
from speccost.engine.cpu.tile import PANEL, STORAGE
from speccost.engine.ops import Array, Cache, HeadWeights, Matrix, Routes, Span
from speccost.models.shape import Shape

CACHE_LINE = 64
RANDOM_POOL = 1_000_003  # a prime, so that tiled rows do not repeat


def _places(span: Span, ring: Array) -> tuple[Array, Array]:
    positions = span.lengths[:, None] + span.offset + np.arange(span.rows)
    return np.arange(len(ring))[:, None], positions % ring.shape[1]


def _normed(x: Array, gain: Array, eps: float) -> Array:
    out = np.empty(x.shape, np.float32)
    kernels.norm(np.ascontiguousarray(x), gain, eps, 1, 1, out)
    return out


class CpuOps:
    activation: DTypeLike = np.float32
    prefill_rows = 256

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.threads = numba.get_num_threads()
        self._marks: dict[int, float] = {}

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        raw = np.zeros(size + CACHE_LINE, np.uint8)
        start = -raw.ctypes.data % CACHE_LINE
        return raw[start : start + size].view(dtype).reshape(shape)

    def upload(self, host: NDArray[Any]) -> Array:
        return host.copy()

    download = upload

    def copy(self, source: Array, out: Array) -> None:
        out[...] = source

    def matrix(self, host: NDArray[Any]) -> Matrix:
        stored = host.astype(self.dtype, copy=False).view(STORAGE[self.dtype])
        panels = self.zeros((-(-len(host) // PANEL), host.shape[1], PANEL), stored.dtype)
        kernels.pack(stored, panels)
        return panels

    def random_matrix(self, rows: int, columns: int, scale: float, seed: int) -> Matrix:
        pool = np.random.default_rng(seed).standard_normal(min(rows * columns, RANDOM_POOL), np.float32)
        return self.matrix(np.resize((pool * scale).astype(self.dtype), (rows, columns)))

    def cache(self, shape: Shape, width: int, capacity: int) -> Cache:
        size = shape.head_dim
        return Cache(
            self.zeros((width, shape.kv_heads, -(-capacity // PANEL), size, PANEL), np.float32),
            self.zeros((width, shape.kv_heads, -(-size // PANEL), capacity, PANEL), np.float32),
        )

    def routes(self, shape: Shape, rows: int) -> Routes:
        assert shape.routing
        size = rows, shape.routing.chosen
        products = self.zeros((math.prod(size) * max(2 * shape.inner, shape.hidden),), np.float32)
        return Routes(self.zeros(size, np.int32), self.zeros(size, np.float32), products)

    def opening(self, cache: Cache, tokens: int) -> list[Array]:
        keys, values = cache.keys[0, :, : -(-tokens // PANEL)], cache.values[0, :, :, :tokens]
        return [*keys, *(panel for head in values for panel in head)]

    def mailbox(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.zeros(shape, np.int32)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def synchronize(self) -> None:
        pass

    def mark(self, slot: int) -> None:
        self._marks[slot] = time.perf_counter()

    def elapsed_ms(self, first: int, last: int) -> float:
        return (self._marks[last] - self._marks[first]) * 1e3

    def embed(self, table: Matrix, scale: float, tokens: Array, span: Span, out: Array) -> None:
        kernels.embed(table, scale, tokens, *span, out)

    def norm(self, x: Array, weight: Array, eps: float, rows: int, keep: int, out: Array) -> None:
        kernels.norm(x, weight, eps, rows, keep, out)

    def linear(self, x: Array, weight: Matrix, out: Array, add: bool = False) -> None:
        kernels.linear(x, weight, out, add, self.threads)

    def rotate(
        self, qkv: Array, extra: HeadWeights, table: Array, shape: Shape, span: Span, cache: Cache
    ) -> None:
        kernels.rotate(qkv, tuple(extra), shape.eps, table, *span, *cache)

    def attend(self, qkv: Array, shape: Shape, span: Span, cache: Cache, out: Array) -> None:
        kernels.attend(qkv, *span, *cache, out)

    def gate(self, gate_up: Array, out: Array) -> None:
        kernels.gate(gate_up, out)

    def route(self, scores: Array, shape: Shape, span: Span, routes: Routes) -> None:
        period, flat = scores.shape[1] if scores.ndim == 3 else 0, scores.reshape(-1, scores.shape[-1])
        experts.route(flat, period, shape.shares_sum_to_one, *span, routes.choices, routes.shares)

    def _by_experts(self, x: Array, slots_a_row: int, weight: Matrix, choices: Array, out: Array) -> int:
        """Gives the count of experts."""
        slots, bounds = experts.by_expert(choices)
        experts.products(x, slots_a_row, weight, choices, slots, bounds, out, self.threads)
        return len(bounds) - 1

    def expand(self, x: Array, gate_up: Matrix, routes: Routes, out: Array) -> None:
        choices = routes.choices[: len(x)]
        both = routes.scratch[: choices.size * 2 * out.shape[1]].reshape(choices.size, -1)
        self._by_experts(x, choices.shape[1], gate_up, choices, both)
        kernels.gate(both, out[: choices.size])

    def contract(self, gated: Array, down: Matrix, routes: Routes, touched: Array, x: Array) -> None:
        choices = routes.choices[: len(x)]
        outputs = routes.scratch[: choices.size * x.shape[1]].reshape(choices.size, -1)
        touched[0] += self._by_experts(gated, 1, down, choices, outputs)
        experts.combine(outputs, routes.shares, x)

    def stash(self, x: Array, scale: float, tap: int, span: Span, ring: Array) -> None:
        hidden = x.shape[1]
        ring[*_places(span, ring), tap * hidden : (tap + 1) * hidden] = scale * x.reshape(
            -1, span.rows, hidden
        )

    def recall(self, ring: Array, gain: Array, norms: int, eps: float, span: Span, out: Array) -> None:
        out[...] = ring[_places(span, ring)].reshape(out.shape)
        for piece, own in zip(np.hsplit(out, norms), np.split(gain, norms), strict=True) if norms else ():
            piece[...] = _normed(piece, own, eps)

    def join(
        self,
        embedded: Array,
        states: Array,
        gains: tuple[Array, Array],
        eps: float,
        rows: int,
        keep: int,
        is_normed: bool,
        x: Array,
        out: Array,
    ) -> None:
        hidden = x.shape[1]
        kept = states[: len(x) // keep * rows].reshape(-1, rows, hidden)[:, -keep:].reshape(x.shape)
        out[:, :hidden], out[:, hidden:] = _normed(embedded, gains[0], eps), _normed(kept, gains[1], eps)
        x[...] = out[:, hidden:] if is_normed else kept

    def choose(self, logits: Array, vocab: int, token_ids: Array, span: Span, out: Array) -> None:
        kernels.choose(logits, vocab, token_ids, *span, out)

    def sample(self, logits: Array, vocab: int, draws: Array, span: Span, out: Array) -> None:
        sampler.sample(logits, vocab, draws, *span, out)

    def look_up(self, tokens: Array, span: Span, out: Array) -> None:
        kernels.look_up(tokens, *span, out)

    def accept(self, tokens: Array, wanted: Array, lengths: Array, advance: bool, out: Array) -> None:
        kernels.accept(tokens, wanted, lengths, advance, out)
