import ctypes
import os
import shutil
import subprocess
import sys

import pytest
from support.project import ROOT, Project

from speccost.devices.discovery import visible_gpus

# Tests share the cores, and threads that spin while they wait would starve one another.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
FAKE_GPU = ROOT / "tests/support/fake_gpu"
LIBCUDA = "libcuda.so.1"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


def pytest_collection_modifyitems(items):
    """Sweeps on a real GPU go first: once this process has used the card, they would refuse to share it.

    The slow tests come next, so that none is left to run alone at the end. Over the stand-in, every GPU test is slow.
    """
    for item in items:
        if item.get_closest_marker("gpu") and not visible_gpus():
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    items.sort(key=lambda item: not (item.get_closest_marker("gpu") and "project" in item.fixturenames))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: run with --all")
    if (mark := item.get_closest_marker("hardware")) and not visible_gpus():
        pytest.skip(f"{item.name} needs a real GPU: {mark.args[0]}")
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
    """The folder of a fake libcuda and cuBLAS."""
    if not shutil.which("g++"):
        pytest.skip("no g++ to build a fake CUDA driver")
    folder = tmp_path_factory.mktemp("driver")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{LIBCUDA}"]
    subprocess.run(["g++", *flags, FAKE_GPU / "libcuda.cpp", "-o", folder / LIBCUDA], check=True)
    return folder


@pytest.fixture
def fake_card(driver, monkeypatch):
    """The stand-in's card, in this process, with settings that a test may change. It cannot be unloaded again."""
    if visible_gpus():
        pytest.skip("the stand-in cannot share a process with a real GPU's libraries")
    if "cupy" not in sys.modules:
        ctypes.CDLL(str(driver / LIBCUDA))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(FAKE_GPU), *sys.path])
            __import__("cupyx")
    from cupy._card import DEFAULTS, card

    monkeypatch.setattr(card(), "settings", dict(DEFAULTS))
    yield card()
    ctypes.CDLL(LIBCUDA).cuCtxSynchronize()  # or the next test would run what this one has left queued


@pytest.fixture(autouse=True)
def gpu_or_stand_in(request):
    """Without a real GPU, a test that is marked `gpu` gets the stand-in."""
    if request.node.get_closest_marker("gpu") and not visible_gpus():
        if "project" in request.fixturenames:
            request.getfixturevalue("project").fake_gpus(request.getfixturevalue("driver"), {}, {})
        else:
            request.getfixturevalue("fake_card")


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
