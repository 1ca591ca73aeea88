"""Tells when memory has run out, and frees what one cell has left, so that it does not affect the next."""

import ctypes
import gc
import re
import sys
from contextlib import suppress

# What CuPy, torch and Triton say in a plain RuntimeError, when it is not their own allocator that fails.
CARD_IS_FULL = re.compile(r"(?i:cuda).*: out of memory|CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(CARD_IS_FULL.search(str(error)))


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
