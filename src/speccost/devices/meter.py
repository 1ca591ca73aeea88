"""Reads energy sensors over a window of steady load.

A GPU's counter moves once a tick, so two reads at arbitrary times can be a whole tick out. Reading it
often is no cure: that makes it undercount on GeForce cards. So the tick is found during the warm-up, and
the window's only two reads fall midway between ticks, a whole number of ticks apart.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event
from typing import Protocol, TypeVar

from speccost.core.errors import Vacuous
from speccost.core.record import Reading

POLL_S = 0.02
SEARCH_POLL_S = 0.008
LEAST_S = 0.3  # three ticks
T = TypeVar("T")


class Sensor(Protocol):
    tick_s: float  # 0 for a counter that moves all the time
    least_s: float  # the shortest time between two reads of the counter

    def joules(self) -> float | None: ...
    def watts(self) -> float | None: ...


def watch(
    sensor: Sensor,
    rise_s: float,
    opened: Event,
    must_close: Event,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Reading:
    """Read a sensor from `rise_s` after this call, when `opened` is set, until `must_close` is set."""
    tick, risen = sensor.tick_s, clock() + rise_s
    middle = _find_tick(sensor, clock, sleep) + tick / 2

    def edge() -> tuple[float, float | None]:
        """Read the counter midway between its next ticks. Return that time and the joules."""
        for _ in range(10):
            due = middle + math.ceil((clock() - middle) / tick) * tick
            sleep(max(due - clock(), 0))
            joules = sensor.joules()
            if clock() - due < 0.35 * tick:
                return due, joules
        raise Vacuous("the energy counter answered too slowly. Stop other GPU monitors, or set `energy: off`")

    sleep(max(risen - clock(), 0))
    began, first = edge()
    opened.set()
    powers = [sensor.watts()]
    while not must_close.is_set() or clock() - began < max(LEAST_S, sensor.least_s) - tick / 2:
        sleep(POLL_S)
        powers.append(sensor.watts())
    ended, last = edge()

    counted = None if first is None or last is None else last - first
    if counted is not None and counted <= 0:
        fault = "went backwards" if counted else "did not move"
        raise Vacuous(f"the energy counter {fault}. If that happens again, set `energy: off`")
    known = [watts for watts in powers if watts is not None]
    reading = Reading(seconds=ended - began, counter_j=counted, power_j=None)
    if any(known):
        reading.power_j = sum(known) / len(known) * reading.seconds
    return reading


def _find_tick(sensor: Sensor, clock: Callable[[], float], sleep: Callable[[float], None]) -> float:
    """Return roughly when the counter last moved, after polling it for up to three ticks."""
    before, deadline = sensor.joules(), clock() + 3 * sensor.tick_s
    while before is not None and clock() < deadline:
        asked = clock()
        sleep(SEARCH_POLL_S)
        if sensor.joules() != before:
            return (asked + clock()) / 2
    return clock()


class TickingMeter:
    """Meters counters that move in ticks, each from a thread. The load must go on until `is_closed`."""

    def __init__(self, sensors: Sequence[Sensor], rise_s: float, pool: ThreadPoolExecutor) -> None:
        self._closing = Event()
        self._watches: list[tuple[Event, Future[Reading]]] = []
        for sensor in sensors:
            opened = Event()
            self._watches.append((opened, pool.submit(watch, sensor, rise_s, opened, self._closing)))

    def is_open(self) -> bool:
        return all(opened.is_set() or reading.done() for opened, reading in self._watches)

    def close(self) -> None:
        self._closing.set()

    def is_closed(self) -> bool:
        return all(reading.done() for _, reading in self._watches)

    def readings(self) -> list[Reading]:
        return [reading.result() for _, reading in self._watches]


class EdgeMeter:
    """Meters counters that move all the time, by reading them once as it opens and once as it closes."""

    def __init__(self, sensors: Sequence[Sensor], rise_s: float) -> None:
        self._sensors, self._risen = sensors, time.perf_counter() + rise_s
        self._edges: list[tuple[float, list[float]]] = []

    def _read(self) -> None:
        self._edges.append((time.perf_counter(), [sensor.joules() or 0 for sensor in self._sensors]))

    def is_open(self) -> bool:
        if not self._edges and time.perf_counter() >= self._risen:
            self._read()
        return bool(self._edges)

    def close(self) -> None:
        if not self.is_closed():
            self._read()

    def is_closed(self) -> bool:
        return len(self._edges) == 2

    def readings(self) -> list[Reading]:
        (began, first), (ended, last) = self._edges
        return [
            Reading(seconds=ended - began, counter_j=after - before, power_j=None)
            for before, after in zip(first, last, strict=True)
        ]


@contextmanager
def open_meter(sensors: Sequence[Sensor], rise_s: float) -> Iterator[TickingMeter | EdgeMeter]:
    """Yield a meter that opens after a warm-up of at least `rise_s`, even if there are no sensors."""
    if any(sensor.tick_s for sensor in sensors):
        with ThreadPoolExecutor(len(sensors)) as pool, closing(TickingMeter(sensors, rise_s, pool)) as meter:
            yield meter
    else:
        yield EdgeMeter(sensors, rise_s)


def run_metered(
    once: Callable[[], T], sensors: Sequence[Sensor], rise_s: float, seconds: float
) -> tuple[list[T], list[Reading]]:
    """Call `once` back to back for `seconds` after a warm-up. Return its results and the meter's readings."""
    results: list[T] = []
    with open_meter(sensors, rise_s) as meter:
        while not meter.is_open():
            once()
        until = time.perf_counter() + seconds
        while not (results and meter.is_closed()):
            results.append(once())
            if time.perf_counter() >= until:
                meter.close()
    return results, meter.readings()


def add_readings(windows: Sequence[Sequence[Reading]]) -> list[Reading]:
    """Sum the readings of several windows into one for each sensor."""

    def total(values: list[float | None]) -> float | None:
        return None if None in values else sum(value or 0 for value in values)

    return [
        Reading(
            seconds=sum(each.seconds for each in parts),
            counter_j=total([each.counter_j for each in parts]),
            power_j=total([each.power_j for each in parts]),
        )
        for parts in zip(*windows, strict=True)
    ]


def joules_over(readings: Sequence[Reading], ms: float) -> dict[str, float]:
    """Return the joules of `ms` at the sensors' total mean power, for each instrument that they all have."""
    totals = {}
    for instrument in ("counter", "power"):
        joules = [getattr(reading, f"{instrument}_j") for reading in readings]
        if joules and None not in joules:
            totals[instrument] = (
                sum(j / each.seconds for j, each in zip(joules, readings, strict=True)) * ms / 1e3
            )
    return totals
