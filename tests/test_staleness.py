"""Nothing stale passes, and nothing finished is lost: through the real commands."""

import json
import os
import shutil
import signal

import pytest
from support.project import QUICK, ROOT, STEPS, Project, wait_for

from speccost.core.record import read_cell

GRID = [(1, 0), (1, 1), (2, 0), (2, 1)]
TABLE, CELL = "results/s/cost_table.csv", "results/s/cells/n1_k1_r1.parquet"


def cells(project):
    return {file.stem: file.read_bytes() for file in (project / "results/s/cells").iterdir()}


def interrupt(project, *arguments):
    """Ctrl-C while n=2 k=1 hangs in its first visit."""
    (project / "hang_n2_k1").touch()
    project.take_measured()
    run = project.start(project.command(*arguments))
    wait_for(lambda: any((event["n"], event["k"]) == (2, 1) for event in project.trail()))
    os.killpg(run.pid, signal.SIGINT)
    project.finish(run, succeeds=False)
    (project / "hang_n2_k1").unlink()


@pytest.mark.slow
def test_measuring_everything_again_goes_on_after_ctrl_c(project):
    project.run(TABLE)
    before, table = cells(project), project.table()
    interrupt(project, "-R", "measure")
    assert cells(project) == before and not (project / TABLE).exists()
    assert "Measuring everything again has not finished" in project.report()
    assert (
        project.table().equals(table)
        and "has not finished" in (project / "results/s/export/README.md").read_text()
    )
    project.run(TABLE)
    assert all(content != before[name] for name, content in cells(project).items())
    assert not project.table().equals(table)


@pytest.mark.slow
def test_cells_left_out_of_measuring_everything_again_are_stale(project):
    project.run(TABLE)
    project.config["widths"] = [1]
    project.run(TABLE, "-R", "measure")
    project.take_measured()
    project.config["widths"] = [1, 2]
    project.run(TABLE)
    assert project.take_measured() == GRID[2:]

    # The same where the two grids share no cell.
    project.config |= {"widths": [3], "max_depth": 0}
    project.run("results/s/records.parquet", "-R", "measure")
    project.config["widths"] = [1]
    assert "1 of 1 cells to measure" in project.run("-n")


@pytest.mark.slow
def test_a_finished_record_that_was_not_yet_put_in_place_is_kept(project):
    project.config["widths"] = [1]
    project.run("--until", "measure")
    assert not list(project.folder.glob("results/s/cells/*")) and "Recommendation" in project.report()
    table = project.table()
    project.take_measured()
    project.run(TABLE)
    assert not project.trail() and project.table().equals(table)


@pytest.mark.parametrize("copies_metadata", [False, True])
@pytest.mark.slow
def test_modification_times_decide_nothing(project, tmp_path, copies_metadata):
    project.run()
    derived = shutil.copytree(
        project / "results", tmp_path / "derived", ignore=shutil.ignore_patterns("cells")
    )
    (project / "slow_n1_k1").touch()
    project.run("-f", CELL)
    assert not (project / TABLE).exists() and (project / "results/s/outdated/cost_table.csv").exists()

    # The old tables come back, newer than the cells, as in a copy of a folder whose run was killed.
    copy = Project(tmp_path / "copy")
    for source, name in (
        (project / "results", "results"),
        (derived, "results"),
        (project / ".snakemake", ".snakemake"),
    ):
        if copies_metadata or name == "results":
            shutil.copytree(source, copy / name, copy_function=shutil.copy, dirs_exist_ok=True)
    page = (copy / "results/report.html").read_text()
    copy.run()
    assert copy.table()["wall_ms"][1] == pytest.approx(read_cell(project / CELL).result.wall_ms)
    assert copy.table("plan")["k"][0] == 0 and (copy / "results/report.html").read_text() != page
    assert not copy.trail()


@pytest.mark.slow
def test_old_trials_are_not_shown_against_a_new_plan(project):
    assert "Confirmation not run" in project.run("confirm")
    assert "Confirmation not run" in project.run()
    assert "Confirmation" not in project.run("-R", CELL)
    assert "Confirmation" not in (project / "results/report.html").read_text()


@pytest.mark.slow
def test_stored_cells_need_neither_their_gpu_nor_their_files(project, driver):
    project.config["subjects"] = [STEPS | {"device": "cuda"}]
    project.fake_gpus(driver, {})
    project.run()
    before, table = cells(project), project.table()
    project.fake_gpus(driver)
    for forced in (("-R", "measure"), ("-f", CELL), ("-F",)):
        assert "needs 1 NVIDIA GPU" in project.fail(*forced)
        assert cells(project) == before and project.table().equals(table)

    (project / "steps.py").unlink()
    project.config["widths"] = [1, 2, 4]
    project.fail()
    assert not (project / TABLE).exists()
    assert "2 of the configuration's 6 cells are left out" in project.report("--configfile", "my.yaml")
    assert project.table().equals(table)
    project.config["widths"] = [1, 2]
    project.run()
    assert cells(project) == before and project.table().equals(table)


@pytest.mark.slow
def test_acceptance_can_be_changed_without_the_model(project, pair):
    target = shutil.copytree(pair[0], project / "target")
    (project / "prompts.txt").write_text("One?\nTwo?\nThree?")
    subject = {"name": "s", "kind": "engine", "target": "target", "draft": pair[1], "context": 8}
    subject |= {"prompts": "prompts.txt", "acceptance_tokens": 20, "predict": "h200"}
    project.config |= {"subjects": [subject], "widths": [1]}
    project.run()
    traced, before = project.table(), cells(project)
    shutil.rmtree(target)
    subject["acceptance"] = 0.25
    project.run()
    assert project.table()["tokens_per_step"].to_list() == [1, 1.25] and len(project.table("roofline")) == 2
    del subject["acceptance"]
    project.run()
    assert project.table().equals(traced) and cells(project) == before

    # The report says what the cells were measured under, and not what the config now asks for.
    subject["context"] = 16
    project.fail()
    assert "subject.context (8, not 16)" in project.report("--configfile", "my.yaml")
    assert project.table().equals(traced) and len(project.table("roofline")) == 2


@pytest.mark.slow
def test_the_report_command_needs_only_the_cells(project):
    shutil.copytree(ROOT / "tests/data/gb10", project / "runs")
    project.config["subjects"] = [STEPS, {"name": "gb10", "kind": "records", "files": "runs/*.json"}]
    project.run()
    tables = [project.table(subject=name) for name in ("s", "gb10")]
    shutil.rmtree(project / "runs")
    for path in (*project.folder.glob("results/*/*"), project / "results/report.html"):
        if path.name != "cells":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for arguments in ((), ("--configfile", "my.yaml")):
        assert "The subjects, with the best first" in project.report(*arguments)
        assert all(
            project.table(subject=name).equals(table)
            for name, table in zip(("s", "gb10"), tables, strict=True)
        )
    assert project.table("plan", "gb10")["k"].to_list() == [3, 2, 1, 1]


def test_a_file_edited_during_a_run_is_refused(project):
    with (project / "steps.py").open("a") as factory:
        factory.write("\nwith open('steps.py', 'a') as own:\n    own.write('#')\n")
    assert "a file changed during the run" in project.fail(CELL)


def test_braces_stay_text_and_many_files_fit(project):
    run = json.loads((ROOT / "tests/data/gb10/k0.json").read_text())
    run["frame"]["metrics"] = {key: x for key, x in run["frame"]["metrics"].items() if key[:2] in ("k", "n1")}
    (folder := project / f"${{HOME}} {{n}} {'x' * 200}").mkdir()
    files = [folder / f"{index}.json" for index in range(1800)]
    for index, file in enumerate(files):
        file.write_text(json.dumps(run | {"run_id": str(index + 1), "recorded_at": index}))
    project.config["subjects"] = [{"name": "s", "kind": "records", "files": list(map(str, files))}]
    project.run("results/s/cells/n1_k0_r1800.parquet")
    assert read_cell(project / "results/s/cells/n1_k0_r1800.parquet").run["file"] == str(files[-1])


@pytest.mark.slow
def test_a_change_to_the_engines_kernels_makes_its_cells_stale(project, pair, tmp_path):
    package = shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("*.nb?"))
    subject = {"name": "s", "kind": "engine", "target": pair[0], "weights": "random", "context": 8}
    project.config |= {"subjects": [subject], "widths": [1], "max_depth": 0, "measure": QUICK}
    project.run(TABLE)
    project.env["PYTHONPATH"] = str(package)
    assert "0 of 1 cells to measure" in project.run("-n")
    with (package / "speccost/engine/cuda/product.cu").open("a") as kernel:
        kernel.write("#define FASTER 1\n")
    assert "1 of 1 cells to measure" in project.run("-n")
