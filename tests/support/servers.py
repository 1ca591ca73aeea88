"""The servers that tests launch or start by hand, and what the simulated model logged."""

import socket
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

from speccost.core.children import start_kept
from speccost.devices.device import Lease
from speccost.subjects.config import parse_config
from speccost.subjects.server.launch import launched
from speccost.subjects.server.line import read_line
from support.project import QUICK, ROOT, wait_for

STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
VLLM, SGLANG = (str(ROOT / "tests/servers" / name) for name in ("vllm-sim", "sglang-cpu"))
INSTALLED = ROOT / ".venv/servers"


def needs(name):
    is_missing = not (INSTALLED / f"{name}-installed").exists()
    return pytest.mark.skipif(is_missing, reason=f"{name} is not installed: scripts/install-server {name}")


def subject_of(project, flavor, launch, measure=(), **keys):
    subject = {"name": "s", "kind": "server", "flavor": flavor, "launch": launch, "context": 100} | keys
    project.config |= {
        "subjects": [subject],
        "measure": QUICK | {"min_steps": 40, "timeout_seconds": 400} | dict(measure),
    }
    return subject


def launching(command, flavor, monkeypatch):
    """Launches it as a measurement does, from this process and with a key of speccost's own choice."""
    (kind,) = parse_config({"subjects": [{"name": "s", "flavor": flavor, "launch": command}]}).kinds()
    monkeypatch.setenv(kind.flavor.key_variable, "")
    line, log = read_line(command, flavor), Path("server.log")
    return launched(line, kind.flavor, "NO_SUCH_VARIABLE", log, Lease(), kind.settings)


def simulated_steps(log):
    """With each step's ms, where the step before was of the same batch."""
    names = ["end", "n", "k", "is_loaded", "is_window"]
    steps, batch = pl.read_csv(log, has_header=False, new_columns=names), pl.struct(names[1:])
    return steps.with_columns(ms=pl.when(batch == batch.shift()).then(pl.col("end").diff() * 1e3))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, folder, port, env=None):
    def is_up():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/health", timeout=5
            )
        except OSError:
            return False

    address = ["--host", "127.0.0.1", "--port", str(port)]
    words = [
        "env",
        "-C",
        folder,
        *(f"{name}={value}" for name, value in (env or {}).items()),
        *command,
        *address,
    ]
    with (
        Path(folder, "by-hand.log").open("ab") as log,
        start_kept(list(map(str, words)), output=log) as server,
    ):
        wait_for(lambda: server.poll() is not None or is_up(), 400)
        assert server.poll() is None
        yield server
