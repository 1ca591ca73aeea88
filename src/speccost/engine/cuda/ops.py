"""`Ops` on CUDA. Weights, activations and caches are 16-bit; sums, the residual and logits are float32."""

import ctypes
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
from numpy.typing import DTypeLike, NDArray

from speccost.core.errors import Refusal
from speccost.engine.cuda.runtime import Runtime
from speccost.engine.ops import (
    COLDEST,
    LOOKUP_TOKENS,
    ROW_MULTIPLE,
    Array,
    Cache,
    HeadWeights,
    Matrix,
    Routes,
    Span,
)
from speccost.models.shape import Shape

FILES = ("device.cuh", "rows.cu", "sampler.cu", "attention.cu", "product.cu", "eagle.cu", "experts.cu")
OWN_PRODUCT_ROWS, PRODUCT_THREADS = 16, 512  # as in product.cu
WARPS, MOST_WARPS, TILE = 4, 8, 16  # as in attention.cu
LARGEST_HEAD = 128  # a block's partial sums must fit in 48 KiB of shared memory
BLOCKS_PER_PROCESSOR = 2  # of WARPS warps: attention splits its keys until it has about this many
MOST_SPLITS = 32
JOB_SLOTS, FEW_ROWS, EXPERT_THREADS = 128, 32, 128  # as in experts.cu
TRIALS, TRIAL_MARKS = 3, (-1, -2)


class _Lists(NamedTuple):
    """As experts.cu has them."""

    counts: Array
    slots: Array
    jobs: Array
    outputs: Array

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.counts, self.slots, self.slots.shape[1], self.jobs


def check_shape(shape: Shape) -> None:
    if shape.head_dim % 16 or shape.head_dim > LARGEST_HEAD:
        raise Refusal(f"head_dim {shape.head_dim} is not supported on CUDA: only multiples of 16 up to 128")
    if shape.hidden % 4 or shape.inner % 4:
        raise Refusal("hidden_size and intermediate_size must be multiples of 4 on CUDA")


@cache
def source(dtype: str, head_dim: int = LARGEST_HEAD) -> str:
    files = (Path(__file__).with_name(name).read_text() for name in FILES)
    return f"#define BFLOAT {int(dtype == 'bfloat16')}\n#define HEAD {head_dim}\n" + "".join(files)


def _blocks(items: int, each: int) -> int:
    return -(-items // each)


def _threads(columns: int) -> int:
    """The size of a block that shares out one row, four columns at a time."""
    return min(32 * _blocks(columns, 4 * 32), 1024)


def _most_jobs(slots: int, experts: int) -> int:
    return min(slots, (slots + experts * (JOB_SLOTS - 1)) // JOB_SLOTS)


def _room(array: Array) -> int:
    """The rows of the buffer that it begins."""
    return len(array if array.base is None else array.base)


class CudaOps(Runtime):
    activation: DTypeLike = np.uint16  # the bits of `dtype`
    prefill_rows = 2048

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.dtype = dtype
        self._split_blocks = BLOCKS_PER_PROCESSOR * self.processors
        self._splits = self.zeros((self._split_blocks * WARPS, TILE, LARGEST_HEAD + 6), np.float32)
        self._finished = self.zeros((self._split_blocks,), np.int32)
        self._fastest_rows: dict[tuple[Any, ...], int] = {}

    def _run(
        self, name: str, grid: tuple[int, int], threads: int, *arguments: Any, head_dim: int = LARGEST_HEAD
    ) -> None:
        """Launch with Python numbers as 32-bit values and empty arrays as null pointers."""
        values = [
            ctypes.c_int(value)
            if isinstance(value, int)
            else ctypes.c_float(value)
            if isinstance(value, float)
            else ctypes.c_void_p(self.address(value) if value.size else None)
            for value in arguments
        ]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self.launch(source(self.dtype, head_dim), name, grid, threads, addresses)

    def matrix(self, host: NDArray[Any]) -> Matrix:
        return self.upload(host.astype(self.dtype, copy=False).view(np.uint16))

    def random_matrix(self, rows: int, columns: int, scale: float, seed: int) -> Matrix:
        matrix = self.zeros((rows, columns), np.uint16)
        self._run("fill_normal", (8 * self.processors, 1), 256, matrix, rows, columns, scale, seed)
        self.synchronize()  # add_product reads weights without waiting for the kernel before it
        return matrix

    def cache(self, shape: Shape, width: int, capacity: int) -> Cache:
        return Cache(*self.zeros((2, width, shape.kv_heads, capacity, shape.head_dim), np.uint16))

    def routes(self, shape: Shape, rows: int) -> Routes:
        assert shape.routing
        experts, chosen = shape.routing
        sizes = (experts + 1,), (experts, rows), (_most_jobs(rows * chosen, experts), 2)
        counts, slots, jobs = (self.zeros(size, np.int32) for size in sizes)
        lists = _Lists(counts, slots, jobs, self.zeros((rows * chosen, shape.hidden), np.float32))
        return Routes(self.zeros((rows, chosen), np.int32), self.zeros((rows, chosen), np.float32), lists)

    def opening(self, cache: Cache, tokens: int) -> list[Array]:
        return [array[0, head, :tokens] for array in cache for head in range(array.shape[1])]

    def embed(self, table: Matrix, scale: float, tokens: Array, span: Span, out: Array) -> None:
        arguments = table, *table.shape, float(scale), tokens, tokens.shape[1], *span, out
        self._run("embed", (len(out), 1), _threads(out.shape[1]), *arguments)

    def norm(self, x: Array, weight: Array, eps: float, rows: int, keep: int, out: Array) -> None:
        self._run(
            "normalise", (len(out), 1), _threads(len(weight)), x, weight, len(weight), eps, rows, keep, out
        )

    def linear(self, x: Array, weight: Matrix, out: Array, add: bool = False) -> None:
        columns, depth = weight.shape
        if add and len(x) <= OWN_PRODUCT_ROWS and columns % 16 == depth % 32 == 0:
            self._run(
                "add_product", (columns // 16, 1), PRODUCT_THREADS, x, len(x), weight, columns, depth, out
            )
            return
        self._multiply(x, weight, out, self._rows_for(x, weight, out, add), add)

    def _multiply(self, x: Array, weight: Matrix, out: Array, rows: int, add: bool) -> None:
        out_dtype = "float32" if out.dtype == np.float32 else self.dtype
        self.product(*map(self.address, (x, weight, out)), (rows, *weight.shape), self.dtype, out_dtype, add)

    def _rows_for(self, x: Array, weight: Matrix, out: Array, add: bool) -> int:
        """cuBLAS can be slower on a ragged count of rows than on the next round one, so both are tried once."""
        rows = len(x)
        rounded = ROW_MULTIPLE * _blocks(rows, ROW_MULTIPLE)
        if rows < 2 * ROW_MULTIPLE or rows == rounded or rounded > min(_room(x), _room(out)):
            return rows
        if (key := (rows, weight.shape, out.dtype, add)) not in self._fastest_rows:
            trial = self.zeros((rounded, out.shape[1]), out.dtype) if add else out

            def ms(count: int) -> float:
                self._multiply(x, weight, trial, count, add)  # keeps the device busy while the rest are sent
                self.mark(TRIAL_MARKS[0])
                for _ in range(TRIALS):
                    self._multiply(x, weight, trial, count, add)
                self.mark(TRIAL_MARKS[1])
                self.synchronize()
                return self.elapsed_ms(*TRIAL_MARKS)

            self._fastest_rows[key] = min((ms(count), count) for count in (rows, rounded) * 2)[1]
        return self._fastest_rows[key]

    def rotate(
        self, qkv: Array, extra: HeadWeights, table: Array, shape: Shape, span: Span, cache: Cache
    ) -> None:
        grid = len(qkv), _blocks(shape.heads + 2 * shape.kv_heads, WARPS)
        arguments = qkv, *extra, shape.eps, table, shape.heads, shape.kv_heads, *span, *cache
        self._run("rotate", grid, 32 * WARPS, *arguments, cache.keys.shape[2], head_dim=shape.head_dim)

    def attend(self, qkv: Array, shape: Shape, span: Span, cache: Cache, out: Array) -> None:
        width, kv_heads, capacity, _ = cache.keys.shape
        slots, queries = width * kv_heads, span.rows * shape.heads // kv_heads
        warps = WARPS if queries <= WARPS * TILE else MOST_WARPS
        blocks = slots * _blocks(queries, warps * TILE)
        wanted = self._split_blocks * WARPS // (blocks * warps)
        splits = max(1, min(wanted, _blocks(capacity, WARPS * TILE), MOST_SPLITS))
        run = partial(self._run, head_dim=shape.head_dim)
        arguments = qkv, shape.heads, kv_heads, *span, *cache, capacity, self._splits
        if queries <= TILE:
            run("attend", (blocks, splits), 32 * warps, *arguments, self._finished, out)
            return
        run("attend_many", (blocks, splits), 32 * warps, *arguments, out)
        if splits > 1:
            grid = slots, _blocks(queries * shape.head_dim, 4 * 32 * WARPS)
            run("merge_splits", grid, 32 * WARPS, self._splits, splits, shape.heads, kv_heads, span.rows, out)

    def gate(self, gate_up: Array, out: Array) -> None:
        rows, inner = out.shape
        self._run("gate", (rows, _blocks(inner, 4 * 256)), 256, gate_up, inner, out)

    def route(self, scores: Array, shape: Shape, span: Span, routes: Routes) -> None:
        experts, period = scores.shape[-1], scores.shape[1] if scores.ndim == 3 else 0
        arguments = (
            scores,
            period,
            experts,
            routes.choices.shape[1],
            shape.shares_sum_to_one,
            *span,
            *routes[:2],
        )
        self._run("route", (span.total, 1), 32 * _blocks(experts, 32), *arguments, *routes.scratch.arguments)

    def _by_experts(self, name: str, rows: int, half: int, routes: Routes, *arguments: Any) -> None:
        """Launch a product with matrices of 2 * half rows."""
        name, columns = (name, 16) if rows <= FEW_ROWS else (f"{name}_many", 32)
        jobs = _most_jobs(rows * routes.choices.shape[1], len(routes.scratch.slots))
        self._run(name, (_blocks(half, columns), jobs), EXPERT_THREADS, *arguments)

    def expand(self, x: Array, gate_up: Matrix, routes: Routes, out: Array) -> None:
        lists, chosen, inner = routes.scratch, routes.choices.shape[1], out.shape[1]
        arguments = x, x.shape[1], gate_up, inner, len(lists.slots), chosen, *lists.arguments, out
        self._by_experts("expand", len(x), inner, routes, *arguments)

    def contract(self, gated: Array, down: Matrix, routes: Routes, touched: Array, x: Array) -> None:
        lists, chosen, (rows, hidden) = routes.scratch, routes.choices.shape[1], x.shape
        experts = len(lists.slots)
        arguments = gated, gated.shape[1], down, hidden, experts, *lists.arguments, lists.outputs
        self._by_experts("contract", rows, hidden // 2, routes, *arguments)
        arguments = lists.outputs, routes.shares, hidden, experts, chosen, lists.counts, touched, x
        self._run("combine", (rows, _blocks(hidden, 4 * EXPERT_THREADS) + 1), EXPERT_THREADS, *arguments)

    def stash(self, x: Array, scale: float, tap: int, span: Span, ring: Array) -> None:
        arguments = x, x.shape[1], float(scale), tap, *span, ring, *ring.shape[1:]
        self._run("stash", (len(x), 1), _threads(x.shape[1]), *arguments)

    def recall(self, ring: Array, gain: Array, norms: int, eps: float, span: Span, out: Array) -> None:
        pieces, arguments = max(norms, 1), (ring, *ring.shape[1:], gain, eps, *span, out)
        self._run("recall", (len(out), pieces), _threads(out.shape[1] // pieces), *arguments)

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
        arguments = embedded, states, *gains, x.shape[1], eps, rows, keep, is_normed, x, out
        self._run("join", (len(x), 2), _threads(x.shape[1]), *arguments)

    def choose(self, logits: Array, vocab: int, token_ids: Array, span: Span, out: Array) -> None:
        arguments = logits, logits.shape[1], vocab, token_ids, *span, out, out.shape[1]
        self._run("choose", (len(logits), 1), _threads(vocab), *arguments)

    def sample(self, logits: Array, vocab: int, draws: Array, span: Span, out: Array) -> None:
        arguments = logits, logits.shape[1], vocab, draws, COLDEST, *span, out, out.shape[1]
        self._run("sample", (len(logits), 1), _threads(vocab), *arguments)

    def look_up(self, tokens: Array, span: Span, out: Array) -> None:
        grid = len(tokens) * span.rows, 1
        self._run("look_up", grid, 256, tokens, tokens.shape[1], LOOKUP_TOKENS, *span, out)

    def accept(self, tokens: Array, wanted: Array, lengths: Array, advance: bool, out: Array) -> None:
        width, capacity = tokens.shape
        arguments = tokens, wanted, capacity, lengths, width, out.shape[1] - 2, advance, out
        self._run("accept", (_blocks(width, 64), 1), 64, *arguments)
