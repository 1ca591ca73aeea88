"""The real snakemake command, on a python subject."""

import math
import shutil

import polars as pl
import pyarrow.parquet as pq
import pytest
from support.project import QUICK, STEPS, Project

GRID = [(1, 0), (1, 1), (2, 0), (2, 1)]
TABLE = "results/s/cost_table.csv"


def test_a_sweep_writes_every_file_and_reruns_only_what_changed(project):
    assert "4 of 4 cells to measure, roughly" in project.run("-n")
    output = project.run()
    assert project.take_measured() == GRID
    assert "[12/12]" in output and "the cost of one step" in output and "Recommendation" in output
    table = project.table()
    assert table.select("n", "k").rows() == GRID
    assert table["tokens_per_step"].to_list() == [1, 2, 1, 2]
    assert table.equals(pl.read_csv(project / TABLE, schema=table.schema))
    for file in (project / "results").rglob("*.parquet"):
        assert {b"speccost.format_version", b"speccost.provenance"} <= pq.read_metadata(file).metadata.keys()

    # Everything can be recomputed from the raw samples.
    samples = project.table("cells/n2_k1_r1")
    steps = samples.filter(stage="step")["ms"]
    own, drafts, plain = (
        samples.filter(stage=stage).group_by("visit").agg(pl.col("ms").mean()).sort("visit")["ms"]
        for stage in ("step", "draft", "k=0 step")
    )
    row = table.row(3, named=True)
    assert (row["wall_ms"], row["draft_ms"]) == pytest.approx((own.mean(), drafts.mean()))
    assert row["speedup"] == pytest.approx(2 * math.exp((plain / own).log().mean())) and len(own) == 3
    assert row["speedup_low"] < row["speedup"] < row["speedup_high"]
    assert row["verify_ms"] == pytest.approx(row["wall_ms"] - row["draft_ms"])
    assert row["wall_ms_low"] <= row["wall_ms"] <= row["wall_ms_high"]
    spread = project.table("distributions").filter(n=2, k=1, stage="step").row(0, named=True)
    assert spread["p95_ms"] == steps.sort()[math.ceil(len(steps) * 0.95) - 1]
    phases = project.table("phases").row(3, named=True)
    assert phases["residual_ms"] == pytest.approx(
        phases["wall_ms"] - phases["draft_ms"] - phases["verify_ms"]
    )
    assert phases["accept_ms"] is None

    written = (project / TABLE).stat().st_mtime_ns
    assert "Recommendation" in project.run()
    assert (project / TABLE).stat().st_mtime_ns == written

    project.config["plan"] = {"min_gain": 0.9}
    project.run()
    assert project.table("plan")["k"].to_list() == [0, 0]
    assert not (project / "results/s/export/vllm.json").exists()
    assert project.take_measured() == []

    project.config["widths"] = [4, 1]
    project.run(TABLE)
    assert project.take_measured() == [(4, 0), (4, 1)]
    assert project.table()["n"].to_list() == [1, 1, 4, 4]

    project.run("-f", "results/s/cells/n4_k1_r1.parquet")
    assert project.take_measured() == [(4, 1)]


@pytest.mark.slow
def test_a_failed_cell_stops_no_other_and_is_the_only_one_rerun(project):
    for flag in ("fail_n1_k1", "ended_n2_k1"):
        (project / flag).touch()
    output = project.fail()
    assert project.take_measured() == GRID
    assert "the cable is loose" in output and "cell n=2 k=1 is vacuous: a stream ended" in output
    assert "the cable is loose" in (project / "logs/s/cells/n1_k1_r1.log").read_text()
    assert sorted(file.stem for file in (project / "results/s/cells").iterdir()) == ["n1_k0_r1", "n2_k0_r1"]
    assert not (project / TABLE).exists()

    for flag in ("fail_n1_k1", "ended_n2_k1"):
        (project / flag).unlink()
    project.mend(output)
    first = project.take_measured()
    project.run()
    assert len(first) == 1 and sorted(first + project.take_measured()) == [(1, 1), (2, 1)]

    # A forced rerun that fails loses neither the record nor the table that was made from it.
    (project / "exit").touch()
    record, table = (cell := project / "results/s/cells/n1_k0_r1.parquet").read_bytes(), project.table()
    project.fail("-R", "results/s/cells/n1_k0_r1.parquet")
    assert cell.read_bytes() == record and project.table().equals(table)


def test_a_crashed_process_or_reference_fails_only_the_cells_that_need_it(project):
    project.config["widths"] = [1, 2, 3]
    for flag in ("segfault_n1_k1", "fail_n2_k0"):
        (project / flag).touch()
    output = project.fail()
    assert "n=1 k=1 crashed: its process ended by signal 11" in output and "in its k=0 reference" in output
    assert sorted(file.stem for file in (project / "results/s/cells").iterdir()) == [
        "n1_k0_r1",
        "n3_k0_r1",
        "n3_k1_r1",
    ]


@pytest.mark.slow
def test_a_changed_setting_measures_again_and_changing_it_back_does_not(project):
    project.config["widths"] = [1]
    project.run(TABLE)
    original = project.table()
    project.take_measured()
    shutil.rmtree(project / ".snakemake")
    project.config["measure"] = QUICK | {"min_steps": 30}
    project.run(TABLE)
    assert project.take_measured() == GRID[:2]
    assert project.table("records")["steps"].min() >= 30

    project.config["measure"] = QUICK
    assert project.run(TABLE).count("(restored)") == 2
    assert project.take_measured() == [] and project.table().equals(original)

    with (project / "steps.py").open("a") as factory:
        factory.write("# edited\n")
    project.run(TABLE)
    assert project.take_measured() == GRID[:2]


@pytest.mark.slow
def test_a_cell_that_does_not_fit_is_a_result(project):
    (project / "huge_n2_k1").touch()
    project.config["repeats"] = 2
    assert "Infeasible at batch size 2 from k=1: out of memory: too wide" in project.run()
    row = project.table().row(3, named=True)
    assert (row["status"], row["wall_ms"], row["verify_ms"]) == ("infeasible", math.inf, math.inf)
    assert project.table("plan")["k"][1] == 0
    assert project.table()["wall_ms"][0] == pytest.approx(project.table("records")["wall_ms"][:2].mean())


@pytest.mark.slow
def test_cpu_measurements_run_alone_even_from_two_folders(project, tmp_path):
    other = Project(tmp_path / "other")
    for each in (project, other):
        each.env["TRAIL"] = str(tmp_path / "trail")
        each.config["measure"] = QUICK | {"min_steps": 60}
    running = other.start(other.command(TABLE, "--set-threads", "measure=1"))
    project.run(TABLE, "--resources", "mem_mb=100")
    other.finish(running)
    assert len({event["pid"] for event in project.trail()}) == 6
    assert project.overlapping() == []


@pytest.mark.slow
def test_a_pruned_search_skips_cells_and_a_full_one_adds_only_those(project):
    project.config |= {"max_depth": 3, "search": "pruned", "plan": {"budget": 2}}
    (project / "huge_n2_k1").touch()
    project.run()
    assert project.take_measured() == [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1)]
    remarks = pl.read_ndjson(project / "results/s/remarks.jsonl")
    assert remarks["reason"][2:].to_list() == [
        "budget-exhausted",
        "infeasible",
        "not-contiguous",
        "not-contiguous",
    ]
    assert remarks["budget_left"].to_list() == [1, 0, 0, 1, 1, 1]
    assert project.table().filter(status="skipped")["wall_ms"].to_list() == [None] * 3

    del project.config["search"], project.config["plan"]
    project.run(TABLE)
    assert project.take_measured() == [(1, 3), (2, 2), (2, 3)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"widhts": [1]}, "unknown key 'widhts'; the nearest is 'widths'"),
        ({"subjects": [STEPS | {"factory": "absent.py:make"}]}, "cannot read the factory"),
        ({"subjects": [STEPS | {"factory": "steps.py:other"}]}, "has no function other"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(project, config, message):
    project.config |= config
    assert message in project.fail()


@pytest.mark.slow
def test_a_config_as_windows_saves_it_with_widths_from_the_command_line(project):
    project.config = None
    text = "\ufeffSubjects:\n\n  - {Name: größe, Kind: Python, factory: 'steps.py:make', Device: CPU}\nenergy: off\n"
    (project / "my.yaml").write_bytes((text + f"measure: {QUICK}\n").replace("\n", "\r\n").encode())
    assert "Time only, with no joules: energy is off" in project.run(
        "--config", "widths=[2,1,2]", "max_depth=0"
    )
    assert project.table(subject="größe").select("n", "verify_j", "draft_j").rows() == [
        (1, None, None),
        (2, None, None),
    ]


def test_a_measurements_threads_come_from_the_config_and_not_from_cores(project):
    project.config["subjects"] = [STEPS | {"threads": 1}]
    project.run("results/s/cells/n1_k0_r1.parquet")
    assert {event["threads"] for event in project.trail()} == {1}
