"""Stands in for NVML. FAKE_GPUS names a JSON file of cards, which a test may change as it runs."""

import fcntl
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

NVML_CLOCK_SM, NVML_CLOCK_MEM, NVML_TEMPERATURE_GPU = 1, 2, 0


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


NVMLError_DriverNotLoaded = NVMLError_LibraryNotFound


def _cards():
    return json.loads(Path(os.environ["FAKE_GPUS"]).read_text())


def _answer(key, default):
    def query(handle=0, *_):
        value = _cards()[handle].get(key, default)
        if value is None:
            raise NVMLError("Not Supported")
        return value

    return query


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(_cards())


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetHandleByPciBusId(bus):
    return int(bus)


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle:02x}000000-0000-0000-0000-000000000000"


nvmlDeviceGetName = _answer("name", "Fake GPU")
nvmlDeviceGetMigMode = _answer("mig", None)
nvmlDeviceGetEnforcedPowerLimit = _answer("limit", 700_000)
nvmlDeviceGetCurrentClocksEventReasons = _answer("reasons", 0)
nvmlDeviceGetClockInfo = _answer("clock", 1500)
nvmlDeviceGetTemperatureV = _answer("temperature", 50)
nvmlSystemGetDriverVersion = _answer("driver", "580.1")
nvmlSystemGetCudaDriverVersion = _answer("cuda", 13000)


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(_answer("capability", (9, 0))(handle))


def nvmlDeviceGetTotalEnergyConsumption(handle):
    return int(time.monotonic() * 10) * 100 * _answer("counter_w", _answer("watts", 200)(handle))(handle)


def nvmlDeviceGetFieldValues(handle, fields):
    watts = _cards()[handle].get("watts", 200)
    value = SimpleNamespace(uiVal=(watts or 0) * 1000, ullVal=0)
    return [SimpleNamespace(nvmlReturn=0 if field == 186 and watts else 3, value=value) for field in fields]


def _contexts(handle):
    """Yield the processes that use the card through the fake CuPy. Each locks a file."""
    for file in Path(os.environ["FAKE_GPUS"]).parent.glob(f"context-{handle}-*"):
        with file.open() as opened:
            try:
                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield int(file.name.rpartition("-")[2])


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid) for pid in (*_answer("pids", [])(handle), *_contexts(handle))]


def nvmlDeviceGetGraphicsRunningProcesses(handle):
    return [SimpleNamespace(pid=pid) for pid in _answer("graphics", [])(handle)]


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_answer("use", 5)(handle))


def nvmlDeviceGetMemoryInfo(handle):
    used = sys.modules["cupy._card"].card().used if os.getpid() in _contexts(handle) else 2**30
    return SimpleNamespace(used=used, free=_answer("memory_mib", 81_559)(handle) * 2**20 - used)
