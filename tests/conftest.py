import os
import shutil
import subprocess

import pytest
from support.project import ROOT, Project

from speccost.devices.discovery import visible_gpus

# Tests share the cores, and threads that spin while they wait would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_collection_modifyitems(items):
    """Sweeps on a real GPU go first: once this process has used the card, they would refuse to share it.

    The slow tests come next, so that none is left to run alone at the end.
    """
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    items.sort(key=lambda item: not (item.get_closest_marker("gpu") and "project" in item.fixturenames))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: run with --all")
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("no NVIDIA GPU")
    if item.get_closest_marker("shim") and not shutil.which("g++"):
        pytest.skip("no g++ to run the CUDA kernels on the CPU")


@pytest.fixture(scope="session", autouse=True)
def private_locks(tmp_path_factory):
    """Tests neither wait for a real sweep on this machine nor hold it up."""
    os.environ["SPECCOST_LOCK_DIR"] = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The folders of a tiny target and of a drafter that is sometimes right."""
    from support import models

    target = models.build()
    folder = tmp_path_factory.mktemp("pair")
    return models.save(target, folder / "target"), models.save(models.blurred(target), folder / "draft")


@pytest.fixture
def project(tmp_path, monkeypatch):
    # Its own locks too, so that tests can run side by side.
    monkeypatch.setenv("SPECCOST_LOCK_DIR", str(tmp_path / "locks"))
    return Project(tmp_path / "my folder")


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The folder of a fake libcuda."""
    if not shutil.which("g++"):
        pytest.skip("no g++ to build a fake CUDA driver")
    folder, source = tmp_path_factory.mktemp("driver"), ROOT / "tests/support/fake_gpu/libcuda.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder for runs in this process, whose pages have no charts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("speccost.report.page.charts", lambda *_: [])
    monkeypatch.setattr("speccost.report.page.load_chart", lambda _: None)
    return tmp_path


@pytest.fixture
def decide(here, capsys):
    """Stores cells of known cost for the subjects, and gives the answer."""
    from support.stored import answer

    def decide(*subjects, truth=None, **config):
        grid = {"widths": [1, 4, 16, 64], "depths": [1, 3]}
        return answer(capsys, grid | config | {"subjects": list(subjects)}, truth)

    return decide
