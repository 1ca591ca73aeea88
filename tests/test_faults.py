"""Crashes through the real command: finished cells survive, and the next run finishes the job."""

import os
import shutil
import signal
import subprocess

import polars as pl
import pytest
from support.chaos import kill_and_recover
from support.project import QUICK, wait_for

TABLE, CELL = "results/s/cost_table.csv", "results/s/cells/n1_k0_r1.parquet"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_kill_at_a_random_moment(project, seed):
    kill_and_recover(project, seed)


@pytest.mark.slow
def test_ctrl_c_and_a_second_run_in_the_same_folder(project):
    project.run(CELL)
    project.take_measured()
    (project / "hang").touch()
    first = project.start(project.command(TABLE))
    wait_for(project.trail)
    assert "another run is using" in project.fail(TABLE)
    os.killpg(first.pid, signal.SIGINT)
    project.finish(first, succeeds=False)
    (project / "hang").unlink()
    project.take_measured()
    project.run(TABLE)
    assert project.take_measured() == [(1, 1), (2, 0), (2, 1)]


def test_a_hung_step_times_out_and_shows_where(project):
    project.config["measure"] = QUICK | {"timeout_seconds": 0.5}
    (project / "hang").touch()
    output = project.fail(CELL)
    assert "timed out" in output and "measure.timeout_seconds" in output and "Thread" not in output
    (stack,) = (project / "logs/s").glob("*.hung.log")
    assert str(stack) in output and "steps.py" in stack.read_text()
    assert not (project / CELL).exists()


@pytest.mark.slow
def test_damaged_foreign_and_copied_cells_are_all_named(project):
    project.run(TABLE)
    project.take_measured()
    cells = project / "results/s/cells"
    os.truncate(cells / "n1_k0_r1.parquet", 900)
    pl.DataFrame({"n": [1]}).write_parquet(cells / "n1_k1_r1.parquet")
    shutil.copy(cells / "n2_k0_r1.parquet", cells / "n2_k1_r1.parquet")
    shutil.rmtree(project / ".snakemake")
    output = project.fail()
    assert all(cause in output for cause in ("is damaged", "not written by speccost", "given twice"))
    assert not (project / TABLE).exists()
    project.mend(output)
    project.run(TABLE)
    assert project.take_measured() == [(1, 0), (1, 1), (2, 1)]

    (project / "results/s/cost_table.parquet").write_text("not a table")
    project.run(TABLE)
    assert len(project.table()) == 4 and project.take_measured() == []


@pytest.mark.slow
def test_a_full_disk(project):
    (results := project / "results").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", results], capture_output=True
    ).returncode:
        pytest.skip("this user cannot mount a small disk")
    try:
        project.run(CELL)
        finished = (project / CELL).read_bytes()
        with (results / "ballast").open("wb", buffering=0) as ballast:
            ballast.write(bytes(1 << 20))
        assert "No space left on device" in project.fail(TABLE)
        assert [file.name for file in (results / "s/cells").iterdir()] == ["n1_k0_r1.parquet"]
        (results / "ballast").unlink()
        project.run(TABLE)
        assert (project / CELL).read_bytes() == finished and len(project.table()) == 4
    finally:
        subprocess.run(["umount", "--lazy", results], check=True)
