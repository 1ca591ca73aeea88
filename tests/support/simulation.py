"""Sweeps of a step of known cost on a simulated clock, through the real turns, stopping rule and tables."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from random import Random
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

from speccost.core.record import Cell, Result, Visit
from speccost.devices.device import Device
from speccost.measuring.order import reference_of, starts
from speccost.measuring.sweep import Sweep
from speccost.subjects.config import parse_config
from speccost.subjects.turns import PreparedStep, Visitor
from speccost.tables.acceptance import from_rates
from support.grids import table_of_cells

RATE = 0.7
PYTHON = {"kind": "python", "factory": "a.py:b"}
SERVER = {"kind": "server", "flavor": "llamacpp", "launch": ["llama-server"], "draft": "ngram"}


def true_ms(n, k):
    return (20 + n) * (1 + 0.39 * k)


def true_speedup(n, k):
    return sum(RATE**power for power in range(k + 1)) * true_ms(n, 0) / true_ms(n, k)


@dataclass
class Machine:
    """Each figure is the standard deviation of a factor's logarithm."""

    step: float = 0.02  # anew at each step
    wander: float = 0  # with a memory of `wander_s`
    wander_s: float = 1
    window: float = 0  # anew at each set-up, so a cell and its reference differ
    process: float = 0
    drafter: float = 0  # anew in each process, for all depths above 0
    one_cell: float = 0  # like `window`, but at n=1 k=1 alone
    stall: float = 0  # the chance that a step takes four times as long
    is_engine: bool = False

    def start(self, seed):
        self.rng, self.now = Random(seed), 0.0
        self.level = self.rng.gauss(0, self.wander)

    def wait(self, seconds):
        self.now += seconds
        kept = math.exp(-seconds / self.wander_s)
        self.level = kept * self.level + self.rng.gauss(0, self.wander * math.sqrt(1 - kept**2))

    def new_process(self):
        self.wait(4)
        self.of_process, self.of_drafter = self.rng.gauss(0, self.process), self.rng.gauss(0, self.drafter)

    def make(self, n, k):
        offset = self.of_process + self.of_drafter * (k > 0) + self.rng.gauss(0, self.window)
        offset += self.rng.gauss(0, self.one_cell) * ((n, k) == (1, 1))

        def step(_):
            stall = 4 if self.rng.random() < self.stall else 1
            self.wait(
                stall * true_ms(n, k) / 1e3 * math.exp(offset + self.level + self.rng.gauss(0, self.step))
            )
            return n

        return PreparedStep(step, is_uniform=self.is_engine)


def sweep(machine, seed, subject=PYTHON, **config):
    """The cost table under default settings. A server's depths each get a process, and take no turns."""
    config = {"subjects": [subject | {"name": "s"}], "widths": [1, 2, 4], "max_depth": 2} | config
    (kind,) = parse_config(config | {"seed": seed}).kinds()
    sweep, device, visits = Sweep(kind), Device({}), {}
    # The warm-up goes by the real clock, and nothing here needs one.
    measure = kind.settings.measure.model_copy(update={"warmup_seconds": 0})
    machine.start(seed)
    with patch.multiple(
        "speccost.subjects.turns",
        clock=lambda: machine.now,
        release_memory=lambda **_: None,
        Watchdog=lambda _: nullcontext(SimpleNamespace(feed=lambda: None)),
    ):
        for start, stops in starts([(sweep, key) for key in sweep.keys]):
            machine.new_process()
            for key, _ in stops:
                if kind.one_depth_a_start:
                    alone = Visitor(
                        lambda _, key=key: machine.make(*key[:2]), key.n, device, measure, kind.rule(device)
                    )
                    visit = Visit(result=alone.visit(0)[0].result)
                else:
                    paired = Visitor(
                        lambda k, key=key: machine.make(key.n, k), key.n, device, measure, kind.rule(device)
                    )
                    visit = paired.visit(key.k)[0]
                visit.process = str(start)
                visits.setdefault(key, []).append(visit)
    for key, index in product(visits, range(kind.visits)):
        if plain := reference_of(sweep, key):
            visits[key][index].reference = visits[plain][index].result
    cells = [
        Cell(key=key, visits=own, result=Result(wall_ms=fmean(each.result.wall_ms for each in own)))
        for key, own in visits.items()
    ]
    return table_of_cells(cells, from_rates(RATE, sweep.max_depth), "given")
