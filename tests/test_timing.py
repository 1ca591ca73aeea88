import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

from speccost import Distribution, PhaseBreakdown, StageTimings, StoppingRule, Window, percentile
from speccost.core.errors import Refusal
from speccost.tables.distributions import distributions
from speccost.timing.interval import BLOCKS, T_QUANTILES, t_quantile

SAMPLES = st.lists(st.floats(0, 1e9), min_size=1, max_size=120).map(sorted)
MEASURED = pl.DataFrame(
    {"n": 1, "k": 0, "status": "measured", "samples_are": "steps", "steps": 1, "wall_ms": 1.0}
)


def frame(ms):
    return pl.DataFrame({"ms": ms}).with_columns(n=1, k=0, stage=pl.lit("step"), steps=1)


@settings(derandomize=True, deadline=None)
@given(SAMPLES, st.integers(1, 100))
def test_percentiles_are_nearest_rank(samples, percent):
    def wanted(percent):
        return samples[math.ceil(Fraction(len(samples) * percent, 100)) - 1]

    assert percentile(samples, percent) == wanted(percent)
    assert Distribution.from_samples(reversed(samples)) == Distribution(wanted(50), wanted(95))
    assert distributions(frame(samples[::-1]), MEASURED).select("median_ms", "p95_ms").row(0) == (
        wanted(50),
        wanted(95),
    )


@pytest.mark.parametrize("samples", [[], [-1.0], [1.0, math.nan], [math.inf]])
def test_bad_samples_are_refused(samples):
    with pytest.raises(ValueError, match="sample"):
        Distribution.from_samples(samples)
    if samples:
        with pytest.raises(ValueError, match="sample"):
            StageTimings().push("a", samples[-1])
        with pytest.raises(Refusal, match="negative or not finite"):
            distributions(frame(samples), MEASURED)


@pytest.mark.parametrize(("samples", "percent"), [([1], 0), ([1], 101), ([1], 0.5), ([2, 1], 50)])
def test_a_bad_percentile_is_refused(samples, percent):
    with pytest.raises(ValueError):
        percentile(samples, percent)


def test_stage_timings():
    calls = []
    stages = StageTimings(lambda: calls.append("wait"))
    with pytest.raises(KeyError), stages.measure("lost"):
        raise KeyError
    assert stages.is_empty()
    calls.clear()
    with stages.measure("verify"):
        calls.append("work")
    assert calls == ["wait", "work", "wait"]
    for ms in (3, 1, 2, 4):
        stages.push("draft", ms)
    assert list(stages.distributions()) == ["draft", "verify"]
    assert stages.distributions()["draft"] == Distribution(2, 4)
    assert stages.totals_ms()["draft"] == stages.take_totals_ms()["draft"] == 10
    assert stages.is_empty() and stages.totals_ms() == {}


def test_the_residual_is_signed():
    split = PhaseBreakdown(10, {"prepare": 1, "draft": 4, "verify": 7})
    assert (split.host_total_ms, split.device_total_ms, split.residual_ms) == (1, 11, -2)
    assert PhaseBreakdown(10, {}).residual_ms is None


@pytest.mark.parametrize("freedom", [*range(1, 12), 1.5, 30, 200, 201, 5000])
def test_t_quantiles(freedom):
    assert t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-9)


def test_the_table_has_every_quantile_that_a_window_needs():
    assert list(T_QUANTILES) == list(range(1, BLOCKS))


def printed_by_a_fresh_process(script):
    return subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_nothing_is_imported_while_a_window_is_open():
    script = """
import sys
import speccost

window = speccost.Window(0)
before = set(sys.modules)
rule, stages = speccost.StoppingRule(precision=0, min_steps=1, max_seconds=900), speccost.StageTimings()
while not rule.closes(window):
    with stages.measure("verify"):
        pass
    window.add((window.steps + 1) ** 2)
stages.distributions(), speccost.percentile([1], 50), speccost.PhaseBreakdown(1, stages.totals_ms())
print(window.steps, sorted(set(sys.modules) - before), "scipy" in sys.modules)
"""
    assert printed_by_a_fresh_process(script) == "30 [] False\n"


def test_nothing_is_imported_once_a_cell_has_taken_its_first_step():
    script = """
import sys
from speccost.config.settings import Measure
from speccost.devices.cpu import Cpu
from speccost.subjects.turns import PreparedStep, Visitor
from speccost.timing.window import StoppingRule

at_first_step = set()

def step(stages):
    at_first_step or at_first_step.update(sys.modules)
    return 1

rule = StoppingRule(precision=1, min_steps=1, max_seconds=60)
visit, _ = Visitor(lambda depth: PreparedStep(step), 1, Cpu({}), Measure(warmup_seconds=0), rule).visit(1)
print(visit.ratio_margin is not None, sorted(set(sys.modules) - at_first_step))
"""
    assert printed_by_a_fresh_process(script) == "True []\n"


def test_the_cuda_driver_is_loaded_before_the_first_stage(monkeypatch):
    loaded = []
    monkeypatch.setattr("speccost.timing.stages._driver", lambda: loaded.append("driver"))
    StageTimings(lambda: None)
    assert not loaded
    StageTimings()
    assert loaded


def window_of(step_ms):
    window = Window(0)
    for now in np.cumsum(step_ms) / 1e3:
        window.add(now)
    return window


def test_the_interval_covers_although_neighbours_correlate():
    noise = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(0, 0.3, (400, 500)))
    windows = [window_of(10 + series) for series in noise]
    assert 0.92 <= np.mean([abs(window.wall_ms - 10) <= window.margin_ms for window in windows]) <= 0.98


def test_the_stopping_rule():
    steady, drifting = window_of([10] * 30), window_of(np.linspace(5, 15, 30))
    assert StoppingRule().closes(steady) and not StoppingRule().closes(drifting)
    assert not StoppingRule(min_seconds=1).closes(steady)
    assert StoppingRule(max_seconds=0.2, min_seconds=1).closes(drifting)
    assert not StoppingRule(max_seconds=0.2, min_steps=31).closes(steady)
