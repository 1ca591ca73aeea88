"""Disturbed visits, visits that stand out, and those that settle the answer, on simulated machines."""

import re

import polars as pl
import pytest
from support.grids import plan_of, table_of_cells
from support.project import QUICK
from support.simulation import PYTHON, RATE, SERVER, Machine, close_ms, measure, sweep, true_ms, true_speedup

from speccost.measuring.progress import Progress
from speccost.report.notes import _on_visits
from speccost.tables.acceptance import from_rates
from speccost.tables.records import records_frame, visits_frame
from speccost.timing.outliers import outliers

SUBJECTS = pytest.mark.parametrize("subject", [PYTHON, SERVER], ids=["python", "server"])
CHECKS_ONLY = {"plan": {"min_gain": 0.1}}  # so that no choice of depth is open


def slow_at(cell, visits, factor=3):
    return lambda n, k, visit, _: factor if (n, k) == cell and visit in visits else 1


def resume(monkeypatch, ledger, without=None):
    """Has the next sweep find this one's visits, as if it had been killed before it made its records."""
    parts = {
        key: {name: own[name] for name in own if (key, name) != without} for key, own in ledger._parts.items()
    }
    monkeypatch.setattr("speccost.measuring.history.History.parts", lambda _, key: parts[key])


def errors(table, ms=true_ms):
    rows = table.filter(pl.col("k") > 0).select("n", "k", "speedup").rows()
    return [abs(found / true_speedup(n, k, ms) - 1) for n, k, found in rows]


def widths(table):
    return {
        (n, k): high / at - 1 for n, k, at, high in table.select("n", "k", "speedup", "speedup_high").rows()
    }


@pytest.mark.parametrize(
    ("values", "others", "index"),
    [
        ((50, 160, 51), 0.01, 1),
        ((150, 50, 151), 0.01, 1),
        ((50, 52, 50.1), 0.001, None),  # within the least gap
        ((50, 60, 51), 0.1, None),  # the other cells scatter as much
        ((50, 160, 51), 0.5, 1),  # a slow spell in every cell
        ((50, 160, 51, 158), 0.01, None),
        ((50, 60, 75), 0.01, None),
        ((50,), 0.01, None),
    ],
)
def test_a_visit_stands_out_only_alone(values, others, index):
    cells = {0: values} | dict.fromkeys(range(1, 5), (10, 10 * (1 + others), 10 / (1 + others)))
    assert outliers({cell: [(each, 0.05) for each in own] for cell, own in cells.items()}).get(0) == index


@SUBJECTS
@pytest.mark.parametrize(("cell", "visit"), [((2, 1), 1), ((4, 2), 2), ((1, 0), 1)])
def test_one_slow_visit_is_set_aside_and_moves_nothing(subject, cell, visit):
    machine = Machine(slow=slow_at(cell, [visit]))
    _, cells = measure(machine, 0, subject, **CHECKS_ONLY)
    table = table_of_cells(cells, from_rates(RATE, 2), "given")
    assert max(errors(table)) < 0.02 and max(widths(table).values()) < 0.05
    assert [str(each.verdict) for each in plan_of(table)] == ["speculate"] * 3
    assert table.filter(n=cell[0], k=cell[1])["wall_ms"].item() == pytest.approx(true_ms(*cell), rel=0.02)

    aside = visits_frame(cells, None).filter("is_set_aside")
    spoiled = [(1, 0), (1, 1), (1, 2)] if subject is SERVER and not cell[1] else [cell]  # as their reference
    assert aside.select("n", "k", "visit").rows() == [(*each, visit) for each in spoiled]
    assert records_frame(cells, None)["visits_set_aside"].sum() == len(spoiled)
    assert set(machine.visits[len(table) * (2 if subject is SERVER else 3) :]) - {(cell[0], 0)} <= set(
        spoiled
    )
    (note,) = _on_visits(visits_frame(cells, None))
    assert note.startswith(f"Set aside: {len(spoiled)} of")


@pytest.mark.parametrize(("factor", "max_depth"), [(1.3, 2), (1.9, 1)])
def test_a_slow_start_of_a_plain_server_is_no_depths_reference(factor, max_depth):
    machine = Machine(slow=lambda n, k, visit, _: factor if (k, visit) == (0, 1) else 1)
    table = sweep(machine, 0, SERVER, max_depth=max_depth)
    assert max(errors(table)) < 0.02 and max(widths(table).values()) < 0.05


def test_a_figure_is_the_mean_of_its_visits_however_the_repeats_share_them():
    _, cells = measure(Machine(window=0.05, ms=close_ms), 0, repeats=2, measure={"extra_seconds": 60})
    visits = (
        visits_frame(cells, None).filter(is_set_aside=False).group_by("n", "k").agg(pl.col("wall_ms").mean())
    )
    table = table_of_cells(cells, from_rates(RATE, 2), "given")
    assert table["visits"].max() > 9
    assert table["wall_ms"].to_list() == pytest.approx(visits.sort("n", "k")["wall_ms"].to_list())


def test_a_second_speed_is_kept_and_widens_its_own_cell_alone():
    _, cells = measure(Machine(slow=slow_at((2, 1), range(2, 99, 2))), 0)
    found, visits = widths(table_of_cells(cells, from_rates(RATE, 2), "given")), visits_frame(cells, None)
    assert found.pop((2, 1)) > 0.5 and max(found.values()) < 0.04 and not visits["is_set_aside"].any()
    (note,) = _on_visits(visits)
    assert "more than one speed at n=2 k=1, where one visit cost 3.0" in note


def test_a_speed_that_shows_in_two_repeats_has_recurred():
    _, cells = measure(Machine(slow=slow_at((2, 1), [2, 5])), 0, repeats=2)
    assert not visits_frame(cells, None)["is_set_aside"].any()


def test_with_no_budget_a_slow_visit_stays_and_its_interval_holds_the_truth():
    machine = Machine(slow=slow_at((2, 1), [2]))
    _, cells = measure(machine, 0, measure={"extra_seconds": 0})
    table, (note,) = (
        table_of_cells(cells, from_rates(RATE, 2), "given"),
        _on_visits(visits_frame(cells, None)),
    )
    assert note.startswith("One visit stood out at n=2 k=1")
    row, found = table.filter(n=2, k=1).row(0, named=True), widths(table)
    assert len(machine.visits) == 27 and row["speedup_low"] < true_speedup(2, 1) < row["speedup_high"]
    assert found.pop((2, 1)) > 0.5 and max(found.values()) < 0.04


@SUBJECTS
@pytest.mark.parametrize("seed", range(4))
def test_a_busy_minute_delays_the_table_and_leaves_it_right(subject, seed):
    table = sweep(Machine(burst_s=60, is_engine=subject is PYTHON), seed, subject)
    assert len(table) == 9 and max(errors(table)) < 0.04


def test_a_disturbed_visit_comes_after_the_others_but_k0_before_any_drafter():
    def order(disturbed):
        def slow(n, k, visit, _):
            machine.burst_at, machine.burst_s = machine.now, 9 * (len(machine.visits) == disturbed)
            return 1

        sweep(machine := Machine(slow=slow), 0, measure={"extra_seconds": 0})
        return machine.visits[:10]

    plain = order(None)[:9]
    assert order(4) == [*plain, plain[3]]
    assert order(1) == [*plain[:3], plain[0], *plain[3:]]


@SUBJECTS
def test_cells_fail_only_when_the_machine_stays_busy(subject, capsys):
    machine = Machine(burst_s=9999, slow=lambda *_: setattr(machine, "burst_at", 0) or 1)
    ledger, cells = measure(machine, 0, subject)
    assert not cells and len(ledger.shared) == 9 and 180 < machine.now < 220
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_further_visits_go_only_where_the_answer_hangs_and_narrow_it_there():
    def ms(n, k):
        return (20 + n) * (1 + {1: (0, 0.1, 2), 2: (0, 1.5, 3), 4: (0, 0.62, 3)}[n][k])

    machine = Machine(window=0.03, ms=ms)
    planned = sweep(machine, 1, measure={"extra_seconds": 0})
    settled = sweep(machine, 1, measure={"extra_seconds": 300})
    assert set(machine.visits[27:]) == {(4, 1)} and machine.now < 200
    assert [str(each.verdict) for each in plan_of(planned)] == ["speculate", "off", "inconclusive"]
    assert [str(each.verdict) for each in plan_of(settled)] == ["speculate", "off", "speculate"]
    assert widths(settled)[4, 1] < 0.8 * widths(planned)[4, 1]


@SUBJECTS
@pytest.mark.parametrize("budget", [None, 60])
def test_an_answer_that_cannot_be_settled_ends_with_the_budget(subject, budget):
    machine = Machine(window=0.2, ms=close_ms)
    sweep(machine, 0, subject, measure={"extra_seconds": 0})
    planned_s, budget_s = machine.now, budget or (12 if subject is PYTHON else 40)
    sweep(machine, 0, subject, measure={"extra_seconds": budget})
    assert 0.5 * budget_s < machine.now - planned_s < budget_s + 2


def test_looking_again_and_again_does_not_find_a_gain_that_is_not_there():
    machine = Machine(window=0.03, drafter=0.02, ms=lambda n, k: (20 + n) * (1 + RATE * k))
    tables = [sweep(machine, seed, max_depth=1, measure={"extra_seconds": 40}) for seed in range(20)]
    verdicts = [str(each.verdict) for table in tables for each in plan_of(table)]
    assert len(machine.visits) > 24 and verdicts.count("speculate") <= 0.025 * len(verdicts)


def test_a_pruned_search_goes_by_the_visits_that_are_kept():
    """A slow first visit makes k=1 look so dear that k=2 is passed over, until it is set aside."""

    def ms(n, k):
        return (20 + n) * (1 + (0.2 if n == 1 else 3) * k)

    table = sweep(Machine(ms=ms, slow=slow_at((1, 1), [1])), 0, search="pruned", widths=[1, 2])
    assert table.filter(k=2)["status"].to_list() == ["measured", "skipped"]
    assert plan_of(table)[0].after.k == 2


def test_a_resumed_job_begins_no_round_that_its_budget_cannot_hold(monkeypatch):
    machine, config = Machine(window=0.2, ms=close_ms), {"measure": {"extra_seconds": 2}}
    first, _ = measure(machine, 0, SERVER, **config)
    resume(monkeypatch, first)
    assert len(measure(machine, 0, SERVER, **config)[1]) == 9 and not machine.visits


def test_a_cell_that_lost_its_first_visit_is_not_passed_over_for_ever(monkeypatch):
    machine = Machine(ms=lambda n, k: (20 + n) * (1 + 3 * k))
    resume(monkeypatch, measure(machine, 0, widths=[1])[0], without=((1, 2, 1), "visit1"))
    measure(machine, 0, widths=[1], search="pruned")
    assert machine.visits == [(1, 2)]


def test_the_time_left_counts_the_starts_ahead_and_no_work_that_is_done_once():
    progress = Progress(1, 48, visits_ahead=47, starts_ahead=2, starts_s=[18])
    assert progress.line("a", lambda _: 15) == "[1/48] a"
    progress.visits_s, progress.visits_ahead = [1, 12, 1], 44
    assert progress.line("a", lambda _: 10) == "[1/48] a (about 78 s left, or up to 88 s)"
    assert Progress(1, 4, 3, 3, starts_s=[200]).line("a", lambda _: 0) == "[1/4] a (about 10 min left)"


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_checks_a_visit_goes_on_and_reports_it(project):
    project.config |= {"widths": [1], "measure": QUICK | {"extra_seconds": None, "precision": 0.1}}
    (project / "steps.py").write_text(
        "import os, psutil, time\n"
        "def make(width, depth):\n"
        "    with open('made', 'a+') as made:\n"
        "        made.write('x' * depth), made.seek(0)\n"
        "        visit = depth and len(made.read())\n"
        "    if visit == 5:\n"
        "        psutil.Process().parents()[1].kill()\n"
        "    return lambda _: time.sleep(0.5 if visit == 2 else 0.05) or width * (depth + 1)\n"
    )
    assert "1 cell again, to check a visit that stood out" in project.fail()
    output = project.run()
    assert (
        re.search(r"Set aside: 1 of \d+ visits.* at n=1 k=1", output) and "measuring 2 cells\n" not in output
    )
    assert project.table("visits").filter("is_set_aside").select("k", "visit").rows() == [(1, 2)]
    assert project.table()["speedup"][1] > 1.5 and project.table("distributions")["p95_ms"].max() < 400
