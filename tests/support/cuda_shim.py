"""The real CudaOps and kernels, over host memory and g++ in place of a GPU."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from speccost.engine.cuda import ops
from speccost.engine.cuda.runtime import Runtime

PTX = Path(ops.__file__).with_name("device.cuh").read_text()
SHIM = Path(__file__).with_suffix(".hpp").read_text()
ORDERS = ("up", "down")  # of blocks, warps and lanes: first to last, or last to first


def kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\(", source)


@cache
def build(source, more_flags=()):
    exports = "".join(f"EXPORT({name})\n" for name in kernel_names(source))
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
        flags += ["-Wl,-Bsymbolic"]  # or the kernel named accept would resolve to the C library's
        # A GPU faults on a misaligned vector load, so the shim does too.
        flags += ["-fsanitize=alignment", "-fno-sanitize-recover", "-fcf-protection=none"]
        code = source.replace(PTX, SHIM) + exports
        subprocess.run(
            ["g++", *flags, *more_flags, "-xc++", "-", "-o", library], input=code, text=True, check=True
        )
        return ctypes.CDLL(library)


def run(source, name, grid, threads, arguments, order="up"):
    """Run one kernel, with each warp as far ahead of those after it in the order as its barriers allow."""
    library = build(source)
    library.set_reversed(ORDERS.index(order))
    launched = getattr(library, f"launch_{name}")(*grid, threads, arguments, len(arguments))
    assert launched, f"`{name}` hangs, or was given the wrong arguments or threads"


def view(address, shape, dtype):
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class HostRuntime(Runtime):
    processors, order = 12, "up"

    def __init__(self):
        pass

    def zeros(self, shape, dtype):
        return np.zeros(shape, dtype)

    def upload(self, host):
        return host.copy()

    download = upload

    def copy(self, source, out):
        out[...] = source

    def mailbox(self, shape):
        return np.zeros(shape, np.int32)

    def launch(self, source, name, grid, threads, arguments):
        run(source, name, grid, threads, arguments, self.order)

    def product(self, x, weight, out, sizes, dtype, out_dtype, add):
        rows, columns, depth = sizes
        x, weight = view(x, (rows, depth), dtype), view(weight, (columns, depth), dtype)
        out = view(out, (rows, columns), out_dtype)
        out[...] = x.astype(float) @ weight.astype(float).T + (out if add else 0)

    def record(self, work):
        return work

    def synchronize(self):
        pass


class ShimOps(ops.CudaOps, HostRuntime):
    def __init__(self, dtype, order="up"):
        super().__init__(dtype)
        self.order = order
