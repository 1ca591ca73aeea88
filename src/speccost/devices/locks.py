"""Machine-wide locks. The kernel drops them when their holder dies, however it dies.

Each is a flock on a folder, which every user may open whoever made it.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from speccost.devices.holders import holders, is_of_this_run, waiting_for


def _path(name: str) -> Path:
    # Not TMPDIR, which differs between users and between jobs.
    return Path(os.environ.get("SPECCOST_LOCK_DIR", "/tmp"), f"speccost-{name}.lock")


def holders_of(*names: str) -> list[int]:
    return [pid for name in names for pid in holders(_path(name))]


@contextmanager
def _opened(name: str) -> Iterator[int]:
    path = _path(name)
    with suppress(FileExistsError):
        path.mkdir(parents=True)
        path.chmod(0o755)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _take(descriptor: int, mode: int, device: str, find_holders: Callable[[], list[int]]) -> None:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        with waiting_for(device, find_holders):
            fcntl.flock(descriptor, mode)


@contextmanager
def hold(name: str, device: str = "the server") -> Iterator[int]:
    with _opened(name) as descriptor:
        _take(descriptor, fcntl.LOCK_EX, device, lambda: holders_of(name))
        yield descriptor


@contextmanager
def hold_if_free(name: str) -> Iterator[int | None]:
    with _opened(name) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            yield descriptor


def _cpu_holders() -> list[int]:
    """Return who holds the CPU, or nobody if a job of this run is first in the queue and will name them."""
    return [] if any(map(is_of_this_run, holders_of("cpu-gate"))) else holders_of("cpu")


@contextmanager
def hold_cpu(alone: bool) -> Iterator[int]:
    """Lock the CPU: `alone` for a measurement on it, and shared for every other job."""
    with _opened("cpu") as descriptor:
        # Waiting in the gate keeps later sharers from starving a measurement.
        with _opened("cpu-gate") as gate:
            _take(gate, fcntl.LOCK_EX, "the CPU", _cpu_holders)
            _take(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, "the CPU", _cpu_holders)
        yield descriptor
