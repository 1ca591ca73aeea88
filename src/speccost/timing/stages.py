"""Times the named stages of a step."""

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from speccost.timing.distribution import Distribution, check_sample

NO_CUDA_WORK = (3, 201)  # the driver is not initialised, or this thread has no context


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def synchronize_gpu() -> bool:
    """Wait for this thread's CUDA work, whichever library queued it. Return False if it has not used CUDA."""
    driver = _driver()
    if driver is None or (status := driver.cuCtxSynchronize()) in NO_CUDA_WORK:
        return False
    if status:
        raise RuntimeError(f"CUDA work failed with driver error {status}")
    return True


class StageTimings:
    """Collects times in milliseconds by stage. `synchronize` waits for the device, which by default is CUDA."""

    def __init__(self, synchronize: Callable[[], object] = synchronize_gpu) -> None:
        self._synchronize = synchronize
        self._samples: dict[str, list[float]] = {}
        if synchronize is synchronize_gpu:
            _driver()  # or the first stage would load it, inside a step that is being timed

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        """Time the block and the device work that it queues. If it raises, nothing is recorded."""
        self._synchronize()
        began = time.perf_counter()
        yield
        self._synchronize()
        self.push(name, (time.perf_counter() - began) * 1e3)

    def push(self, name: str, ms: float) -> None:
        sample = check_sample(ms)
        self._samples.setdefault(name, []).append(sample)

    def distributions(self) -> dict[str, Distribution]:
        """Return each stage's median and p95, with the stages in lexical order."""
        return {name: Distribution.from_samples(ms) for name, ms in sorted(self._samples.items())}

    def totals_ms(self) -> dict[str, float]:
        return {name: math.fsum(ms) for name, ms in sorted(self._samples.items())}

    def take_totals_ms(self) -> dict[str, float]:
        """Return each stage's total, and drop all samples."""
        totals = self.totals_ms()
        self._samples.clear()
        return totals

    def is_empty(self) -> bool:
        return not self._samples
