"""Machine-wide locks. The kernel drops them when their holder dies, however it dies.

Each is a flock on a folder, which every user may open whoever made it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def _opened(name: str) -> Iterator[int]:
    # Not TMPDIR, which differs between users and between jobs.
    path = Path(os.environ.get("SPECCOST_LOCK_DIR", "/tmp"), f"speccost-{name}.lock")
    with suppress(FileExistsError):
        path.mkdir(parents=True)
        path.chmod(0o755)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def hold(name: str) -> Iterator[int]:
    with _opened(name) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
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


@contextmanager
def hold_cpu(alone: bool) -> Iterator[int]:
    """A CPU measurement holds the CPU alone. Every other job shares it."""
    with _opened("cpu") as descriptor:
        # Waiting in the gate keeps later sharers from starving a measurement.
        with hold("cpu-gate"):
            fcntl.flock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield descriptor
