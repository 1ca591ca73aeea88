"""GPUs as a device: NVML's two energy instruments, and the events that spoil a measurement."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

import pynvml

from speccost.core.errors import Disturbed, Refusal
from speccost.core.record import Telemetry
from speccost.devices.cpu import own_processes
from speccost.devices.device import Device, Lease, Peak
from speccost.devices.discovery import Gpu, ask, visible_gpus

INSTANT_POWER = 186  # NVML field ids
THERMAL_NANOSECONDS = (269, 270, 271)
REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x10: "sync boost",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}
SPOILING = 0x20 | 0x40 | 0x80  # power capping is a real cost of the step, and is kept
BUSY_PERCENT = 20  # a desktop stays under it
WATCH_S, CLOSE_WATCH_S = 0.25, 0.01
DESKTOP_READS_S = 1.5  # between reads on GeForce and RTX cards, where each read makes the counter lose some


@dataclass
class Nvml:
    gpu: Gpu
    tick_s: float = 0.1
    least_s: float = 0

    def joules(self) -> float | None:
        millijoules = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.gpu.handle)
        return None if millijoules is None else millijoules / 1e3

    def watts(self) -> float | None:
        (value,) = ask(pynvml.nvmlDeviceGetFieldValues, self.gpu.handle, [INSTANT_POWER]) or [None]
        # A field that failed would otherwise read as zero.
        return None if value is None or value.nvmlReturn else value.value.uiVal / 1e3


def _processes(gpu: Gpu) -> set[int]:
    # Under MIG the list is the whole card's, and other slices do not disturb this one.
    running = None if gpu.is_mig else ask(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu.handle)
    # A desktop's compositor and terminals are in that list too, as graphics clients. Their use shows in is_busy.
    graphics = ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, gpu.handle) if running else None
    return {process.pid for process in running or []} - {process.pid for process in graphics or []}


def _intruders(gpu: Gpu, pids: set[int]) -> Disturbed:
    return Disturbed(
        f"another process used {gpu.uuid} (process ids {sorted(pids)}). Stop it, or use another GPU"
    )


def is_busy(gpu: Gpu, above_percent: int = BUSY_PERCENT) -> bool:
    # Inside a container, the process list can be empty while the card works.
    use = ask(pynvml.nvmlDeviceGetUtilizationRates, gpu.handle)
    return bool(_processes(gpu)) or (use is not None and use.gpu > above_percent)


def _thermal_ns(gpu: Gpu) -> int:
    values = ask(pynvml.nvmlDeviceGetFieldValues, gpu.handle, list(THERMAL_NANOSECONDS)) or []
    return sum(value.value.ullVal for value in values if not value.nvmlReturn)


@dataclass
class Cards(Device):
    gpus: Sequence[Gpu] = ()
    is_shared: bool = False  # with a server that was started by hand

    def check_alone(self) -> None:
        own = {process.pid for process in own_processes()}
        for gpu in () if self.is_shared else self.gpus:
            running = _processes(gpu)
            # A container may be shown the host's process ids. Then only their number tells.
            if running - own and (running & own or len(running) > len(own)):
                raise _intruders(gpu, running - own)

    def memory_mib(self) -> float | None:
        found = [None if gpu.is_mig else ask(pynvml.nvmlDeviceGetMemoryInfo, gpu.handle) for gpu in self.gpus]
        used = [each.used for each in found if each is not None]
        return sum(used) / 2**20 if len(used) == len(found) else None

    @contextmanager
    def peak_memory(self, is_timed: bool) -> Iterator[Peak]:
        def poll() -> float | None:
            seen = []
            while not done.wait(WATCH_S if is_timed else CLOSE_WATCH_S):
                seen.append(self.memory_mib())
            return max(filter(None, [*seen, self.memory_mib()]), default=None)

        peak, done = Peak(), Event()
        with ThreadPoolExecutor(1) as pool:
            polled = pool.submit(poll)
            try:
                yield peak
            finally:
                done.set()
        peak.mib = polled.result()

    @contextmanager
    def guard(self) -> Iterator[Telemetry]:
        self.check_alone()
        telemetry, done = Telemetry(), Event()
        with ThreadPoolExecutor(len(self.gpus)) as pool:
            watches = [pool.submit(_watch, gpu, done) for gpu in self.gpus]
            try:
                yield telemetry
            finally:
                done.set()
        seen = [watch.result() for watch in watches]
        for name, combine in (
            ("temperature_c", max),
            ("sm_clock_mhz", min),
            ("memory_clock_mhz", min),
        ):
            if None not in (values := [getattr(each, name) for each in seen]):
                setattr(telemetry, name, combine(values))
        telemetry.throttle_reasons = max(
            (each.throttle_reasons for each in seen), key=lambda text: len(text or "")
        )


def _watch(gpu: Gpu, done: Event) -> Telemetry:
    handle, running, thermal_ns = gpu.handle, _processes(gpu), _thermal_ns(gpu)
    # A Jetson shows neither its processes nor its use.
    is_blind = gpu.is_mig or ask(pynvml.nvmlDeviceGetUtilizationRates, handle) is None
    masks, clocks, was_used = [], [], bool(running) or is_blind
    while True:
        is_last = done.wait(WATCH_S)
        if newcomers := _processes(gpu) - running:
            raise _intruders(gpu, newcomers)
        was_used = was_used or is_busy(gpu, above_percent=0)
        masks.append(ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle))
        clocks.append(ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM))
        if is_last:
            break
    if not was_used:
        raise Refusal(
            f"{gpu.uuid} stayed idle, so its energy is not the model's. Set `gpus` or `device` to where the model runs"
        )
    if _thermal_ns(gpu) > thermal_ns or any((mask or 0) & SPOILING for mask in masks):
        raise Disturbed(f"{gpu.uuid} was throttled for heat. Let it cool, or lower its power limit")
    reasons = [name for bit, name in REASONS.items() if any((mask or 0) & bit for mask in masks)]
    return Telemetry(
        temperature_c=ask(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU),
        sm_clock_mhz=None if None in clocks else sum(clocks) / len(clocks),
        memory_clock_mhz=ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        throttle_reasons=None if None in masks else ", ".join(reasons),
    )


def gpu_meter(gpus: Sequence[Gpu]) -> tuple[list[Nvml], str]:
    sensors = [
        Nvml(gpu, least_s=DESKTOP_READS_S if re.search("GeForce|RTX", gpu.name) else 0) for gpu in gpus
    ]
    if any(gpu.is_mig for gpu in gpus):
        return [], "none: the GPU is a MIG slice, and NVML meters only the whole card"
    has_counter = all(sensor.joules() is not None for sensor in sensors)
    has_power = all(sensor.watts() is not None for sensor in sensors)
    if has_counter:
        return sensors, "NVML energy counter" + " and instant power" * has_power
    if has_power:
        return sensors, "NVML instant power alone: this GPU does not support the energy counter"
    return [], "none: this GPU supports neither NVML's energy counter nor its instant power"


def use_gpus(lease: Lease, is_shared: bool = False) -> Device:
    """Return the leased GPUs as a device, and make them the only ones that CUDA shows."""
    gpus = [gpu for gpu in visible_gpus() if gpu.uuid in lease.gpus]
    os.environ["CUDA_VISIBLE_DEVICES"] = uuids = ",".join(lease.gpus)
    limit = ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, gpus[0].handle)
    setup = {
        "device": f"{len(gpus)} x " * (len(gpus) > 1) + gpus[0].name,
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "power_limit_w": limit and limit / 1e3,
    }
    return Cards(setup, *gpu_meter(gpus), {"gpu": uuids, "gpus": len(gpus)}, True, gpus, is_shared)
