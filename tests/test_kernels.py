"""The CUDA kernels: they compile, they agree with the CPU's ops, and a wrong one is caught."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from support.cuda_shim import ORDERS, ShimOps, kernel_names
from support.project import ROOT

from speccost.core.errors import Refusal
from speccost.devices.discovery import visible_gpus
from speccost.engine.cuda import ops as cuda_ops
from speccost.engine.decode import Decoder
from speccost.engine.ops import Draw
from speccost.engine.selfcheck import check_ops
from speccost.engine.weights import random_weights
from speccost.models import checkpoint
from speccost.models.eagle import usual_for
from speccost.models.routing import Routing

LLAMA = checkpoint.cached("llama-3.1-8b").shape
HEAD = usual_for(checkpoint.cached("llama-3.1-8b")).shape
# So that the check tries every op.
SMALL = replace(HEAD, heads=2, kv_heads=1, head_dim=16, routing=Routing(5, 2))
REGISTERS, SHARED_BYTES = 65536, 48 << 10  # the most in a block, on all three architectures
slow = pytest.mark.slow


@cache
def largest_blocks():
    """The most threads that each kernel is launched with, on shapes as large as any model's."""
    ops, most = ShimOps("bfloat16"), {}
    ops.launch = lambda _, name, grid, threads, *rest: most.update({name: max(most.get(name, 0), threads)})
    ops.product = lambda *_: None
    sizes = {"layers": 1, "heads": 8, "kv_heads": 1, "head_dim": 16, "inner": 32}
    wide = {"hidden": 4096, "vocab": 4096, "routing": None}
    target = random_weights(ops, replace(LLAMA, **sizes | wide), 0)
    head = random_weights(ops, replace(HEAD, **sizes | wide, taps=(0, 1)), 0, target)
    routed = random_weights(ops, replace(LLAMA, **sizes, hidden=32, vocab=32, routing=Routing(512, 2)), 0)
    for model, draft, draws in ((target, head, [Draw(1.0)]), (routed, "ngram", None)):
        Decoder(ops, model, draft, [[1] * 200], 2, 0, draws=draws).step()
    return most


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim"),
    [
        pytest.param(architecture, *kind, marks=[slow] * (kind[1] != 128))
        for architecture in ("sm_80", "sm_89", "sm_90")
        for kind in (("bfloat16", 128), ("float16", 64), ("bfloat16", 80))
    ],
)
def test_every_kernel_compiles_without_spills_and_fits_a_block(architecture, dtype, head_dim):
    source = cuda_ops.source(dtype, head_dim)
    as_cupy = [f"-arch={architecture}", "-std=c++17", "-ftz=true"]
    command = [sys.executable, "-P", ROOT / "tests/support/nvrtc.py", *as_cupy, "--ptxas-options=-v"]
    status, log, ptx = json.loads(subprocess.check_output(command, input=source.encode()))
    assert status == 0, log
    reports = dict(each.split("'", 1) for each in log.split("Compiling entry function '")[1:])
    threads = largest_blocks()
    assert reports.keys() == threads.keys() and len(kernel_names(source)) == len(reports)
    bounds = dict(re.findall(r"\.entry (\w+)\([^)]*\)\s*\.maxntid (\d+)", ptx))
    assert len(bounds) == source.count("__launch_bounds__")
    for name, report in reports.items():
        assert " 0 bytes stack frame, 0 bytes spill stores" in report, name
        # Registers are given out 8 to a thread at a time, and for 4 warps at a time.
        registers = -(-int(re.search(r"(\d+) registers", report)[1]) // 8) * 8
        assert registers * -(-threads[name] // 128) * 128 <= REGISTERS, name
        assert threads[name] <= int(bounds.get(name, 1024)), name
        assert sum(map(int, re.findall(r"(\d+) bytes smem", report))) <= SHARED_BYTES, name


@pytest.mark.shim
@pytest.mark.parametrize(
    ("dtype", "heads"),
    [
        ("bfloat16", {"heads": 8, "kv_heads": 2}),
        ("float16", {"heads": 7, "kv_heads": 1, "head_dim": 64, "qkv_bias": True}),
        ("bfloat16", {"heads": 2, "kv_heads": 2, "head_dim": 80, "qk_norm": True}),
    ],
)
@pytest.mark.parametrize("order", ORDERS)
def test_kernels_agree_with_the_cpu(dtype, heads, order):
    check_ops(ShimOps(dtype, order), replace(LLAMA, **heads), lengths=(70, 3, 18))


@pytest.mark.parametrize(
    "backend",
    [pytest.param(ShimOps, marks=pytest.mark.shim), pytest.param(cuda_ops.CudaOps, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(("routing", "sum_to_one"), [(Routing(128, 8), True), (Routing(40, 3), False)])
def test_the_kernels_of_experts_and_heads_agree_with_the_cpu(backend, routing, sum_to_one):
    check_ops(backend("bfloat16"), replace(SMALL, routing=routing, shares_sum_to_one=sum_to_one), (9, 3, 18))


@slow
@pytest.mark.shim
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("heads", "head_dim", "depth"), [(8, 128, 7), (7, 32, 4), (16, 96, 7), (1, 48, 16), (3, 112, 5)]
)
def test_attention_agrees_for_any_count_of_tiles_and_splits(heads, head_dim, depth, order):
    shape = replace(LLAMA, heads=heads, kv_heads=1, head_dim=head_dim)
    for lengths in ((40, 2), (230, 3, 66)):
        check_ops(ShimOps("float16", order), shape, lengths, depth)


@pytest.mark.parametrize(("rounded_ms", "rows"), [(1, 384), (3, 300)])
def test_a_product_takes_spare_rows_only_where_that_is_faster(rounded_ms, rows):
    ops, taken, product = ShimOps("float16"), [], ShimOps.product
    ops.product = lambda *given: (taken.append(given[3][0]), product(ops, *given))
    ops.mark, ops.elapsed_ms = lambda _: None, lambda *_: 2 if taken[-1] == 300 else rounded_ms
    x, weight, out = ops.matrix(np.ones((384, 8))), ops.matrix(np.ones((4, 8))), np.ones((384, 4), np.float32)
    ops.linear(x[:300], weight, out[:300], add=True)
    assert taken[-1] == rows and (out[:300] == 9).all()
    ops.linear(x[:300], weight, np.ones((300, 4), np.float32), add=True)
    assert taken[-1] == 300


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "heads",
    [
        {},
        {"head_dim": 64},
        {"heads": 28, "kv_heads": 4, "qkv_bias": True},
        {"heads": 4, "kv_heads": 4, "head_dim": 80, "qk_norm": True},
    ],
)
@pytest.mark.parametrize("lengths", [(2500, 3, 18, 257) if visible_gpus() else (70, 3, 18)])
def test_kernels_agree_with_the_cpu_on_a_gpu(dtype, heads, lengths):
    check_ops(cuda_ops.CudaOps(dtype), replace(LLAMA, **heads), lengths, depth=7)


MORE_FAULTS = [
    ("attend", "b * c + a * s", "b * c - a * s"),
    ("gate", "expf(-x)", "expf(x)"),
    ("choose", "some[i] > top", "some[i] > top && i < 2"),
    ("choose", "token_ids[best]", "best"),
    ("route", "other < expert", "other <= expert"),
    ("expand", "i & 2 ? half : 0", "i & 2 ? 16 : 0"),
    ("expand", "at % JOB_SLOTS == 0", "at == 0"),
    ("contract", "rank < chosen; rank++", "rank < 1; rank++"),
    ("stash", " % period", " % (period - 1)"),
    ("recall", "/ size + eps", "/ columns + eps"),
    ("attend", "query % TILE, dim", "0, dim"),
    ("expand", "turn % own_jobs * JOB_SLOTS", "job.at[1]"),
]


@pytest.mark.shim
@pytest.mark.parametrize(
    ("op", "right", "wrong"),
    [
        ("attend", "<= sees[h]", "<= sees[h] + 1"),
        ("linear", "i < PRODUCT_WARPS;", "i < PRODUCT_WARPS - 1;"),
        ("sample", "top_p * row.mass(floor)", "top_p * row.mass(LEAST)"),
        ("expand", "i % 2 * half * depth", "i % 2 * 8 * depth"),
        ("join", "is_normed ? normed : values", "values"),
        ("accept", "agreed && count", "count"),
        *(pytest.param(*each, marks=slow) for each in MORE_FAULTS),
    ],
)
def test_a_wrong_kernel_is_refused_by_name(monkeypatch, op, right, wrong):
    source = cuda_ops.source("float16", SMALL.head_dim)
    assert right in source
    monkeypatch.setattr(cuda_ops, "source", lambda *_: source.replace(right, wrong))
    with pytest.raises(Refusal, match=f"`{op}` differs"):
        check_ops(ShimOps("float16"), SMALL, lengths=(70, 3, 5))


def waits():
    """Every barrier and wait for copies, but the one before a fence: it guards against blocks that run at once."""
    source = cuda_ops.source("float16", SMALL.head_dim)
    sampler = range(source.index("struct Row {"), source.index("float mass("))
    pattern = r"__syncthreads\(\);(?![^;]*__threadfence)|await_copies<.*>\(\);"
    return [
        pytest.param(match, marks=[slow] * (match.start() not in sampler))
        for match in re.finditer(pattern, source)
    ]


@pytest.mark.shim
@pytest.mark.parametrize("wait", waits())
def test_the_check_fails_without_any_one_barrier(monkeypatch, wait):
    monkeypatch.setattr(
        cuda_ops, "source", lambda *_: wait.string[: wait.start()] + wait.string[wait.end() :]
    )
    with pytest.raises((Refusal, AssertionError), match=r"`\w+` (differs|hangs)"):
        for order in ORDERS:
            check_ops(ShimOps("float16", order), replace(SMALL, heads=4), lengths=(140, 3, 5))


@pytest.mark.gpu
@pytest.mark.hardware("it needs 22 TFLOP of products in flight")
def test_a_second_runtime_leaves_the_first_ones_copies_in_order():
    first = cuda_ops.CudaOps("bfloat16")
    matrix, out = first.random_matrix(8192, 8192, 1.0, 0), first.zeros((8192, 8192), np.float32)
    cuda_ops.CudaOps("bfloat16")
    for _ in range(20):
        first.linear(matrix, matrix, out, add=True)
    assert first.download(out[-1])[-1] == pytest.approx(20 * 8192, rel=0.04)
