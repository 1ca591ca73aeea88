"""A device's power with the model loaded and nothing to do.

A card keeps its clocks up for a while after its last work, so this waits until the power has stopped falling.
"""

import time
from collections.abc import Callable, Sequence
from statistics import fmean

from speccost.devices.meter import Sensor

STEADY = 0.03  # the share by which the two halves of a steady stretch may differ
SAMPLES = 20  # in each half
PATIENCE = 10  # how many such stretches to wait for


def _mean_watts(sensors: Sequence[Sensor], seconds: float, sleep: Callable[[float], None]) -> float | None:
    """Return the mean power. Instant power is preferred, since the counter undercounts at idle on some cards."""
    has_power = all(sensor.watts() is not None for sensor in sensors)
    before, samples = [None if has_power else sensor.joules() for sensor in sensors], []
    for _ in range(SAMPLES):
        sleep(seconds / SAMPLES)
        samples.append(sum(sensor.watts() or 0 for sensor in sensors))
    if has_power:
        return fmean(samples)
    grown = [(sensor.joules() or 0) - (joules or 0) for sensor, joules in zip(sensors, before, strict=True)]
    return sum(grown) / seconds if min(grown) > 0 else None


def idle_watts(
    sensors: Sequence[Sensor], steady_s: float, sleep: Callable[[float], None] = time.sleep
) -> float | None:
    """Return the idle power once it has held for `steady_s`, or None if it never does or there is no meter."""
    if not (sensors and steady_s):
        return None
    before = _mean_watts(sensors, steady_s / 2, sleep)
    for _ in range(2 * PATIENCE):
        now = _mean_watts(sensors, steady_s / 2, sleep)
        if before and now and abs(now - before) <= STEADY * before:
            return now
        before = now
    return None
