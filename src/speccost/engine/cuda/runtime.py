"""Memory, launches, graphs and events on the current GPU, all on one stream."""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char, c_int, c_uint, c_void_p
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from speccost.core.errors import Refusal
from speccost.engine.ops import Array

EARLY_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION; see await_inputs in device.cuh
OUT_OF_MEMORY = 2  # the status in both the driver and the runtime
P = ParamSpec("P")
T = TypeVar("T")


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("gap", c_int), ("value", c_int), ("rest", c_char * 60))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


def _allocating(call: Callable[P, T]) -> Callable[P, T]:
    """Make the call raise MemoryError when the card is full. CuPy does that itself only for arrays."""

    @wraps(call)
    def checked(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return call(*arguments, **options)
        except RuntimeError as error:
            if getattr(error, "status", None) == OUT_OF_MEMORY:
                raise MemoryError(f"CUDA found no room in `{call.__name__}`") from error
            raise

    return checked


@cache
def _compile(source: str) -> Any:
    import cupy

    return cupy.RawModule(code=source)


@cache
def _only_stream() -> Any:
    """CuPy allocates and copies on the current stream, so a second runtime must not bring another."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


@cache
def _only_cublas() -> Any:
    """A handle is never destroyed, so one for each runtime would leave the self-check's in a cell's memory."""
    from speccost.engine.cuda.cublas import Cublas

    return Cublas(_only_stream().ptr)


class Runtime:
    @_allocating
    def __init__(self) -> None:
        import cupy

        self._cupy, device = cupy, cupy.cuda.Device()
        capability = int(device.compute_capability)
        if capability < 80:
            raise Refusal("the engine's kernels need an Ampere or newer GPU; set `device: cpu`")
        self._early_launch = capability >= 90
        self.processors: int = device.attributes["MultiProcessorCount"]
        self._stream = _only_stream()
        self._stream.use()
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._events: dict[int, Any] = defaultdict(cupy.cuda.Event)
        self._kernel = cache(lambda source, name: _compile(source).get_function(name).kernel.ptr)

    def product(self, *arguments: Any) -> None:
        _only_cublas().product(*arguments)

    @_allocating
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._cupy.zeros(shape, dtype)

    @_allocating
    def upload(self, host: NDArray[Any]) -> Array:
        array = self._cupy.empty(host.shape, host.dtype)
        array.set(host)
        self.synchronize()  # the caller may change or drop `host`
        return array

    def download(self, array: Array) -> NDArray[Any]:
        host: NDArray[Any] = array.get()
        return host

    def copy(self, source: Array, out: Array) -> None:
        out.data.copy_from_device_async(source.data, source.nbytes)

    @_allocating
    def mailbox(self, shape: tuple[int, ...]) -> NDArray[Any]:
        import cupyx

        pinned: NDArray[Any] = cupyx.zeros_pinned(shape, np.int32)
        return pinned

    def address(self, array: Array) -> int:
        return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)

    @_allocating
    def launch(self, source: str, name: str, grid: tuple[int, int], threads: int, arguments: Any) -> None:
        # Through the driver, because CuPy cannot set launch attributes.
        early = ctypes.pointer(_Attribute(EARLY_LAUNCH, 0, 1))
        config = _LaunchConfig((*grid, 1), (threads, 1, 1), 0, self._stream.ptr, early, self._early_launch)
        kernel = c_void_p(self._kernel(source, name))
        if status := self._driver.cuLaunchKernelEx(ctypes.byref(config), kernel, arguments, None):
            raise self._cupy.cuda.driver.CUDADriverError(status)

    @_allocating
    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        # The driver cannot take a graph's memory from the blocks that CuPy keeps.
        self._cupy.get_default_memory_pool().free_all_blocks()
        work()  # compiles and plans, which a capture does not allow
        self._stream.begin_capture()
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):  # a spoiled capture ends with an error that would hide the cause
                self._stream.end_capture()
            raise
        graph = self._stream.end_capture()

        @_allocating  # the first launch uploads the graph
        def replay() -> None:
            graph.launch(self._stream)

        return replay

    def synchronize(self) -> None:
        self._stream.synchronize()

    @_allocating
    def mark(self, slot: int) -> None:
        self._events[slot].record(self._stream)

    def elapsed_ms(self, first: int, last: int) -> float:
        return float(self._cupy.cuda.get_elapsed_time(self._events[first], self._events[last]))
