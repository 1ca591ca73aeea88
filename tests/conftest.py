import os
import shutil

import pytest

from speccost.devices.discovery import visible_gpus


def pytest_runtest_setup(item):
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
