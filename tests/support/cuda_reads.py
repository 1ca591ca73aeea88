"""Counts the kernels' reads of an array. g++ reports every load, so no formula of the engine's enters the count."""

import ctypes
from typing import NamedTuple

import numpy as np

from support.cuda_shim import ShimOps, build

FLAGS = (
    "-fsanitize=kernel-address",
    "-fsanitize-recover=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)
COUNTER = r"""
#define HOOK extern "C" __attribute__((no_sanitize_address)) void
static size_t watched, watched_size;
static struct Tally { int loads, trips, next_block; }* tallies;
HOOK watch(size_t start, size_t size, Tally* to) { watched = start, watched_size = size, tallies = to; }
HOOK __asan_loadN_noabort(size_t address, size_t size) {
    if (address - watched >= watched_size) return;
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    for (Tally *each = tallies + (address - watched) / 2, *end = each + size / 2; each < end; each++) {
        each->trips += !each->loads++ || each->next_block < block;
        each->next_block = block + 1;
    }
}
#define SIZED(size) \
    HOOK __asan_load##size##_noabort(size_t address) { __asan_loadN_noabort(address, size); } \
    HOOK __asan_store##size##_noabort(size_t) {}
SIZED(1) SIZED(2) SIZED(4) SIZED(8) SIZED(16)
HOOK __asan_storeN_noabort(size_t, size_t) {}
HOOK __asan_handle_no_return() {}
HOOK __asan_before_dynamic_init(const void*) {}
HOOK __asan_after_dynamic_init() {}
"""


class Reads(NamedTuple):
    """Counts for each 16-bit element."""

    loads: np.ndarray
    trips: np.ndarray  # loads that neither the same block nor the one just before it in the grid has made


class CountingOps(ShimOps):
    _watched = 0, 0, 0

    def watch(self, array):
        """Return counts of the array's shape, which grow as kernels run."""
        self._tallies = np.zeros((*array.shape, 3), np.int32)
        self._watched = array.ctypes.data, array.nbytes, self._tallies.ctypes.data
        return Reads(self._tallies[..., 0], self._tallies[..., 1])

    def launch(self, source, name, grid, threads, arguments):
        library = build(source + COUNTER, FLAGS)
        library.watch(*map(ctypes.c_size_t, self._watched))
        assert getattr(library, f"launch_{name}")(*grid, threads, arguments, len(arguments)), name
