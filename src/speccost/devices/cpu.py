"""The CPU as a device: its name, its RAPL meter, and whether other processes got in the way."""

import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits

from speccost.core.errors import Disturbed, Refusal
from speccost.core.record import Telemetry
from speccost.devices.device import Device, Peak

POWERCAP = Path("/sys/class/powercap")
USABLE_MEMORY = 0.8  # of the total, on a machine that is otherwise idle
QUIET_S = 0.4
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_adopted: list[psutil.Process] = []


class Rapl:
    """The energy counters of the CPU packages and their memory. Other RAPL zones overlap these."""

    tick_s = least_s = 0.0

    def __init__(self, root: Path = POWERCAP) -> None:
        zones = sorted(root.glob("intel-rapl:*"))
        self._zones = [zone for zone in zones if (zone / "name").read_text().startswith(("package", "dram"))]
        self._ranges, self._last, self._total = self._read("max_energy_range_uj"), self._read("energy_uj"), 0
        if not any(self._last):
            raise FileNotFoundError(root)

    def _read(self, name: str) -> list[int]:
        return [int((zone / name).read_text()) for zone in self._zones]

    def joules(self) -> float:
        now = self._read("energy_uj")
        self._total += sum(
            (new - old) % size for new, old, size in zip(now, self._last, self._ranges, strict=True)
        )
        self._last = now
        return self._total / 1e6

    def watts(self) -> None:
        return None


def cpu_meter() -> tuple[list[Rapl], str]:
    try:
        return [Rapl()], "RAPL"
    except PermissionError:
        return [], f"none: this user may not read the RAPL counters in {POWERCAP}"
    except OSError:
        return [], "none: this CPU shows no RAPL counters"


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def total_memory() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def require_memory(needed: int, held: int = 0) -> None:
    """Raise unless `needed` bytes are free, since Linux grants more memory than it has and then kills.

    `held` is the part of `needed` that this process already has.
    """
    total = total_memory()
    if needed <= (free := min(psutil.virtual_memory().available + held, total)):
        return
    said = f"needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} of {total / 2**30:.1f} GiB are free"
    if needed > USABLE_MEMORY * total:
        raise MemoryError(said)
    raise Refusal(f"it {said}. Stop what holds the rest of the memory")


@contextmanager
def adopting(process: psutil.Process) -> Iterator[None]:
    """Count a process that a daemon started for us, and its descendants, among our own."""
    _adopted.append(process)
    try:
        yield
    finally:
        _adopted.remove(process)


def own_processes() -> list[psutil.Process]:
    own = []
    for root in (psutil.Process(), *_adopted):
        with suppress(psutil.NoSuchProcess):
            own += [root, *root.children(recursive=True)]
    return list(dict.fromkeys(own))


def _waits_and_foreign_use() -> tuple[dict[Path, float], float]:
    """Return how long each of our threads has queued for a core, and the CPU seconds of other processes."""
    times = psutil.cpu_times()
    waits, foreign = {}, times.user + times.system + times.nice
    for process in own_processes():
        with suppress(OSError, psutil.Error):
            foreign -= sum(process.cpu_times()[:4])
            for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                waits[file] = int(file.read_text().split()[1]) / 1e9
    return waits, foreign


def await_quiet(seconds: float, max_contention: float) -> None:
    """Wait until other processes use less than this share of a core, but no longer than `seconds`."""
    until, foreign = time.monotonic() + seconds, _waits_and_foreign_use()[1]
    while time.monotonic() < until:
        time.sleep(QUIET_S)
        before, foreign = foreign, _waits_and_foreign_use()[1]
        if foreign - before < max_contention * QUIET_S:
            return


@dataclass
class Cpu(Device):
    max_contention: float = 1
    _processes: list[psutil.Process] = field(default_factory=list)  # listing them is too slow for each turn

    def _status_mib(self, name: str) -> float | None:
        """Return the largest value among our processes. A sum would count shared pages many times."""
        sizes = []
        for process in self._processes:
            with suppress(OSError):
                sizes += re.findall(rf"{name}:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        return max(map(int, sizes)) / 1024 if sizes else None

    def has_room(self, mib: float) -> bool:
        in_limit = total_memory() - (self.memory_mib() or 0) * 2**20
        return mib * 2**20 < USABLE_MEMORY * min(psutil.virtual_memory().available, in_limit)

    def memory_mib(self) -> float | None:
        self._processes = own_processes()
        return self._status_mib("VmRSS")

    @contextmanager
    def peak_memory(self, is_timed: bool) -> Iterator[Peak]:
        if not (is_timed and self._processes):
            self._processes = own_processes()
        for process in self._processes:
            with suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the high-water mark
        yield (peak := Peak())
        if not is_timed:
            self._processes = own_processes()
        peak.mib = self._status_mib("VmHWM")

    @contextmanager
    def guard(self) -> Iterator[Telemetry]:
        telemetry, began = Telemetry(), time.perf_counter()
        waited, foreign = _waits_and_foreign_use()
        yield telemetry
        waits, foreign_now = _waits_and_foreign_use()
        if waits:
            # Waiting counts only as far as others were running: our own threads may also crowd each other.
            longest = max(seconds - waited.get(thread, 0) for thread, seconds in waits.items())
            telemetry.contention = min(
                max(min(longest, foreign_now - foreign), 0) / (time.perf_counter() - began), 1
            )
            if telemetry.contention > self.max_contention:
                raise Disturbed(
                    f"other processes took the CPU for {telemetry.contention:.0%} of the measurement. Stop them, "
                    "or raise measure.max_contention"
                )


def use_cpu(threads: int | None, max_contention: float) -> Device:
    # Snakemake sets these from --cores, which must not change a measurement.
    threads = threads or usable_cores()
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)), CUDA_VISIBLE_DEVICES="")
    threadpool_limits(threads)  # the libraries that have already read those variables
    return Cpu({"device": cpu_name(), "threads": threads}, *cpu_meter(), max_contention=max_contention)
