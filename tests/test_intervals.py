"""Intervals and verdicts against simulated machines, whose true costs are known."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from support.grids import cells_of, cost, plan_of, table_of_cells
from support.simulation import PYTHON, SERVER, Machine, close_ms, sweep, true_ms, true_speedup

from speccost.tables.acceptance import from_counts, from_trace

MACHINES = {
    "steady": Machine(),
    "inside a window": Machine(step=0.1, wander=0.1, wander_s=0.3),
    "between windows": Machine(wander=0.15, wander_s=3),
    "between set-ups": Machine(window=0.05),
    "between processes": Machine(process=0.1),
    "a drafter between processes": Machine(drafter=0.05),
    "more so at some widths": Machine(window=0.02, by_width=0.03),
    "stalls": Machine(stall=0.03),
    "stalls of the engine": Machine(stall=0.03, wander=0.1, drafter=0.02, is_engine=True),
    "everything": Machine(step=0.05, wander=0.1, wander_s=2, window=0.02, process=0.05, drafter=0.02),
    "a busy minute": Machine(window=0.02, burst_s=60),
    "a burst that no check sees": Machine(window=0.02, burst_s=10, is_burst_seen=False),
    "odd visits": Machine(window=0.02, slow=lambda n, k, visit, rng: 3 if rng.random() < 0.04 else 1),
    "two speeds": Machine(window=0.02, slow=lambda n, k, visit, rng: 1.3 if rng.random() < 0.4 else 1),
}


def covered(tables, column, **only):
    """The share of one run's figures that lie inside another run's intervals."""
    rows = [
        table.filter(pl.col("k") > 0, **only).select(f"{column}_low", column, f"{column}_high")
        for table in tables
    ]
    figures = [each.to_numpy().T for each in rows]
    return np.mean(
        [(low <= theirs[1]) & (theirs[1] <= high) for (low, _, high), theirs in permutations(figures, 2)]
    )


def coverage(machine, subject, runs, **config):
    """Of another run's times and speedups, and of the true speedups. Verdicts hang here, so further visits are made."""
    tables = [sweep(replace(machine, ms=close_ms), seed, subject, **config) for seed in range(runs)]
    rows = pl.concat(tables).filter(pl.col("k") > 0).select("n", "k", "speedup_low", "speedup_high").rows()
    truth = np.mean([low <= true_speedup(n, k, close_ms) <= high for n, k, low, high in rows])
    return covered(tables, "wall_ms"), covered(tables, "speedup"), truth


@pytest.mark.parametrize("name", ["between set-ups", "a drafter between processes", "odd visits"])
def test_an_interval_covers_a_second_run(name):
    assert min(coverage(MACHINES[name], PYTHON, 30)) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("subject", [PYTHON, SERVER], ids=["python", "server"])
def test_intervals_cover_95_in_100_over_all_machines(subject):
    found = {name: coverage(machine, subject, 60) for name, machine in MACHINES.items()}
    found["three repeats"] = coverage(MACHINES["everything"], subject, 14, repeats=3)
    assert np.mean(list(found.values()), axis=0).min() >= 0.945, found
    assert np.min(list(found.values())) >= 0.85, found


@pytest.mark.parametrize("grid", [{"widths": [1], "max_depth": 1}, {}])
def test_one_noisy_cell_is_covered_alone_or_among_quiet_ones(grid):
    tables = [sweep(Machine(one_cell=0.1), seed, **grid) for seed in range(40)]
    assert covered(tables, "speedup", n=1, k=1) >= 0.85  # 40 runs of one cell tell it only to 0.05


def test_drift_leaves_the_ratios_right_and_their_intervals_narrow():
    machine = Machine(wander=0.25, wander_s=5, process=0.25)
    table = pl.concat(sweep(machine, seed) for seed in range(10)).filter(pl.col("k") > 0)
    errors = [
        abs(found / true_speedup(n, k) - 1) for n, k, found in table.select("n", "k", "speedup").iter_rows()
    ]
    assert max(errors) < 0.03
    assert (table["speedup_high"] / table["speedup"]).median() < 1.04
    assert (table["wall_ms_high"] / table["wall_ms"]).median() > 1.3


def test_stalls_are_left_out_only_where_every_step_does_the_same_work():
    engine, python = (sweep(Machine(stall=0.1, is_engine=is_engine), 0) for is_engine in (True, False))
    truth = pl.Series([true_ms(n, k) for n, k in engine.select("n", "k").iter_rows()])
    assert (engine["wall_ms"] / truth).median() == pytest.approx(1, abs=0.01)
    assert (python["wall_ms"] / truth).mean() == pytest.approx(1.3, abs=0.1)


@pytest.mark.parametrize(
    ("subject", "scatter", "share"),
    [(PYTHON, "process", 1), (PYTHON, "window", 0.6), (SERVER, "process", 0.5)],
)
def test_a_true_gain_is_found_with_three_repeats_and_never_called_off(subject, scatter, share):
    assert true_speedup(1, 1) == pytest.approx(1.22, abs=0.005)
    tables = (sweep(Machine(**{scatter: 0.1}), seed, subject, repeats=3) for seed in range(10))
    verdicts = pl.Series([str(each.verdict) for table in tables for each in plan_of(table)])
    assert (verdicts == "speculate").mean() >= share and "off" not in verdicts


def test_prompts_are_resampled_for_all_depths_at_once():
    """Two depths with equal margins, which subtraction would call a difference without any noise."""
    rng = np.random.default_rng(0)
    steps = rng.integers(20, 60, 200).astype(float)
    shared, own = rng.normal(0, 0.1, 200), rng.normal(0, 0.1, (2, 200))
    tokens = (np.array([[1.7], [2.2]]) * (1 + shared + own)) * steps
    draws = rng.integers(0, 200, (4000, 200))
    ratios = np.log(tokens[1][draws].sum(1) / tokens[0][draws].sum(1))
    found = from_counts({1: (tokens[0], steps), 2: (tokens[1], steps)})
    assert found.between[1, 2] == pytest.approx(1.96 * ratios.std(), rel=0.05)


def traced(*rates):
    rng = np.random.default_rng(0)
    rows = [
        (prompt, at, rng.random() < rate, False) for prompt, rate in enumerate(rates) for at in range(400)
    ]
    return from_trace(pl.DataFrame(rows, ["prompt", "position", "matched", "in_loop"], orient="row"), 1)


@pytest.mark.parametrize(
    ("rates", "verdict", "note"),
    [
        ((0.9, 0.8, 0.3), "inconclusive", "most of that range is acceptance. Add prompts"),
        ((0.9,), "inconclusive", "a single prompt. Add prompts"),
        ((0.9, 0.8, 0.3) * 10, "speculate", None),
        ((0.1, 0.05) * 10, "off", None),
    ],
)
def test_few_prompts_are_inconclusive_and_not_off(rates, verdict, note):
    cells = cells_of({(1, 0): cost(10, margin=0.01), (1, 1): cost(12, margin=0.01)})
    table = table_of_cells(cells, traced(*rates), "trace")
    (decision,) = plan_of(table)
    assert (decision.verdict, decision.after.k) == (verdict, int(verdict == "speculate"))
    assert note in decision.doubt if note else decision.doubt is None
    assert (table["speedup_low"][1] is None) == (len(rates) == 1)
