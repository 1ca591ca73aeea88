"""The real Runtime and Cublas over the stand-in: its rules, and running out of memory at each kind of call."""

import numpy as np
import pytest

from speccost.core.errors import OutOfMemory
from speccost.devices.device import Device
from speccost.devices.memory import release_memory
from speccost.engine.cuda import runtime
from speccost.engine.cuda.ops import CudaOps
from speccost.subjects.turns import noticing_memory

MIB = 2**20


@pytest.fixture
def ops(fake_card):
    """Nothing is loaded yet, as in a new process."""
    runtime._compile.cache_clear()
    runtime._only_cublas.cache_clear()
    return CudaOps("float16")


def product(ops):
    """Return work that adds 8 to every element of `out`, and `out`."""
    x, weight, out = ops.matrix(np.ones((3, 8))), ops.matrix(np.ones((4, 8))), ops.zeros((3, 4), np.float32)
    return lambda: ops.linear(x, weight, out, add=True), out


def test_a_graph_runs_when_it_is_launched_and_not_while_it_is_captured(ops):
    work, out = product(ops)
    replay = ops.record(work)
    assert (ops.download(out) == 8).all()
    replay(), replay()
    assert (ops.download(out) == 24).all()


def test_runtimes_share_one_stream_and_one_cublas(ops, fake_card):
    work, out = product(ops)
    work()
    used, other = fake_card.in_arrays, CudaOps("float16")
    product(other)[0]()
    work()
    assert (ops.download(out) == 16).all() and fake_card.in_arrays - used < 16 * MIB


def test_work_on_another_stream_is_not_waited_for(ops):
    import cupy

    work, out = product(ops)
    work()
    cupy.cuda.Stream(non_blocking=True).use()
    assert not out.get().any()


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda ops, _: ops.zeros((1,), np.int32), "an allocation"),
        (lambda _, array: array.set(np.zeros(1, np.int32)), "a copy from the host"),
        (lambda ops, array: ops.download(array), "a wait"),
        (lambda ops, _: ops.synchronize(), "a wait"),
    ],
)
def test_what_spoils_a_capture_is_named_and_the_stream_goes_on(ops, call, said):
    array = ops.zeros((1,), np.int32)
    with pytest.raises(RuntimeError, match=f"{said} is not permitted"):
        ops.record(lambda: call(ops, array))
    assert ops.download(ops.upload(np.arange(3))).tolist() == [0, 1, 2]


def test_a_graph_does_not_keep_its_arrays(ops):
    replay = ops.record(product(ops)[0])
    with pytest.raises(RuntimeError, match="freed"):
        replay()


def test_a_product_stays_within_its_arrays(ops):
    x, weight, out = ops.matrix(np.ones((3, 8))), ops.matrix(np.ones((4, 8))), ops.zeros((2, 4), np.float32)
    with pytest.raises(RuntimeError, match="cublasGemmEx gave status"):
        ops.linear(x, weight, out)


def test_marks_have_a_time_only_after_a_wait(ops):
    ops.mark(0), ops.mark(1)
    with pytest.raises(RuntimeError, match="not been reached"):
        ops.elapsed_ms(0, 1)
    ops.synchronize()
    assert ops.elapsed_ms(0, 1) > 0


def test_freed_memory_is_in_use_until_it_is_released_or_needed(ops, fake_card):
    release_memory()
    before = fake_card.used
    fake_card.settings["memory_mib"] = before // MIB + 1000
    for mib in (600, 800):
        ops.zeros((mib * MIB,), np.uint8)
        assert fake_card.used == before + mib * MIB
    with pytest.raises(MemoryError):
        ops.zeros((1002 * MIB,), np.uint8)
    assert fake_card.used == before


def test_a_graph_has_room_where_freed_arrays_filled_the_card(ops, fake_card):
    work, out = product(ops)
    work()
    ops.zeros((100 * MIB,), np.uint8)
    fake_card.settings["memory_mib"] = fake_card.used // MIB + 1
    ops.record(work)()
    assert (ops.download(out) == 24).all()


@pytest.mark.parametrize("what", ["allocation", "graph", "kernel", "cublas"])
def test_running_out_of_memory_is_a_memory_error_and_can_be_tried_again(ops, fake_card, what):
    (work, out), gate_up = product(ops), ops.zeros((1, 8), np.uint16)

    def attempt():
        ops.record(work)
        fake_card.settings["computes_up_to_mib"] = 0  # which spares compiling the kernel
        ops.gate(gate_up, ops.zeros((1, 4), np.uint16))

    release_memory()
    fake_card.settings["fails_above_mib"] = {what: 0}
    with pytest.raises(MemoryError):
        attempt()
    fake_card.settings |= {"fails_above_mib": {}, "computes_up_to_mib": 256}
    before = ops.download(out)
    attempt()
    fake_card.settings["computes_up_to_mib"] = 256
    assert (ops.download(out) == before + 8).all()


@pytest.mark.parametrize(("free_mib", "error"), [(60, MemoryError), (1000, RuntimeError)])
def test_another_status_of_cublas_means_no_memory_only_on_a_full_card(ops, fake_card, free_mib, error):
    work, _ = product(ops)
    fake_card.settings |= {"fails_above_mib": {"cublas": 0}, "cublas_failure": 1}
    fake_card.settings["memory_mib"] = fake_card.used // MIB + free_mib
    with pytest.raises(error, match="cublasCreate_v2 gave status 1"):
        work()


@pytest.mark.slow
@pytest.mark.parametrize("capability", [[8, 0], [8, 9], [9, 0], [12, 0]])
def test_a_kernel_is_launched_as_each_generation_allows(fake_card, capability):
    fake_card.settings["capability"] = capability
    ops = CudaOps("float16")
    assert ops.download(ops.random_matrix(8, 8, 1.0, 0)).all()


@pytest.mark.parametrize(
    ("said", "raised"),
    [
        ("cudaErrorMemoryAllocation: out of memory", OutOfMemory),
        ("CUDA_ERROR_OUT_OF_MEMORY: out of memory", OutOfMemory),
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", OutOfMemory),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", OutOfMemory),
        ("cudaErrorIllegalAddress: an illegal memory access was encountered", RuntimeError),
        ("an index is out of memory bounds", RuntimeError),
    ],
)
def test_what_a_users_cupy_or_torch_says_of_a_full_card_is_noticed(said, raised):
    with pytest.raises(raised), noticing_memory(Device({})):
        raise RuntimeError(said)
