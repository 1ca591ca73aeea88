"""cuBLAS, called directly: CuPy refuses to call it on a stream that is being captured."""

import ctypes
from ctypes import byref, c_float, c_size_t, c_void_p
from functools import cache

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
PLAIN, TRANSPOSED = 0, 1
COMPUTE_FLOAT32, ANY_ALGORITHM = 68, -1
FLOAT32_REDUCTIONS = 16  # the math mode that keeps the partial sums of a split product in float32
ALLOC_FAILED = 3
NEARLY_FULL_BYTES = 128 << 20
WORKSPACE_BYTES = 32 << 20


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        # Where cuBLAS cannot make its handle or load a kernel for want of memory, it often gives another status.
        is_full = status == ALLOC_FAILED or cupy.cuda.runtime.memGetInfo()[0] < NEARLY_FULL_BYTES
        raise (MemoryError if is_full else RuntimeError)(f"{name} gave status {status}")


def cublas_version() -> str:
    parts = [ctypes.c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        _call("cublasGetProperty", index, byref(part))
    return ".".join(str(part.value) for part in parts)


class Cublas:
    def __init__(self, stream: int) -> None:
        self._handle, self._workspace = c_void_p(), cupy.empty(WORKSPACE_BYTES, "uint8")
        _call("cublasCreate_v2", byref(self._handle))
        _call("cublasSetMathMode", self._handle, FLOAT32_REDUCTIONS)
        # Setting the stream resets the workspace, so it comes first.
        _call("cublasSetStream_v2", self._handle, c_void_p(stream))
        _call(
            "cublasSetWorkspace_v2",
            self._handle,
            c_void_p(self._workspace.data.ptr),
            c_size_t(WORKSPACE_BYTES),
        )

    def product(
        self,
        x: int,
        weight: int,
        out: int,
        sizes: tuple[int, int, int],
        dtype: str,
        out_dtype: str,
        add: bool,
    ) -> None:
        """Row-major out = x @ weight.T, which in cuBLAS's column-major terms is weight.T @ x."""
        rows, columns, depth = sizes
        _call(
            "cublasGemmEx",
            *(self._handle, TRANSPOSED, PLAIN, columns, rows, depth, byref(c_float(1))),
            *(c_void_p(weight), TYPES[dtype], depth),
            *(c_void_p(x), TYPES[dtype], depth),
            *(byref(c_float(add)), c_void_p(out), TYPES[out_dtype], columns),
            *(COMPUTE_FLOAT32, ANY_ALGORITHM),
        )
