"""The process that visits the cells: its turns, its memory, and what it leaves behind."""

import os
import signal
from itertools import groupby

import psutil
import pytest
from support.project import QUICK, wait_for

TABLE = "results/s/cost_table.csv"

MEMORY = """
import numpy as np

def make(width, depth):
    held = np.ones((300 if depth == 0 else 100 * width) << 17)
    def step(stages):
        np.ones((400 if depth == 0 else 200) << 17).sum()
        return width + 0 * len(held)
    return step
"""
CHILDREN = """
import multiprocessing, os, signal, subprocess, time

def linger():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)

def make(width, depth):
    if depth:
        multiprocessing.get_context("fork").Process(target=linger).start()
        subprocess.run("setsid sleep 600 &", shell=True)
    os.chdir("inner")
    open("made", "w").close()
    if os.path.exists("hang"):
        time.sleep(600)
    return lambda stages: time.sleep(0.001) or width
"""
GLOBAL_DEPTH = """
def make(width, depth):
    global DEPTH
    DEPTH = depth
    def step(stages):
        if DEPTH:
            stages.push("draft", 0)
        return width
    return step
"""
LEAK = """
import time

made = []

def make(width, depth):
    if made and width == 2:
        raise MemoryError("what the others left is in the way")
    made.append(width)
    return lambda stages: time.sleep(0.001) or width
"""


def test_each_round_is_a_fresh_process_in_which_a_depth_takes_turns_with_k0(project):
    project.config |= {"widths": [1, 2, 3], "measure": QUICK | {"min_steps": 60}}
    project.run(TABLE)
    rounds = [list(events) for _, events in groupby(project.trail(), lambda event: event["pid"])]
    orders = [
        [(e["n"], e["k"]) for e in events if e["event"] == "start" and not e["is_reference"]]
        for events in rounds
    ]
    assert len(rounds) == 3 and all(
        sorted(order) == project.table().select("n", "k").rows() for order in orders
    )
    assert orders[0] == project.table("sweep").select("n", "k").rows() != orders[1]
    steps = [event["k"] for event in rounds[0] if event["n"] == 2 and (event["k"] or event["is_reference"])]
    assert len(list(groupby(steps))) > 6
    firsts = [
        [e["k"] for e in events if e["n"] == 2 and e["event"] == "step" and (e["k"] or e["is_reference"])][2]
        for events in rounds
    ]
    assert set(firsts) == {0, 1}  # after a step each to set up
    assert project.table("visits")["process"].n_unique() == 3


@pytest.mark.slow
def test_peak_memory_is_the_cells_own_and_counts_what_a_step_frees(project):
    (project / "steps.py").write_text(MEMORY)
    project.run(TABLE)
    plain, narrow, _, wide = project.table()["peak_memory_mib"]
    assert (plain - narrow, wide - narrow) == pytest.approx((400, 100), abs=30) and narrow > 300


def test_a_cell_that_fits_only_without_its_reference_is_measured(project):
    (project / "crowded").touch()
    project.config["widths"] = [1]
    project.run(TABLE)
    assert project.table().select("status").unique().item() == "measured"
    visits = project.table("visits").filter(k=1)
    assert visits["reference_ms"].null_count() == 0 and not visits["took_turns"].any()
    assert project.table()["speedup_low"][1] is not None


def test_what_other_cells_left_does_not_make_one_infeasible(project):
    (project / "steps.py").write_text(LEAK)
    project.config |= {"widths": [1, 2, 3], "max_depth": 0}
    project.run(TABLE)
    assert project.table()["status"].to_list() == ["measured"] * 3


def test_a_step_that_keeps_its_depth_in_a_global_is_refused(project):
    (project / "steps.py").write_text(GLOBAL_DEPTH)
    assert "stopped drafting once its k=0 reference was made" in project.fail(
        "results/s/cells/n1_k1_r1.parquet"
    )


@pytest.fixture
def with_children(project):
    (project / "steps.py").write_text(CHILDREN)
    (project / "inner").mkdir()
    project.config["widths"] = [1]
    return project


@pytest.mark.slow
def test_a_factory_may_start_processes_and_change_its_folder(with_children):
    with_children.run(TABLE)
    assert len(with_children.table()) == 2 and not with_children.processes()
    assert [file.name for file in (with_children / "inner").iterdir()] == ["made"]


@pytest.mark.parametrize("victim", ["ctrl-c", "snakemake", "job", "worker"])
@pytest.mark.slow
def test_nothing_outlives_a_killed_run_or_listens_for_others(with_children, victim):
    project, cell = with_children, "results/s/cells/n1_k1_r1.parquet"
    (project / "inner/hang").touch()
    run = project.start(project.command(cell))
    wait_for((project / "inner/made").exists)
    job, worker = (
        min(
            (each for each in project.processes() if each.cmdline()[1:3] == words),
            key=psutil.Process.create_time,
        )
        for words in (["-P", "-m"], ["-Pu", "-c"])
    )
    assert not [
        each for process in project.processes() for each in process.net_connections("all") if each.laddr
    ]
    if victim == "ctrl-c":
        os.killpg(run.pid, signal.SIGINT)
    else:
        {"snakemake": run, "job": job, "worker": worker}[victim].kill()
    run.communicate(timeout=60)
    wait_for(lambda: not project.processes())
    (project / "inner/hang").unlink()
    project.run("results/s/cells/n1_k0_r1.parquet")  # the device's lock is free


SLOW_AT_FIRST = """
import os, time

IS_FIRST = not os.path.exists("started")
open("started", "w").close()

def make(width, depth):
    slow = IS_FIRST and depth == 1
    return lambda stages: time.sleep(0.008 * (3.5 if slow else 1 + depth / 10)) or width * (depth + 1)
"""


def test_a_pruned_search_does_not_go_by_one_slow_visit(project):
    (project / "steps.py").write_text(SLOW_AT_FIRST)
    project.config |= {"widths": [1], "max_depth": 2, "search": "pruned"}
    project.run(TABLE)
    assert project.table().select("status", "visits").rows() == [("measured", 3)] * 3
