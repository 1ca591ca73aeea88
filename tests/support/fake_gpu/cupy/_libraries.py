"""What the driver and cuBLAS answer when they are called through libcuda.cpp."""

import ctypes
import re
import sys
import traceback
from ctypes import POINTER, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda import pathfinder

from cupy._card import INVALID_VALUE, OUT_OF_MEMORY, CUDADriverError, CudaError, card
from cupy._memory import block_at
from cupy.cuda import Work, refuse_in_capture, streams

LIBRARY = "libcuda.so.1"
# The fake cuBLAS is in the same library. Under its own name, a torch that was built for CUDA would load it too.
_find = pathfinder.load_nvidia_dynamic_lib
pathfinder.load_nvidia_dynamic_lib = lambda name: (
    SimpleNamespace(abs_path=LIBRARY) if name == "cublas" else _find(name)
)
_callbacks, _objects = [], {}
NOT_FOUND, UNKNOWN = 500, 999
ATTRIBUTES_AT = 40  # bytes into a CUlaunchConfig
CUBLAS_INVALID_VALUE, CUBLAS_EXECUTION_FAILED, CUBLAS_NOT_SUPPORTED = 7, 13, 15
DATA_TYPES = {0: "float32", 2: "float16", 14: "bfloat16"}  # cudaDataType
BYTES_A_SECOND, FLOPS = 3e12, 6e14  # made up


def _answers(*prototype):
    """Make the function the C function of its name. What it raises is printed, and becomes the status."""

    def install(function):
        is_cublas = function.__name__.startswith("cublas")

        def call(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:
                traceback.print_exc()
                return (
                    CUBLAS_EXECUTION_FAILED
                    if is_cublas
                    else error.status
                    if isinstance(error, CudaError)
                    else UNKNOWN
                )

        _callbacks.append(callback := ctypes.CFUNCTYPE(c_int, *prototype)(call))
        slot = c_void_p.in_dll(ctypes.CDLL(LIBRARY), f"{function.__name__}_answer")
        slot.value = ctypes.cast(callback, c_void_p).value

    return install


def _handle(thing):
    _objects[id(thing)] = thing
    return id(thing)


@cache
def _shim():
    sys.path.append(str(Path(__file__).parents[3]))
    from support import cuda_shim

    return cuda_shim


class Function:
    """A loaded kernel. Like the driver, it knows its parameters from its code, and not from its caller."""

    def __init__(self, code, name):
        refuse_in_capture("loading a kernel")
        if not (
            found := re.search(rf"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?{name}\(([^)]*)\)", code)
        ):
            raise CUDADriverError(NOT_FOUND, f"there is no kernel named {name}")
        if not card().take("kernel"):
            raise CUDADriverError(OUT_OF_MEMORY)
        parameters = re.findall(r"[^,]+", re.sub("<.*?>", "", found[1]))
        self._types = [
            c_void_p if "*" in each else c_int for each in parameters
        ]  # a float is copied as its bits
        self._is_integer = all(re.search(r"\bint\*", each) for each in parameters if "*" in each)
        self._code, self._name, self._launches, self.ptr = code, name, 0, _handle(self)

    def _next_order(self):
        """The warps that run ahead change from one launch to the next."""
        self._launches += 1
        return _shim().ORDERS[self._launches % len(_shim().ORDERS)]

    def work(self, grid, threads, addresses):
        """The arguments are copied now, as in a real launch."""
        values = [kind(kind.from_address(addresses[at]).value) for at, kind in enumerate(self._types)]
        blocks = [block_at(each.value) for each in values if type(each) is c_void_p and each.value]

        def run():
            own = (c_void_p * len(values))(*map(ctypes.addressof, values))
            _shim().run(self._code, self._name, grid, threads, own, self._next_order())

        return Work(run if blocks and (self._is_integer or card().computes) else None, blocks)


@_answers()
def cuCtxSynchronize():
    for stream in streams.values():
        stream.synchronize()


@_answers(c_void_p, c_void_p, POINTER(c_void_p), c_void_p)
def cuLaunchKernelEx(address, function, parameters, extra):
    from cuda.bindings import driver  # NVIDIA's own layout of the structures

    config = driver.CUlaunchConfig(address)
    grid, threads = (config.gridDimX, config.gridDimY), config.blockDimX
    assert (config.gridDimZ, config.blockDimY, config.blockDimZ) == (1, 1, 1), (
        "the shim has no such dimensions"
    )
    assert not (extra or config.sharedMemBytes), "the shim has no dynamic shared memory"
    if not (0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < threads <= 1024):
        raise CUDADriverError(INVALID_VALUE, f"no card launches {grid} blocks of {threads} threads")
    if config.numAttrs:
        assert config.numAttrs == 1
        attribute = driver.CUlaunchAttribute(c_void_p.from_address(address + ATTRIBUTES_AT).value)
        assert (
            attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        assert attribute.value.programmaticStreamSerializationAllowed == 1
        assert card().settings["capability"] >= [9, 0], "a kernel can start early only from Hopper on"
    streams[int(config.hStream)].submit(_objects[function].work(grid, threads, parameters))


@dataclass
class _Context:
    stream: int = 0
    workspace: tuple[int, int] | None = None


@_answers(POINTER(c_void_p))
def cublasCreate_v2(handle):
    refuse_in_capture("cublasCreate")
    if not card().take("cublas"):
        return card().settings["cublas_failure"]
    handle[0] = _handle(_Context())
    return 0


@_answers(c_int, POINTER(c_int))
def cublasGetProperty(which, value):
    value[0] = (13, 0, 0)[which]


@_answers(c_void_p, c_int)
def cublasSetMathMode(handle, mode):
    return 0 if handle in _objects and mode & ~16 in range(4) else CUBLAS_INVALID_VALUE


@_answers(c_void_p, c_void_p)
def cublasSetStream_v2(handle, stream):
    _objects[handle].stream, _objects[handle].workspace = stream or 0, None


@_answers(c_void_p, c_void_p, c_size_t)
def cublasSetWorkspace_v2(handle, address, size):
    _objects[handle].workspace = address, size
    return CUBLAS_INVALID_VALUE if address % 256 else 0


@dataclass
class _Matrix:
    """As cuBLAS takes one: column after column, each `leading` elements from the last."""

    address: int
    dtype: np.dtype
    leading: int
    rows: int
    columns: int

    @property
    def nbytes(self):
        return (self.leading * (self.columns - 1) + self.rows) * self.dtype.itemsize

    def values(self):
        memory, each = (ctypes.c_char * self.nbytes).from_address(self.address), self.dtype.itemsize
        return np.ndarray((self.rows, self.columns), self.dtype, memory, strides=(each, each * self.leading))


def _multiply(a, b, c, transposed, alpha, beta):
    left, right = (each.values().astype(np.float32) for each in (a, b))
    product = alpha * ((left.T if transposed[0] else left) @ (right.T if transposed[1] else right))
    c.values()[...] = product + beta * c.values().astype(np.float32) if beta else product


_MATRIX, _SCALAR = (c_void_p, c_int, c_int), POINTER(c_float)


@_answers(c_void_p, *[c_int] * 5, _SCALAR, *_MATRIX, *_MATRIX, _SCALAR, *_MATRIX, c_int, c_int)
def cublasGemmEx(handle, transa, transb, m, n, k, alpha, *rest):
    pa, a_type, lda, pb, b_type, ldb, beta, pc, c_type, ldc, compute_type, _ = rest
    if compute_type != 68 or a_type != b_type or c_type not in (0, a_type):  # 68 is CUBLAS_COMPUTE_32F
        return CUBLAS_NOT_SUPPORTED
    matrices = (
        _Matrix(pa, np.dtype(DATA_TYPES[a_type]), lda, *((k, m) if transa else (m, k))),
        _Matrix(pb, np.dtype(DATA_TYPES[b_type]), ldb, *((n, k) if transb else (k, n))),
        _Matrix(pc, np.dtype(DATA_TYPES[c_type]), ldc, m, n),
    )
    if min(m, n, k) < 1 or any(each.leading < each.rows for each in matrices):
        return CUBLAS_INVALID_VALUE
    context, blocks = _objects[handle], [block_at(each.address, each.nbytes) for each in matrices]
    if context.workspace:
        blocks.append(block_at(*context.workspace))
    else:
        refuse_in_capture("cuBLAS's allocation of a workspace")
    run = partial(_multiply, *matrices, (transa, transb), alpha[0], beta[0]) if card().computes else None
    seconds = max(sum(each.nbytes for each in matrices) / BYTES_A_SECOND, 2 * m * n * k / FLOPS)
    streams[context.stream].submit(Work(run, blocks, seconds))
    return 0
