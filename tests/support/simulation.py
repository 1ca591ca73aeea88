"""Sweeps of a step of known cost on a simulated clock, through the real rounds, turns, stopping rule and tables.

The measuring process and the disk are left out.
"""

import math
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from speccost.core.errors import Disturbed
from speccost.core.record import Telemetry
from speccost.devices.device import Device, Lease
from speccost.measuring.block import BlockRunner
from speccost.measuring.history import History
from speccost.measuring.ledger import Ledger
from speccost.measuring.sweep import Sweep
from speccost.measuring.worker import Reply, _visit
from speccost.steps.search import TableSearch
from speccost.subjects.config import parse_config
from speccost.subjects.kind import Bench
from speccost.subjects.turns import PreparedStep, Visitor
from speccost.tables.acceptance import Acceptance, from_rates
from support.grids import table_of_cells

RATE = 0.7
PYTHON = {"kind": "python", "factory": "a.py:b"}
SERVER = {"kind": "server", "flavor": "llamacpp", "launch": ["llama-server"], "draft": "ngram"}


def true_ms(n, k):
    return (20 + n) * (1 + 0.39 * k)


def close_ms(n, k):
    """Speculation clearly pays at n=1, is a close call between depths at n=2, and about breaks even at n=4."""
    return (20 + n) * (1 + (0.38 + 0.08 * n) * k)


def true_speedup(n, k, ms=true_ms):
    return sum(RATE**power for power in range(k + 1)) * ms(n, 0) / ms(n, k)


@dataclass
class Machine(Device):
    """The figures down to `one_cell` are the standard deviation of a factor's logarithm."""

    setup: dict = field(default_factory=lambda: {"meter": "none"})
    step: float = 0.02  # anew at each step
    wander: float = 0  # with a memory of `wander_s`
    wander_s: float = 1
    window: float = 0  # anew at each set-up, so a cell and its reference differ
    process: float = 0
    drafter: float = 0  # anew in each process, for all depths above 0
    by_width: float = 0  # like `drafter`, but times the width
    one_cell: float = 0  # like `window`, but at n=1 k=1 alone
    stall: float = 0  # the chance that a step takes four times as long
    slow: object = lambda n, k, visit, rng: 1  # a factor on a cell's own steps in its 1st, 2nd... visit
    burst_s: float = 0  # for which another program slows every step, from some moment in the first 40 s
    is_burst_seen: bool = True  # by the check of a window
    ms: object = true_ms
    is_engine: bool = False
    files: dict = field(default_factory=dict)  # its disk

    def start(self, seed):
        self.rng, self.now, self.visits, self.starts = Random(seed), 0.0, [], 0
        self.level, self.burst_at = self.rng.gauss(0, self.wander), self.rng.uniform(0, 40)

    def wait(self, seconds):
        self.now += seconds
        kept = math.exp(-seconds / self.wander_s)
        self.level = kept * self.level + self.rng.gauss(0, self.wander * math.sqrt(1 - kept**2))

    def busy_s(self, since):
        return max(min(self.now, self.burst_at + self.burst_s) - max(since, self.burst_at), 0)

    def await_quiet(self, seconds, _):
        self.wait(min(seconds, max(self.burst_at + self.burst_s - self.now, 0)) + 0.4)

    @contextmanager
    def guard(self):
        began = self.now
        yield Telemetry()
        if self.is_burst_seen and self.busy_s(began) > 0.3 * (self.now - began):
            raise Disturbed("other processes took the CPU. Stop them")

    def make(self, n, k, factor, times_drafts):
        offset = (
            self.of_process
            + self.of_drafter * (k > 0) * (self.drafter + self.by_width * n)
            + self.rng.gauss(0, self.window)
        )
        offset += self.rng.gauss(0, self.one_cell) * ((n, k) == (1, 1))

        def step(stages):
            stall = 4 if self.rng.random() < self.stall else 1
            crowding = self.rng.uniform(2, 3 + k) if self.busy_s(self.now - 1e-3) else 1
            noise = math.exp(offset + self.level + self.rng.gauss(0, self.step))
            self.wait((ms := factor * stall * crowding * self.ms(n, k) * noise) / 1e3)
            if k and times_drafts:
                stages.push("draft", ms - self.ms(n, 0) / self.ms(n, k) * ms)
            return n

        return PreparedStep(step, is_uniform=self.is_engine)

    def worker(self, kind, start, *_):
        """A server's depths each get a process, and take no turns."""
        self.wait(4)
        self.of_process, self.of_drafter = self.rng.gauss(0, self.process), self.rng.gauss(0, 1)
        self.starts += 1
        # The warm-up goes by the real clock, and nothing here needs one.
        measure = kind.settings.measure.model_copy(update={"warmup_seconds": 0})

        def measured(n, k, _):
            self.visits.append((n, k))
            factor = self.slow(n, k, self.visits.count((n, k)), self.rng)

            def make(depth):
                is_own = depth == k or kind.one_depth_a_start
                return self.make(n, k if is_own else 0, factor if is_own else 1, not kind.one_depth_a_start)

            visitor = Visitor(make, n, self, measure, kind.rule(self), start)
            visit, samples = visitor.visit(0 if kind.one_depth_a_start else k)
            return visit.model_copy(update={"process": str(self.starts)}), samples

        return SimpleNamespace(
            open=lambda: Reply(setup=self.setup),
            visit=lambda key, context: _visit(Bench(self.setup, measured), key, context),
            finish=lambda: None,
            close=lambda: None,
        )


def measure(machine, seed, subject=PYTHON, **config):
    """The ledger of a sweep under default settings, and its records."""
    config = {"subjects": [subject | {"name": "simulated"}], "widths": [1, 2, 4], "max_depth": 2} | config
    (kind,) = parse_config(config | {"seed": seed}).kinds()
    sweep, files = Sweep(kind), machine.files
    search, clock = TableSearch(sweep), SimpleNamespace(monotonic=lambda: machine.now)
    search._traced = Acceptance(
        from_rates(RATE, sweep.max_depth).frame.with_columns(tokens_per_step_margin=1e-4)
    )
    machine.start(seed)
    replaced = {
        "subjects.turns.clock": clock.monotonic,
        "subjects.turns.release_memory": lambda **_: None,
        "subjects.turns.Watchdog": lambda _: nullcontext(SimpleNamespace(feed=lambda: None)),
        "subjects.local.lease_cpu": lambda: nullcontext(Lease()),
        "measuring.block.time": clock,
        "measuring.rounds.time": clock,
        "measuring.rounds.Worker": machine.worker,
        "measuring.rounds.await_quiet": machine.await_quiet,
        "measuring.worker.here_and_now": dict,
        "measuring.ledger.write_cell": lambda path, *both: files.update({path: both}),
        "measuring.ledger.copy_file": lambda *_: None,
        "measuring.assemble.read_cell_and_samples": files.__getitem__,
    }
    with ExitStack() as patches:
        for name, value in replaced.items():
            patches.enter_context(patch(f"speccost.{name}", value))
        BlockRunner([ledger := Ledger(History(sweep), sweep.keys, (), {}, search)], None, "").measure()
    return ledger, [files[each][0] for each in ledger.outcomes.values() if isinstance(each, Path)]


def sweep(machine, seed, subject=PYTHON, **config):
    """The cost table of such a sweep."""
    ledger, cells = measure(machine, seed, subject, **config)
    return table_of_cells(cells, from_rates(RATE, ledger.sweep.max_depth), "given")
