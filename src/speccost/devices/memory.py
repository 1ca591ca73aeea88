"""Frees the memory that one cell has left, so that it does not affect the next cell's figures."""

import ctypes
import gc
import sys
from contextlib import suppress


def release_memory(caches: bool = True) -> None:
    """Collect garbage. With `caches`, also release the free blocks that CuPy, torch and malloc keep."""
    gc.collect()
    if not caches:
        return
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
