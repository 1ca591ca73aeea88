"""Installation, the speccost command, stored results, the docs' examples and the GPU check."""

import re
import shutil
import subprocess
import sys
import venv

import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal
from support import eagle, models
from support.project import QUICK, ROOT, STEPS

from speccost import MeasuredModel
from speccost.core.record import read_cell
from speccost.core.store import FORMAT_VERSION, Stamp, read_table, write_table

STORED = ROOT / "tests/data/format-1"


def call(*command, cwd=None, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def speccost(*arguments, **options):
    return call(shutil.which("speccost", path=f"{sys.prefix}/bin"), *arguments, **options)


@pytest.mark.hub
@pytest.mark.slow
def test_the_wheel_runs_in_any_folder(project, tmp_path):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # the wheel is built from the sdist
    home = tmp_path / "an env"
    venv.create(home, with_pip=True)
    (wheel,) = tmp_path.glob("*.whl")
    call(home / "bin/python", "-m", "pip", "install", "--constraint", ROOT / "pins.txt", f"{wheel}[slurm]")
    program, here = home / "bin/speccost", {"cwd": project.folder}

    assert "smollm2: 16 of 16 cells" in call(program, "-n", **here)
    call(program, "init", **here)
    assert "File exists" in call(program, "init", status=2, **here)
    assert "smollm2: 16 of 16 cells" in call(
        program, "-n", "--configfile", "speccost.yaml", "--profile", "profiles/slurm", **here
    )
    assert "CPU energy meter" in call(program, "doctor", **here)

    shape = {
        "name": "shape",
        "kind": "engine",
        "target": "llama-3.1-8b",
        "weights": "random",
        "context": 99_999,
    }
    project.config["subjects"] = [
        STEPS | {"device": "cpu"},
        shape | {"widths": 512, "max_depth": 0, "device": "cpu"},
    ]
    project.command()
    (project / "fail_n2_k1").touch()
    output = call(program, "--cores", "8", "--configfile", "my.yaml", status=1, **here)
    assert "again: speccost --cores 1 -f results/s/cells/n2_k1_r1.parquet --configfile my.yaml\n" in output
    (project / "fail_n2_k1").unlink()
    output = call(program, "--cores", "8", "--configfile", "my.yaml", **here)
    assert str(ROOT / "src") not in output and (project / "results/report.html").exists()


@pytest.mark.slow
def test_the_workflow_as_a_module(project):
    (block,) = re.findall(r"```snakemake\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)
    (project / "Snakefile").write_text(block)
    project.config = {"speccost": project.config | {"widths": [1]}, "other": 1}
    assert "Recommendation" in project.run("--snakefile", str(project / "Snakefile"))
    assert project.take_measured() == [(1, 0), (1, 1)]
    # Without the shipped profile, Snakemake's own rerun triggers apply. They measure nothing.
    project.config["speccost"]["plan"] = {"min_gain": 0.9}
    project.run("--snakefile", str(project / "Snakefile"))
    assert project.take_measured() == [] and project.table("plan")["k"].item() == 0


@pytest.mark.parametrize("arguments", [(), ("--configfile", "my.yaml")])
@pytest.mark.parametrize("version", ["1", "2"])
def test_every_format_opens_whole(project, version, arguments):
    stored = ROOT / f"tests/data/format-{version}"
    shutil.copytree(stored / "results", project / "results")
    project.config = yaml.safe_load((stored / "config.yaml").read_text())
    name = project.config["subjects"][0]["name"]
    files = list((project / "results").rglob("*.parquet"))
    assert all(read_table(file)[1].digest for file in files)
    cells = {file: file.read_bytes() for file in files if file.parent.name == "cells"}
    assert len(cells) == 4 and all(read_cell(file).result.wall_ms > 0 for file in cells)
    model = MeasuredModel.load(project / f"results/{name}/cost_table.parquet")
    assert model.cost(1, 0).latency == project.table(subject=name)["wall_ms"][0]

    # Today's code rebuilds the same tables from the stored cells, and measures nothing.
    assert ("method 1" in project.report(*arguments)) == (version == "1")
    for table in ("records", "cost_table", "distributions", "phases", "plan", "roofline"):
        before = pl.read_parquet(stored / f"results/{name}/{table}.parquet")
        # The plan's intervals were symmetric in format 1, and are now symmetric in the logarithm.
        tolerance = 1e-2 if (version, table) == ("1", "plan") else 1e-9
        assert_frame_equal(project.table(table, name).select(before.columns), before, rel_tol=tolerance)
    assert all(file.read_bytes() == content for file, content in cells.items())
    assert "0 cells differ" in speccost("compare", stored, project.folder, "--check")


def test_a_run_that_cannot_measure_format_1_again_loses_none_of_it(project):
    shutil.copytree(STORED / "results", project / "results")
    project.config = yaml.safe_load((STORED / "config.yaml").read_text())
    assert "needs 1 NVIDIA GPU" in project.fail()
    project.report()
    assert project.table("plan", "llama-8b")["k"].to_list() == [1, 1]
    assert len(project.table("roofline", "llama-8b")) == 4


def test_compare_goes_by_folder_and_needs_a_shared_subject(tmp_path):
    results = shutil.copytree(STORED / "results", tmp_path / "b")
    shutil.copytree(results / "llama-8b", results / "llama-8b.old")
    table, stamp = read_table(changed := results / "llama-8b/cost_table.parquet")
    write_table(changed, pl.DataFrame(table).with_columns(pl.col("^wall_ms.*$") * 4).to_arrow(), stamp)
    output = speccost("compare", STORED, results, "--check", status=1)
    assert "4 cells differ" in output and "llama-8b.old is only in B" in output
    shutil.copytree(results, tmp_path / "project/results")
    shutil.copytree(results / "llama-8b.old", tmp_path / "project/llama-8b")
    assert "4 cells differ" in speccost("compare", STORED, tmp_path / "project", "--check", status=1)
    shutil.rmtree(results / "llama-8b")
    assert "no subject is in both" in speccost("compare", STORED, results, "--check", status=2)
    speccost("compare", STORED / "results/llama-8b", results / "llama-8b.old", "--check")


def test_compare_marks_what_differs_by_more_than_the_noise(tmp_path, monkeypatch):
    changed = shutil.copytree(STORED / "results", tmp_path / "b") / "llama-8b/cost_table.parquet"
    assert "0 cells differ" in speccost("compare", STORED, tmp_path / "b", "--check")
    table, (digest, provenance) = read_table(changed)
    slower = pl.DataFrame(table).with_columns(
        pl.col("wall_ms", "wall_ms_high") * pl.Series([1.05, 1.002, 1, 1])
    )
    provenance["setup"]["driver"] = "999"
    write_table(changed, slower.head(3).to_arrow(), Stamp(digest, provenance))
    output = speccost("compare", STORED, changed.parent, "--check", status=1)
    assert all(text in output for text in ("2 cells differ", "+5.0%", "measured to absent", "driver ('999'"))
    speccost("compare", STORED, changed.parent)
    assert "there is no cost_table" in speccost("compare", STORED, tmp_path / "absent", status=2)
    monkeypatch.setattr("speccost.core.store.FORMAT_VERSION", FORMAT_VERSION + 1)
    write_table(changed, table, Stamp(digest, provenance))
    assert "upgrade speccost" in speccost("compare", STORED, changed.parent, status=2)


def test_the_docs_python_examples_run(project, monkeypatch):
    shutil.copytree(STORED / "results", project / "results")
    monkeypatch.chdir(project.folder)
    *examples, factory = (
        block
        for page in ("docs/api.md", "config/README.md")
        for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    )
    assert len(examples) >= 3
    for example in examples:
        exec(example, {})
    (project / "steps.py").write_text(factory)
    project.run("results/s/cost_table.csv")
    assert project.table()["draft_ms"][1] > 0


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu(tmp_path, pair):
    subject = {"name": "tiny", "kind": "engine", "target": pair[0], "draft": pair[0], "weights": "random"}
    config = {
        "subjects": [subject | {"device": "cpu", "context": 16}],
        "widths": [1],
        "max_depth": 1,
        "measure": QUICK,
    }
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(config))
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 8, "intermediate_size": 32}
    mixtral = models.save(models.build("mixtral", **sizes), tmp_path / "mixtral")
    head = eagle.save(eagle.random_head(eagle.target()), tmp_path / "head")
    other = config["subjects"][0] | {"target": mixtral, "draft": head, "threads": 1, "hardware": "h100"}
    other["acceptance"] = {"mean_length": 2, "depth": 3}
    (tmp_path / "shapes.yaml").write_text(
        yaml.safe_dump(config | {"subjects": [other, other | {"name": "b"}]})
    )
    options = ["--config", tmp_path / "tiny.yaml", "--shapes", tmp_path / "shapes.yaml"]
    output = call(ROOT / "scripts/check-gpu", tmp_path / "out", *options)
    wanted = (
        "The CPU, not a GPU",
        "Two sweeps",
        "eager transformers",
        "torch.compile",
        "vLLM's fit",
        "paper's",
    )
    assert all(text in output for text in (*wanted, "fastest mode"))
    assert len(list((tmp_path / "out").iterdir())) <= 12
