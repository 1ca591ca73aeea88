"""The prompt lengths and the timing loop that the engine and the servers share for prefill."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from speccost.config.settings import Measure
from speccost.core.errors import Disturbed
from speccost.core.record import Reading
from speccost.devices.device import Device
from speccost.devices.meter import run_metered

LONG = 1024  # tokens; above it attention makes prefill non-linear, so a third length is measured
WINDOW_S = 0.3
T = TypeVar("T")


def prompt_lengths(context: int) -> list[int]:
    return sorted({max(context // 8, 4), *([context // 2] if context > LONG else []), context})


def repeated(once: Callable[[], T], device: Device, settings: Measure) -> tuple[list[T], list[Reading]]:
    """Call `once` back to back for a short, undisturbed window. Return its results and the meter's readings."""
    warmup_s = settings.warmup_seconds if device.is_cuda else 0

    def window() -> tuple[list[T], list[Reading]]:
        with device.guard():
            return run_metered(
                once, device.sensors, warmup_s, min(WINDOW_S, settings.max_seconds or WINDOW_S)
            )

    with suppress(Disturbed):  # a moment spoils so short a window, and is not worth its whole visit
        return window()
    return window()
