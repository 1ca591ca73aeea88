"""Device memory, which is host memory that ends at a page that faults, and CuPy's pool, which only counts."""

import ctypes
import gc
import math
import mmap
import weakref
from bisect import bisect_right, insort
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from cupy._card import ILLEGAL_ADDRESS, MIB, CUDADriverError, card

NO_RESERVE = 0x4000
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_blocks, _address = [], attrgetter("address")


def _rounded(size, unit):
    return -(-size // unit) * unit


class OutOfMemoryError(MemoryError):
    pass


@dataclass
class _Segment:
    """One cudaMalloc. The pool hands out its rest, and all of it again once no array is in it."""

    size: int
    filled: int = 0
    arrays: int = 0

    @property
    def cost(self):
        """The driver maps pages of 2 MiB, which only small allocations share."""
        return _rounded(self.size, 2 * MIB) if self.size > MIB else self.size


class MemoryPool:
    """As CuPy's, it rounds to 512 bytes, takes the best fit, and keeps what is freed until memory runs out."""

    def __init__(self):
        self._segments = []

    def take(self, size):
        """Return the function that gives the memory back."""
        size = _rounded(size, 512)
        fitting = [each for each in self._segments if each.size - each.filled >= size]
        segment = min(fitting, key=lambda each: each.size - each.filled) if fitting else self._grow(size)
        segment.filled, segment.arrays = segment.filled + size, segment.arrays + 1
        card().in_arrays += size

        def give_back():
            card().in_arrays -= size
            segment.arrays -= 1
            segment.filled *= segment.arrays > 0

        return give_back

    def _grow(self, size):
        segment = _Segment(size)
        if not card().take("allocation", segment.cost):
            gc.collect()
            self.free_all_blocks()
            if not card().take("allocation", segment.cost):
                held = sum(each.size for each in self._segments)
                raise OutOfMemoryError(
                    f"Out of memory allocating {size:,} bytes (allocated so far: {held:,} bytes)."
                )
        self._segments.append(segment)
        return segment

    def free_all_blocks(self):
        empty = [each for each in self._segments if not each.arrays]
        card().used -= sum(each.cost for each in empty)
        self._segments = [each for each in self._segments if all(each is not other for other in empty)]


pool = MemoryPool()


class Block:
    """An array's memory. It stays mapped while queued work or a graph refers to it, but is then marked as freed."""

    def __init__(self, size, dtype):
        pages = _rounded(size, mmap.PAGESIZE)
        self._map = mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE | NO_RESERVE)
        end = ctypes.addressof(ctypes.c_char.from_buffer(self._map)) + pages
        _protect(end, mmap.PAGESIZE, 0)
        self.address, self.size, self.is_freed = end - _rounded(size, 16), size, False
        self._is_integer = dtype == np.int32

    @property
    def holds_data(self):
        return self._is_integer or card().computes

    def free(self):
        self.is_freed = True
        _blocks.remove(self)


def block_at(address, size=1):
    """Return the live block that has all of these bytes."""
    index = bisect_right(_blocks, address, key=_address) - 1
    if index < 0 or address + size > (block := _blocks[index]).address + block.size:
        raise CUDADriverError(ILLEGAL_ADDRESS, f"{size} bytes at {address:#x} are not within one live array")
    return block


def host_array(shape, dtype, is_pinned=False):
    """Return zeros that kernels may use, until the array and all its views are gone."""
    dtype = np.dtype(dtype)
    if not (size := math.prod(np.atleast_1d(shape).tolist()) * dtype.itemsize):
        return np.zeros(shape, dtype)
    give_back = (lambda: None) if is_pinned else pool.take(size)
    insort(_blocks, block := Block(size, dtype), key=_address)
    owner = np.frombuffer((ctypes.c_char * size).from_address(block.address), dtype)
    weakref.finalize(owner, lambda: (block.free(), give_back())).atexit = False
    return owner.reshape(shape)
