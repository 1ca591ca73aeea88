"""Pinning, joules and memory through the real command, on fake cards."""

import sys
import time

import polars as pl
import pytest
import yaml
from support.project import QUICK, ROOT, STEPS, Project, wait_for

from speccost.devices.locks import hold_cpu, hold_if_free

CELL = "results/s/cells/n1_k0_r1.parquet"
FIRST, SECOND = (f"GPU-{index:02x}000000-0000-0000-0000-000000000000" for index in range(2))
H100 = {"name": "NVIDIA H100 80GB HBM3", "memory_mib": 81_559}
RTX_4090 = {"name": "NVIDIA GeForce RTX 4090", "memory_mib": 24_564, "capability": [8, 9], "processors": 128}

pytestmark = pytest.mark.slow


def test_each_gpu_runs_one_cell_at_a_time_even_from_two_folders(project, driver, tmp_path):
    other = Project(tmp_path / "other")
    for each in (project, other):
        each.fake_gpus(driver, {"watts": 200}, {"watts": 300, "reasons": 0x4})
        each.env["TRAIL"] = str(tmp_path / "trail")
        each.config["measure"] = QUICK | {"min_steps": 400}  # long enough for two cards' cells to meet
    running = other.start(other.command())
    project.run("--resources", "mem_mb=1000")
    other.finish(running)
    overlaps = project.overlapping()
    assert overlaps and all(ours != theirs for ours, theirs in overlaps)

    records = pl.concat([project.table("records"), other.table("records")])
    watts = (records["step_j"] / records["wall_ms"] * 1e3).round(6)
    # Each width stays on one card, so the ratio of joules is that of times whichever card it was.
    assert project.table()["energy_ratio"].to_list() == pytest.approx(project.table()["cost_ratio"].to_list())
    assert set(zip(watts, records["throttle_reasons"], strict=True)) == {(200, ""), (300, "power cap")}
    assert records["idle_w"].drop_nulls().to_list() == watts.filter(records["idle_w"].is_not_null()).to_list()
    assert records.select("temperature_c", "sm_clock_mhz", "peak_memory_mib").unique().rows() == [
        (50, 1500, 1024)
    ]
    for row in project.table().iter_rows(named=True):
        assert row["draft_j"] / row["step_j"] == pytest.approx(row["draft_ms"] / row["wall_ms"])
        assert row["draft_j_source"] == ("time share" if row["k"] else None)


def test_the_meter_follows_cuda_visible_devices(project, driver):
    project.config |= {"widths": [1], "max_depth": 0}
    project.fake_gpus(driver, {"watts": 200}, {"watts": 300})
    project.env["CUDA_VISIBLE_DEVICES"] = "0"  # which is NVML's card 1
    project.run("results/s/records.parquet")
    assert {event["gpu"] for event in project.trail()} == {SECOND}
    assert project.table("records")["idle_w"].item() == 300


@pytest.mark.parametrize(
    "card", [{"pids": [1], "graphics": [1]}, {"pids": None, "use": None}], ids=["desktop", "jetson"]
)
def test_a_card_that_drives_a_desktop_or_shows_no_use_is_measured(project, driver, card):
    project.fake_gpus(driver, card)
    project.run(CELL)
    assert {event["gpu"] for event in project.trail()} == {FIRST}


def test_a_busy_card_is_passed_over(project, driver):
    project.fake_gpus(driver, {"pids": [1]}, {})
    project.run(CELL)
    assert {event["gpu"] for event in project.trail()} == {SECOND}


@pytest.mark.parametrize(
    ("cards", "env", "config", "message"),
    [
        ([{}], {"FAKE_CUPY": "missing"}, {}, "pip install cupy-cuda13x"),
        ([{"cuda": 12040}], {"FAKE_CUPY": "missing"}, {}, "pip install cupy-cuda12x"),
        ([{}, {"name": "Other"}], {}, {}, "the GPUs differ"),
        ([{"mig": [1, 1]}] * 2, {}, {"energy": "required"}, "MIG slice"),
        ([{"watts": None}], {}, {"energy": "required"}, "supports neither"),
        ([], {}, {"subjects": [STEPS | {"device": "CUDA"}]}, "needs 1 NVIDIA GPU"),
    ],
)
def test_an_unusable_gpu_stops_the_sweep_before_any_cell(project, driver, cards, env, config, message):
    project.fake_gpus(driver, *cards)
    project.env |= env
    project.config |= config
    assert message in project.fail()
    assert not project.trail()


def test_a_step_that_leaves_the_gpu_idle_is_refused(project, driver):
    project.fake_gpus(driver, {})
    project.env["FAKE_NO_CONTEXT"] = "1"
    assert "did not use the GPU" in project.fail(CELL)


def test_a_card_that_stays_hot_fails_its_cells_in_one_message(project, driver):
    project.config["measure"] = QUICK | {"patience_seconds": 1.5}
    project.fake_gpus(driver, {"reasons": 0x40})
    output = project.fail()
    assert output.count("will be tried again") == output.count("error:") == 1
    assert "s: 4 cells were not measured" in output and "heat" in output and not (project / CELL).exists()
    project.fake_gpus(driver, {})
    project.mend(output)
    assert len(project.table()) == 4


def test_a_window_that_another_process_entered_is_taken_again(project, driver):
    project.config["measure"] = QUICK | {"min_steps": 800}
    project.fake_gpus(driver, {})
    running = project.start(project.command(CELL))
    wait_for(lambda: len(project.trail()) > 20)
    project.fake_gpus(driver, {"pids": [1]})
    log = project / "logs/s/measure1.log"
    wait_for(lambda: "another process used" in log.read_text())
    project.fake_gpus(driver, {})
    assert "will be tried again" in project.finish(running)


def test_instruments_that_disagree_refuse_the_table_until_one_is_named(project, driver):
    project.config |= {"widths": [1], "max_depth": 0}
    project.fake_gpus(driver, {"watts": 200, "counter_w": 120})
    assert "instruments that disagree" in project.fail()
    project.take_measured()
    project.config["energy_instrument"] = "power"
    project.run("results/s/cost_table.csv")
    assert not project.take_measured()
    assert project.table().select(pl.col("step_j") / pl.col("wall_ms")).item() == pytest.approx(0.2)


def test_without_the_counter_instant_power_is_used_and_said(project, driver):
    project.config |= {"widths": [1], "max_depth": 0}
    project.fake_gpus(driver, {"counter_w": None})
    assert "does not support the energy counter" in project.run()
    assert project.table("records").select("counter_j", pl.col("step_j") == pl.col("power_j")).row(0) == (
        None,
        True,
    )


def test_a_rerun_is_refused_once_the_driver_has_changed(project, driver):
    project.config |= {"max_depth": 0, "energy": "off"}
    project.fake_gpus(driver, {})
    project.run("results/s/records.parquet")
    project.fake_gpus(driver, {"driver": "590.0"})
    output = project.fail("-f", CELL)
    assert "driver ('590.0', not '580.1')" in output
    project.take_measured()
    project.mend(output)
    assert project.take_measured() == [(1, 0), (2, 0)]


def test_a_job_that_waits_for_the_cpu_holds_no_gpu(project, driver):
    project.fake_gpus(driver, {})
    script = "from speccost.devices.leases import *\nprint(flush=True)\nwith lease_gpus(1) as held: print(held.gpus)"
    with hold_cpu(alone=True):
        waiting = project.start([sys.executable, "-c", script])
        waiting.stdout.readline()
        time.sleep(0.5)
        with hold_if_free(FIRST) as lock:
            assert lock is not None and waiting.poll() is None
    assert FIRST in project.finish(waiting)


def sweep_the_shipped_config(project, driver, card, prefill=False, **keys):
    """Its windows are cut short, since the stand-in's times mean nothing."""
    project.fake_gpus(driver, card)
    project.config = yaml.safe_load((ROOT / "config/gpu.yaml").read_text()) | {"energy": "off"} | keys
    project.config["measure"] = QUICK | {"min_steps": 2, "max_seconds": 0.001, "prefill": prefill}
    return project.run(), project.table(subject="llama-8b")


@pytest.mark.parametrize("card", [RTX_4090, H100], ids=["24-gb", "80-gb"])
def test_the_shipped_config_fits(project, driver, card):
    output, table = sweep_the_shipped_config(project, driver, card, prefill=card is RTX_4090)
    assert table["status"].to_list() == ["measured"] * 35 and card["name"] in output
    peaks = project.table("records", "llama-8b").filter(k=4).sort("n")["peak_memory_mib"]
    # The weights of both models take 17,674 MiB, and the caches of 64 sequences 5,170.
    assert peaks.is_sorted() and 17_674 < peaks[0] < 20_000 and peaks[-1] > 17_674 + 5_170


def test_a_cell_whose_graph_does_not_fit_is_infeasible_and_the_rest_are_measured(project, driver):
    card = H100 | {"fails_above_mib": {"graph": 22_000}}
    output, table = sweep_the_shipped_config(project, driver, card, widths=[1, 64], max_depth=1)
    assert table["status"].to_list() == ["measured", "measured", "measured", "infeasible"]
    assert "Infeasible at batch size 64 from k=1: out of memory: CUDA found no room" in " ".join(
        output.split()
    )


def test_a_card_that_cannot_hold_the_model_is_not_told_to_run_it(project, driver):
    card = {"name": "NVIDIA GeForce RTX 3060", "memory_mib": 12_288, "capability": [8, 6]}
    output, table = sweep_the_shipped_config(project, driver, card, widths=[1], max_depth=1)
    assert set(table["status"]) == {"infeasible"}
    assert "No option can serve" in output and "Run " not in output
