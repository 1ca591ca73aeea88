"""Which GPUs this process may use, and so which device a subject runs on."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import UUID

import pynvml

from speccost.core.errors import Refusal


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str  # as CUDA_VISIBLE_DEVICES takes it
    handle: Any  # NVML's, of the whole card

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return an NVML query's answer, or None if this card or driver does not support it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _in_mig_mode(handle: Any) -> bool:
    return bool((ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0])


def _ask_cuda() -> list[list[str]]:
    script = Path(__file__).with_name("cuda_order.py")
    child = subprocess.run([sys.executable, "-IS", script], capture_output=True, text=True, timeout=120)
    if child.returncode:
        fault = child.stderr.strip().splitlines()[-1]
        raise Refusal(f"there is an NVIDIA GPU, but {fault}. Check `nvidia-smi`, or set `device: cpu`")
    gpus: list[list[str]] = json.loads(child.stdout)
    return gpus


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ()
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return ()
    except pynvml.NVMLError as error:
        raise Refusal(f"the NVIDIA driver is not working ({error}). Fix it, or set `device: cpu`") from None
    if "CUDA_VISIBLE_DEVICES" not in os.environ and not any(map(_in_mig_mode, handles)):
        return tuple(
            Gpu(pynvml.nvmlDeviceGetName(each), pynvml.nvmlDeviceGetUUID(each), each) for each in handles
        )
    # NVML ignores that variable and numbers the cards its own way, so they are matched by bus.
    gpus = []
    for name, bus, uuid in _ask_cuda():
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus)
        gpus.append(Gpu(name, f"{'MIG' if _in_mig_mode(handle) else 'GPU'}-{UUID(uuid)}", handle))
    return tuple(gpus)


def bus_index(uuid: str) -> str:
    """Return a card's number under CUDA_DEVICE_ORDER=PCI_BUS_ID, which is NVML's. A MIG slice keeps its UUID."""
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    uuids = [ask(pynvml.nvmlDeviceGetUUID, handle) for handle in handles]
    return str(uuids.index(uuid)) if uuid in uuids else uuid


def gpus_wanted(device: str) -> int:
    return int(device == "cuda" or (device == "auto" and bool(visible_gpus())))


def cuda_extra() -> str:
    """Return the package extra whose CuPy fits the driver and cards. CUDA 13 dropped the cards before Turing."""
    capability = min(pynvml.nvmlDeviceGetCudaComputeCapability(gpu.handle) for gpu in visible_gpus())
    return "cuda13" if pynvml.nvmlSystemGetCudaDriverVersion() >= 13000 and capability >= (7, 5) else "cuda12"


def require_cupy() -> None:
    try:
        import cupy
        from cuda.pathfinder import load_nvidia_dynamic_lib

        cupy.cuda.runtime.getDeviceCount()
        for library in ("nvrtc", "cublas"):
            load_nvidia_dynamic_lib(library)
    except Exception as error:  # a broken install fails in many ways
        major = cuda_extra().removeprefix("cuda")
        raise Refusal(
            f"there is an NVIDIA GPU, but CuPy does not work ({str(error).strip()[:200]}). Install it:\n"
            f"  {sys.executable} -m pip install cupy-cuda{major}x 'cuda-toolkit[cublas,cudart,nvrtc]=={major}.*'\n"
            "or set `device: cpu` to measure the CPU"
        ) from None
