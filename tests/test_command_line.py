"""What a user sees of the speccost command: progress, errors, help, waits and closed pipes."""

import getpass
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
import yaml
from support.project import ROOT, STEPS, wait_for

from speccost import __version__
from speccost.cli import COMMANDS
from speccost.cli.init import TEMPLATES, template
from speccost.devices.locks import hold, hold_cpu
from speccost.steps.request import Request
from speccost.subjects.config import parse_config
from speccost.timing.watchdog import STACK_VARIABLE

CELL = "results/s/cells/n1_k0_r1.parquet"
ONE_CELL = {"widths": [1], "max_depth": 0}


def start(project, *arguments, stdout=subprocess.PIPE):
    (project / "speccost.yaml").write_text(yaml.safe_dump(project.config))
    return subprocess.Popen(
        ["speccost", *arguments],
        cwd=project.folder,
        env=project.env,
        stdout=stdout,
        stderr=subprocess.STDOUT,
        text=True,
    )


def speccost(project, *arguments, succeeds=True):
    return project.finish(start(project, *arguments), succeeds).splitlines()


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def test_help_version_and_mistakes_start_nothing(project):
    assert speccost(project, "--version") == [f"speccost {__version__}"]
    listing = "\n".join(speccost(project, "--help"))
    for command in COMMANDS:
        assert f"speccost {command}" in listing
        assert speccost(project, command, "--help")[0].startswith(f"usage: speccost {command}")
    (line,) = speccost(project, "confrim", succeeds=False)
    assert "`speccost confirm`" in line
    (project / "date.yaml").write_text("export: {vllm: {day: 2024-13-01}}")
    (line,) = speccost(project, "--configfile", "date.yaml", succeeds=False)
    assert "put it in quotes" in line and not (project / "results").exists()


@pytest.mark.parametrize("flavor", [name for name in TEMPLATES if name != "prediction"])
def test_a_template_is_valid_also_with_what_its_comments_show(flavor):
    plain = parse_config(yaml.safe_load(template(flavor)))
    # Where a key is given twice, the later one wins: that of the comment.
    shown = parse_config(yaml.safe_load(re.sub(r"(?m)^( *)# ( *[a-z_]+:)", r"\1\2", template(flavor))))
    (subject,) = shown.subjects
    assert getattr(subject, "flavor", "engine") == flavor and not plain.load
    assert shown.load and subject.prompts and subject.sampling and len(shown.kinds()) > 1


def test_a_dry_run_is_short_and_checks_the_inputs(project):
    project.config["subjects"] = [STEPS | {"factory": f"{project / 'steps.py'}:make"}]
    lines = speccost(project, "-n", "--directory", "elsewhere", "--config", "widths=[1,2,3]")
    assert len(lines) == 3 and "speccost.yaml" in lines[0] and "6 of 6 cells" in lines[1]
    shape = {"name": "e", "target": "llama-3.2-1b", "weights": "random", "context": 200_000}
    project.config["subjects"] = [STEPS, shape | {"draft": "ngram"}]
    project.command()
    (project / "my.yaml").replace(project / "speccost.yaml")
    plain = [sys.executable, "-m", "snakemake", "-n", "--directory", project.folder]
    lines = project.finish(project.start(plain), succeeds=False).splitlines()
    assert len(lines) == 3 and "e: context 200000 and 1 drafts are past the limit" in lines[-1]


def test_a_run_names_whom_it_waits_for_and_ends_with_the_mend(project):
    project.config["widths"] = [1]
    (project / "fail_n1_k1").touch()
    with hold_cpu(alone=True):
        process = start(project)
        assert process.stdout.readline() == "Using speccost.yaml\n"
        waiting = process.stdout.readline()
    assert waiting.startswith(f"Waiting for the CPU, held by {getpass.getuser()}'s process {os.getpid()} ")
    assert waiting.endswith(f" in {os.path.realpath('.')}\n")
    lines = project.finish(process, succeeds=False).splitlines()
    assert re.fullmatch(r"\[1/6\] s n=1 k=0: .* ms", lines[1]) and len(lines) <= 10
    mend = "speccost --cores 1 -f results/s/cells/n1_k1_r1.parquet --configfile speccost.yaml"
    assert lines[-1] == f"Measure it again: {mend}"


def test_a_killed_job_is_not_hidden(project):
    project.config |= ONE_CELL
    (project / "hang").touch()
    process = start(project, CELL)
    wait_for(project.trail)
    psutil.Process(project.trail()[0]["pid"]).parent().parent().kill()
    output = project.finish(process, succeeds=False)
    assert "Error in rule measure" in output
    assert output.endswith(f"Run again: speccost --cores 1 {CELL} --configfile speccost.yaml\n")


def test_a_closed_pipe_loses_nothing(project, closed_pipe):
    project.config |= ONE_CELL
    assert start(project, CELL, stdout=closed_pipe).wait(120) == 0
    assert (project / CELL).exists() and not project.processes()
    assert "[3/3]" in (project / "logs/s/measure1.log").read_text()


@pytest.mark.slow
def test_importing_records_waits_for_nobody(project, closed_pipe):
    shutil.copytree(ROOT / "tests/data/gb10", project / "runs")
    export = {"vllm": yaml.safe_load("revision: 2024-01-31")}
    project.config = {"subjects": [{"name": "s", "files": ["runs/*.json"], "export": export}]}
    with hold_cpu(alone=True):
        lines = speccost(project)
        assert lines[1].startswith("[1/16]") and lines[-1].startswith("  Next: ")
        assert start(project, "report", stdout=closed_pipe).wait(120) == 0
    assert '"2024-01-31"' in (project / "results/s/export/vllm.json").read_text()


def test_a_read_only_folder(project):
    mount = 'mount --bind "$PWD" "$PWD" && mount -o remount,ro,bind "$PWD" && cd "$PWD" && exec "$@"'
    inside = ["env", "-C", project.folder, "unshare", "--mount", "sh", "-c", mount, "-"]
    if subprocess.run([*inside, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a folder read-only")
    output = project.finish(project.start([*inside, "speccost"]), succeeds=False)
    assert re.fullmatch(r"error: .*Read-only file system.*--directory", output.splitlines()[-1])


def test_a_job_that_a_watchdog_ended_says_so(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    Request(targets=["confirm"]).write()
    stack = project / "acceptance.log.stack"
    project.env[STACK_VARIABLE] = str(stack)
    hang = "from speccost.timing.watchdog import *\nwith Watchdog(0.1): time.sleep(60)"
    assert project.finish(project.start([sys.executable, "-c", hang]), succeeds=False) == ""
    ended = [
        "env",
        "-C",
        project.folder,
        sys.executable,
        "-m",
        "speccost.steps.ended",
        "1",
        "acceptance",
        stack,
    ]
    output = project.finish(project.start(ended), succeeds=False)
    assert "acceptance timed out" in output and "0.1 s (measure.timeout_seconds)" in output
    assert output.endswith("Run again: speccost confirm\n")
    assert project.finish(project.start(ended), succeeds=False) == ""


def test_the_holder_of_a_server_is_named_without_its_command_line(project):
    script = "from speccost.devices.locks import hold\nwith hold('server-a'): pass"
    with hold("server-a"):
        waiting = project.start(["env", "-C", project.folder, sys.executable, "-c", script])
        line = waiting.stdout.readline()
    assert f"process {os.getpid()} " in line and "pytest " not in line and project.finish(waiting) == ""
