"""Energy against simulated sensors on a simulated clock, and the CPU's guards."""

import math
import subprocess
import sys
import time
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

from speccost.config.settings import Measure
from speccost.core.errors import Disturbed, Refusal, Vacuous
from speccost.core.record import Reading, Result
from speccost.devices.cpu import Cpu, Rapl, require_memory, usable_cores
from speccost.devices.device import Device
from speccost.devices.idle import idle_watts
from speccost.devices.meter import add_readings, joules_over, open_meter, watch
from speccost.subjects.local import add_joules
from speccost.subjects.turns import PreparedStep, Visitor
from speccost.timing.window import StoppingRule


class Card:
    """Its readings move every 100 ms, and instant power averages only the last 25 ms of each tick.

    It rises from idle over 200 ms, then draws 300 W for a quarter of each step and 500 W for the rest.
    """

    tick_s, least_s, mean_w = 0.1, 0, 450

    def __init__(self, phase, step_s=0.00761, reset_at=math.inf):
        self.now, self.phase, self.reset_at, self.reads = 0.0, phase, reset_at, []
        times = np.arange(0, 6, 1e-4)
        watts = np.where(times % step_s < step_s / 4, 300, 500) * np.clip(0.2 + times * 4, 0, 1)
        self.energy = lambda at, total=np.cumsum(watts) * 1e-4: np.interp(at, times, total)  # noqa: B008

    def sleep(self, seconds):
        self.now += seconds + 0.0007

    def _tick(self, offset):
        return math.floor((self.now - self.phase - offset) * 10) / 10 + self.phase + offset

    def joules(self):
        self.now += 0.004
        self.reads.append(self.now)
        return self.energy(self._tick(0)) + 1e6 * (self.now < self.reset_at)

    def watts(self):
        tick = self._tick(0.045)
        return (self.energy(tick) - self.energy(tick - 0.025)) / 0.025

    def measure(self, seconds=1.5):
        closing = SimpleNamespace(is_set=lambda: self.now > 0.4 + seconds)
        return watch(self, 0.4, Event(), closing, lambda: self.now, self.sleep)


@pytest.mark.parametrize("phase", np.linspace(0, 0.1, 23))
def test_the_counter_is_right_wherever_its_ticks_fall(phase):
    card = Card(phase)
    watts = joules_over([card.measure()], 1000)
    assert watts["counter"] == pytest.approx(card.mean_w, rel=0.002)
    assert watts["power"] == pytest.approx(card.mean_w, rel=0.02)
    assert sum(at > 0.4 for at in card.reads) == 2


def test_steps_in_time_with_the_sampling_fool_only_instant_power():
    watts = joules_over([Card(0.08, step_s=0.1).measure()], 1000)
    assert watts["counter"] == pytest.approx(450, rel=0.002) and watts["power"] < 0.9 * 450


def test_a_counter_without_ticks_is_read_at_the_edges_of_each_turn(monkeypatch):
    card = Card(0)
    card.tick_s, card.joules = 0, lambda: card.energy(card.now)
    monkeypatch.setattr("speccost.devices.meter.time", SimpleNamespace(perf_counter=lambda: card.now))
    turns = []
    for rise_s in (0.4, *[0] * 20):
        with open_meter([card], rise_s) as meter:
            while not meter.is_open():
                card.sleep(0.01)
            card.sleep(0.02)
            meter.close()
        turns.append(meter.readings())
    assert joules_over(add_readings(turns), 1000) == {"counter": pytest.approx(450, rel=0.002)}


def test_a_desktop_cards_counter_is_read_seldom():
    card = Card(0.03)
    card.least_s = 1.5
    assert card.measure(seconds=0.4).seconds == pytest.approx(1.5)


def test_a_reset_counter_is_vacuous():
    with pytest.raises(Vacuous, match="went backwards"):
        Card(0.03, reset_at=1).measure()


def test_the_drafts_joules_come_from_its_own_window():
    result = Result(wall_ms=10, draft_ms=2)
    add_joules(result, *([Reading(seconds=2, counter_j=j, power_j=None)] for j in (1000, 600)), depth=1)
    assert (result.step_j, result.draft_j, result.draft_j_source) == (
        {"counter": 5},
        {"counter": 0.6},
        "window",
    )


@pytest.mark.parametrize("tick_s", [0, 0.1])
def test_drafting_is_metered_alone_in_a_cells_first_visit(tick_s):
    drafts = []

    def step(stages):
        with stages.measure("verify"):
            time.sleep(0.001)
        return 1

    def make(depth):
        return PreparedStep(step, draft_alone=(lambda: drafts.append(time.sleep(0.001))) if depth else None)

    sensor = SimpleNamespace(tick_s=tick_s, least_s=0, joules=time.perf_counter, watts=lambda: None)
    rule = StoppingRule(min_steps=1, max_seconds=0.02, min_seconds=0.02)
    visit, _ = Visitor(make, 1, Device({}, [sensor]), Measure(warmup_seconds=0), rule).visit(1)
    (reading,) = visit.result.readings["draft"]
    assert drafts and reading.seconds >= 0.02 and reading.counter_j > 0


def test_rapl_sums_packages_and_memory_across_a_wrap(tmp_path):
    zones = {"0": "package-0", "0:0": "core", "0:1": "dram", "1": "psys"}
    for zone, name in zones.items():
        (folder := tmp_path / f"intel-rapl:{zone}").mkdir()
        for file, text in (("name", name), ("max_energy_range_uj", 10_000_000), ("energy_uj", 9_000_000)):
            (folder / file).write_text(f"{text}\n")
    rapl = Rapl(tmp_path)
    for zone in zones:
        (tmp_path / f"intel-rapl:{zone}/energy_uj").write_text("2000000\n")
    assert rapl.joules() == 6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a thread waited")
def test_other_processes_on_the_cpu_disturb_a_window(monkeypatch):
    import psutil

    monkeypatch.setattr("speccost.devices.cpu.own_processes", lambda: [psutil.Process()])
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4 * usable_cores())]
    try:
        with (
            pytest.raises(Disturbed, match="other processes took the CPU"),
            Cpu({}, max_contention=0.05).guard(),
        ):
            until = time.thread_time() + 0.2
            while time.thread_time() < until:
                pass
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def test_memory_that_others_hold_does_not_make_a_cell_infeasible(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000, available=300))
    require_memory(300)
    require_memory(500, held=200)
    with pytest.raises(Refusal, match="Stop what holds the rest"):
        require_memory(500)
    with pytest.raises(MemoryError):
        require_memory(900)


@pytest.mark.parametrize("has_power", [True, False])
@pytest.mark.parametrize(("falls_for", "found"), [(12, 70), (1000, None)])
def test_idle_power_is_read_once_it_has_stopped_falling(has_power, falls_for, found):
    card = SimpleNamespace(now=0, total=0)

    def watts():
        return 70 * 1.05 ** max(falls_for - card.now, 0)

    def sleep(seconds):
        card.now, card.total = card.now + seconds, card.total + watts() * seconds

    sensor = SimpleNamespace(watts=lambda: watts() if has_power else None, joules=lambda: card.total)
    assert idle_watts([sensor], 10, sleep) == pytest.approx(found)
