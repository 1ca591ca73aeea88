"""The card that this process uses: its settings, its count of memory and its errors.

The settings are its entry in the file that FAKE_GPUS names, over DEFAULTS.
"""

import ctypes
import fcntl
import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

MIB = 2**20
DEFAULTS = {
    "memory_mib": 81_559,
    "capability": [9, 0],
    "processors": 132,
    # With more than this in arrays, only int32 arrays hold data and only the kernels on those run. So a model of
    # real size fits on the host, after a self-check that was computed.
    "computes_up_to_mib": 256,
    # An "allocation", a "graph", a "kernel" or "cublas" runs out of memory once arrays take more than this.
    "fails_above_mib": {},
    "cublas_failure": 3,  # CUBLAS_STATUS_ALLOC_FAILED. Users also report 1, CUBLAS_STATUS_NOT_INITIALIZED
}
# Assumed, and not measured.
OVERHEAD = {"context": 512 * MIB, "cublas": 64 * MIB, "graph": 4 * MIB, "kernel": MIB // 4}
OUT_OF_MEMORY, INVALID_VALUE, NOT_READY, ILLEGAL_ADDRESS = 2, 1, 600, 700
NOT_IN_CAPTURE, CAPTURE_INVALIDATED = 900, 901


class CudaError(RuntimeError):
    def __init__(self, status, why=None):
        super().__init__(
            why or (f"{self.full}: out of memory" if status == OUT_OF_MEMORY else f"status {status}")
        )
        self.status = status


class CUDARuntimeError(CudaError):
    full = "cudaErrorMemoryAllocation"


class CUDADriverError(CudaError):
    full = "CUDA_ERROR_OUT_OF_MEMORY"


@dataclass
class Card:
    settings: dict
    used: int = OVERHEAD["context"]  # bytes, as NVML counts them
    in_arrays: int = 0

    @property
    def total(self):
        return self.settings["memory_mib"] * MIB

    @property
    def computes(self):
        return self.in_arrays <= self.settings["computes_up_to_mib"] * MIB

    def take(self, what, size=None):
        """Count the memory as used, or return False if there is not enough."""
        size, most = size or OVERHEAD[what], self.settings["fails_above_mib"].get(what, float("inf"))
        if self.used + size > self.total or self.in_arrays > most * MIB:
            return False
        self.used += size
        return True


@cache
def card():
    """Make this process's context. The fake NVML lists the process for as long as it holds the lock."""
    if "FAKE_GPUS" not in os.environ:
        return Card(dict(DEFAULTS))
    file, bus = Path(os.environ["FAKE_GPUS"]), ctypes.create_string_buffer(8)
    cards = json.loads(file.read_text())
    ctypes.CDLL("libcuda.so.1").cuDeviceGetPCIBusId(bus, len(bus), 0)
    index = min(int(bus.value), len(cards) - 1)
    fcntl.flock(os.open(file.with_name(f"context-{index}-{os.getpid()}"), os.O_CREAT), fcntl.LOCK_EX)
    return Card(DEFAULTS | cards[index])
