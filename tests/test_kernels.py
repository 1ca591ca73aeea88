"""The CUDA kernels: they compile, they agree with the CPU's ops, and a wrong one is caught."""

from dataclasses import replace

import numpy as np
import pytest
from support.cuda_shim import ORDERS, ShimOps, kernel_names

from speccost.core.errors import Refusal
from speccost.devices.discovery import visible_gpus
from speccost.engine.cuda import ops as cuda_ops
from speccost.engine.selfcheck import check_ops
from speccost.models import checkpoint
from speccost.models.eagle import usual_for
from speccost.models.routing import Routing

LLAMA = checkpoint.cached("llama-3.1-8b").shape
HEAD = usual_for(checkpoint.cached("llama-3.1-8b")).shape
# So that the check tries every op.
SMALL = replace(HEAD, heads=2, kv_heads=1, head_dim=16, routing=Routing(5, 2))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 128), ("float16", 64), ("bfloat16", 80)])
def test_every_kernel_compiles_without_spills(architecture, dtype, head_dim):
    from cuda.bindings import nvrtc

    source = cuda_ops.source(dtype, head_dim)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [f"-arch={architecture}".encode(), b"-std=c++17", b"--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.decode()
    assert log.count(b" 0 bytes spill stores") == len(kernel_names(source)) == source.count("__global__")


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


@pytest.mark.shim
@pytest.mark.parametrize(
    ("op", "right", "wrong"),
    [
        ("attend", "<= sees[h]", "<= sees[h] + 1"),
        ("attend", "b * c + a * s", "b * c - a * s"),
        ("linear", "i < PRODUCT_WARPS;", "i < PRODUCT_WARPS - 1;"),
        ("gate", "expf(-x)", "expf(x)"),
        ("choose", "some[i] > top", "some[i] > top && i < 2"),
        ("sample", "top_p * row.mass(floor)", "top_p * row.mass(LEAST)"),
        ("choose", "token_ids[best]", "best"),
        ("route", "other < expert", "other <= expert"),
        ("expand", "first, inner + first", "first, inner"),
        ("expand", "at % JOB_SLOTS == 0", "at == 0"),
        ("contract", "rank < chosen; rank++", "rank < 1; rank++"),
        ("stash", " % period", " % (period - 1)"),
        ("recall", "/ size + eps", "/ columns + eps"),
        ("join", "is_normed ? normed : values", "values"),
        ("accept", "agreed && count", "count"),
    ],
)
def test_a_wrong_kernel_is_refused_by_name(monkeypatch, op, right, wrong):
    source = cuda_ops.source("float16", SMALL.head_dim)
    assert right in source
    monkeypatch.setattr(cuda_ops, "source", lambda *_: source.replace(right, wrong))
    with pytest.raises(Refusal, match=f"`{op}` differs"):
        check_ops(ShimOps("float16"), SMALL, lengths=(6, 3, 5))


@pytest.mark.shim
@pytest.mark.parametrize("order", ORDERS)
def test_a_missing_barrier_is_caught(monkeypatch, order):
    """Without this one, a warp that runs ahead overwrites a sum that the others have yet to read."""
    before, after = cuda_ops.source("float16", SMALL.head_dim).split("__device__ void scan(")
    source = f"{before}__device__ void scan({after.replace('__syncthreads();', '', 1)}"
    monkeypatch.setattr(cuda_ops, "source", lambda *_: source)
    with pytest.raises((Refusal, AssertionError), match=r"`sample` (differs|hangs)"):
        check_ops(ShimOps("float16", order), SMALL, lengths=(6, 3, 5))


@pytest.mark.gpu
@pytest.mark.hardware("it needs 22 TFLOP of products in flight")
def test_a_second_runtime_leaves_the_first_ones_copies_in_order():
    first = cuda_ops.CudaOps("bfloat16")
    matrix, out = first.random_matrix(8192, 8192, 1.0, 0), first.zeros((8192, 8192), np.float32)
    cuda_ops.CudaOps("bfloat16")
    for _ in range(20):
        first.linear(matrix, matrix, out, add=True)
    assert first.download(out[-1])[-1] == pytest.approx(20 * 8192, rel=0.04)
