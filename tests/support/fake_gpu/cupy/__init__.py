"""Stands in for the part of CuPy 14 that speccost uses. FAKE_CUPY=missing makes it fail to import."""

import ctypes
import os
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from cupy._libraries import Function
from cupy._memory import block_at, host_array, pool
from cupy.cuda import Work, get_current_stream, refuse_in_capture

if os.environ.get("FAKE_CUPY") == "missing":
    raise ModuleNotFoundError("No module named 'cupy'")
__version__ = "14.2.0+fake"


class MemoryPointer(NamedTuple):
    ptr: int

    def copy_from_device_async(self, src, size):
        if size:
            blocks = block_at(self.ptr, size), block_at(src.ptr, size)
            run = partial(ctypes.memmove, self.ptr, src.ptr, size) if blocks[0].holds_data else None
            get_current_stream().submit(Work(run, blocks))


class ndarray:
    """The host cannot read it or write to it, except by `get` and `set`."""

    def __init__(self, values, base=None):
        self._values, self.base = values, base
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        self.size, self.nbytes = values.size, values.nbytes

    @cached_property
    def data(self):
        assert self._values.flags.c_contiguous, "whoever takes this pointer would ignore the view's strides"
        return MemoryPointer(self._values.ctypes.data if self.size else 0)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return ndarray(self._values[*index, ...], self if self.base is None else self.base)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError(f"only a NumPy array of {self.dtype} can be set")
        if arr.shape != self.shape:
            raise ValueError(f"Shape mismatch. Old shape: {self.shape}, new shape: {arr.shape}")
        refuse_in_capture("a copy from the host")
        if self.size and block_at(self.data.ptr).holds_data:
            get_current_stream().submit(Work(partial(np.copyto, self._values, arr)))

    def get(self):
        get_current_stream().synchronize()
        if self.size and block_at(self._values.ctypes.data).holds_data:
            return self._values.copy()
        return np.zeros(self.shape, self.dtype)


def zeros(shape, dtype=float):
    refuse_in_capture("an allocation")
    return ndarray(host_array(shape, dtype))


def empty(shape, dtype=float):
    array = zeros(shape, dtype)
    if array.size and block_at(array.data.ptr).holds_data:
        ctypes.memset(array.data.ptr, 0xFF, array.nbytes)  # NaN in every type of float
    return array


def get_default_memory_pool():
    return pool


class RawKernel:
    def __init__(self, code, name):
        self._code, self._name = code, name

    @cached_property
    def kernel(self):
        return Function(self._code, self._name)

    def __call__(self, grid, block, args):
        assert not args, "only the driver's own launch takes arguments here"
        get_current_stream().submit(self.kernel.work((*grid, 1)[:2], block[0], None))


class RawModule:
    def __init__(self, *, code):
        self.get_function = cache(partial(RawKernel, code))
