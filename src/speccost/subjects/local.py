"""Checks, locks and meters this machine's devices for a subject that is measured here."""

from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from speccost.config.section import Whole, also
from speccost.config.settings import Settings
from speccost.core.errors import Refusal
from speccost.core.record import Reading, Result
from speccost.devices.cpu import cpu_meter, use_cpu
from speccost.devices.device import Device, Lease
from speccost.devices.discovery import gpus_wanted, require_cupy
from speccost.devices.gpu import gpu_meter, use_gpus
from speccost.devices.leases import GpuNeed, candidate_gpus, lease_cpu, lease_gpus
from speccost.devices.meter import joules_over
from speccost.subjects.kind import LiveKind, LiveSubject


class LocalSubject(LiveSubject):
    device: Annotated[Literal["auto", "cpu", "cuda"], also({"gpu": "cuda"})] = "auto"
    threads: Whole | None = Field(None, ge=1, le=4096)


L = TypeVar("L", bound=LocalSubject)


def _check_meter(settings: Settings, meter: str) -> None:
    if settings.energy == "required" and meter.startswith("none"):
        raise Refusal(
            f"`energy: required` needs an energy meter, and there is {meter}. Set `energy: auto` to measure only time"
        )


def check_machine(settings: Settings, gpus: GpuNeed) -> None:
    _check_meter(settings, (gpu_meter(candidate_gpus(gpus)[0]) if gpus else cpu_meter())[1])


def metered(settings: Settings, device: Device) -> Device:
    _check_meter(settings, device.meter)
    if settings.energy == "off":
        device.sensors, device.meter = [], "none: energy is off"
    device.setup["meter"] = device.meter
    return device


def lease_alone(gpus: GpuNeed | None) -> AbstractContextManager[Lease]:
    return lease_gpus(gpus) if gpus else lease_cpu()


def use(settings: Settings, lease: Lease, threads: int | None = None) -> Device:
    device = use_gpus(lease) if lease.gpus else use_cpu(threads, settings.measure.max_contention)
    device.run["gpus"] = len(lease.gpus)
    return metered(settings, device)


def add_joules(result: Result, step: list[Reading], draft: list[Reading], depth: int) -> None:
    """Fill in a timed result's joules. Without `draft` readings, drafting is taken to draw the step's power."""
    result.readings = {name: readings for name, readings in (("step", step), ("draft", draft)) if readings}
    result.step_j = joules_over(step, result.wall_ms or 0)
    if step and result.draft_ms is not None:
        result.draft_j = joules_over(draft or step, result.draft_ms)
        result.draft_j_source = None if depth == 0 else "window" if draft else "time share"


class LocalKind(LiveKind[L]):
    """A subject whose steps run in the measuring process."""

    default_seconds = 3

    @property
    def visits(self) -> int:
        return 3

    def gpus(self) -> int:
        return gpus_wanted(self.subject.device)

    @property
    def takes_any_device(self) -> bool:
        return self.subject.device == "auto"

    def lease(self, gpus: GpuNeed | None) -> AbstractContextManager[Lease]:
        return lease_alone(gpus)

    def check(self, depth: int, here: bool) -> dict[str, Any]:
        self.check_inputs(depth)
        if here:
            check_machine(self.settings, self.gpus())
            if self.gpus():
                require_cupy()
        return {}
