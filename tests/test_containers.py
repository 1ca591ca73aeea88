"""Servers under real Docker: scripts/with-docker python -m pytest --all tests/test_containers.py"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from support.project import ROOT, wait_for
from support.servers import STAND_IN, VLLM, free_port, needs, subject_of

from speccost.core.children import start_kept
from speccost.core.record import read_cell
from speccost.subjects.server.container import launcher_of
from speccost.subjects.server.launcher import Leased

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "SPECCOST_TEST_DOCKER" not in os.environ, reason="no Docker: run under scripts/with-docker"
    ),
]
CELL = "results/s/cells/n1_k0_r1.parquet"


def docker(*words):
    return subprocess.check_output(["docker", *words], text=True)


def containers():
    return docker("ps", "--all", "--quiet").split()


@pytest.fixture(scope="module", autouse=True)
def image():
    """It is empty, and borrows this machine's programs through mounts."""
    subprocess.run(["docker", "import", "-", "empty"], input=bytes(10240), check=True, capture_output=True)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    if left := containers():
        docker("rm", "--force", *left)
    assert not left


def docker_run(project, *options):
    folders = {
        "/usr",
        "/bin",
        "/lib",
        "/lib64",
        "/etc/passwd",
        sys.base_prefix,
        ROOT,
        (ROOT / ".venv").resolve(),
    }
    mounts = [f"--volume={each}:{each}:ro" for each in sorted(map(str, folders)) if os.path.lexists(each)]
    own = [
        "-v",
        f"{project.folder}:/run/here",
        "-w",
        "/run/here",
        "-e",
        "HOME=/dev/shm",
        "-e",
        "TMPDIR=/dev/shm",
    ]
    return ["docker", "run", *options, *mounts, *own, "empty"]


@pytest.mark.parametrize("victim", ["ctrl-c", "snakemake", "worker", "keeper", "client"])
def test_no_container_outlives_its_run(project, victim):
    """The stand-in ignores SIGTERM there, as any first process does that has no handler."""
    subject_of(project, "metrale", [*docker_run(project, "-d"), *STAND_IN, "metrale", "--base-ms", "500"])
    project.config["max_depth"] = 0
    run = project.start(project.command())
    wait_for((project / "prompts_seen").exists)
    (client,) = (each for each in project.processes() if each.cmdline()[:2] == ["docker", "run"])
    (container,) = containers()
    if victim == "ctrl-c":
        os.killpg(run.pid, signal.SIGINT)
    else:
        {"snakemake": run, "worker": client.parent().parent(), "keeper": client.parent(), "client": client}[
            victim
        ].kill()
    wait_for(lambda: container not in containers())
    os.killpg(run.pid, signal.SIGKILL)
    run.communicate()
    wait_for(lambda: not project.processes())


def test_a_server_that_fails_leaves_its_error_and_no_container(project):
    subject_of(project, "metrale", [*docker_run(project), *STAND_IN, "metrale", "--no-such-flag"])
    project.config |= {"widths": [1], "max_depth": 0}
    assert "unrecognized arguments: --no-such-flag" in project.fail()


def test_docker_reads_the_options_as_speccost_does(project):
    for name, takes in re.findall(r"^ +(?:-\w, )?(--[\w-]+)( \S+)?  ", docker("run", "--help"), re.M):
        launcher = launcher_of(["docker", "run", name, *["value"] * bool(takes), "image", "argument"])
        assert launcher.arguments == ["argument"], name
    leased = Leased(["GPU-a", "GPU-b"], ["2", "3"])
    command = launcher_of(["docker", "run", "--gpus", "all", "empty", "true"]).command(
        ["true"], 1234, leased, []
    )
    (made,) = json.loads(docker("inspect", docker("create", *command.words[2:]).strip()))
    subprocess.run(command.removal, check=True)
    assert [each["DeviceIDs"] for each in made["HostConfig"]["DeviceRequests"]] == [["GPU-a", "GPU-b"]]


def answers(port, path):
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}{path}", timeout=5
        ),
    ):
        return True
    return False


@needs("vllm")
def test_a_pasted_line_is_measured_in_private_and_its_serve_sh_starts(project):
    port = free_port()
    line = shlex.join(
        [*docker_run(project, "--rm", "-p", f"{port}:8000"), VLLM, "--host", "0.0.0.0", "--port", "8000"]
    )
    subject_of(project, "vllm", line.replace(" --", " \\\n  --"))
    project.config |= {"widths": [1], "max_depth": 0}
    run = project.start(project.command())
    (found,) = json.loads(docker("inspect", *wait_for(containers)))
    ((published,),) = found["HostConfig"]["PortBindings"].values()
    assert published["HostIp"] == "127.0.0.1" and int(published["HostPort"]) != port
    key = dict(each.split("=", 1) for each in found["Config"]["Env"])["VLLM_API_KEY"]
    wait_for(lambda: answers(published["HostPort"], "/health"), 400)
    assert not answers(published["HostPort"], "/v1/models")
    assert not any(key in " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    project.finish(run)
    assert not containers() and project.table()["wall_ms"].item() >= 20
    # That is vLLM's memory, and not that of the process which measures it.
    assert read_cell(project / CELL).result.telemetry.peak_memory_mib > 500

    with (
        (project / "serve.log").open("wb") as log,
        start_kept([project / "results/s/export/serve.sh"], output=log),
    ):
        wait_for(lambda: answers(port, "/v1/models"), 400)
    wait_for(lambda: not containers())
