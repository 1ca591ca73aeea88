"""Says who holds a lock. The kernel is asked, since any user could forge a note left beside a shared lock."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

SILENT_S = 1  # a shorter wait is not worth a line
MOST_NAMED = 3


def holders(lock: Path) -> list[int]:
    """Return the ids of the other processes that hold this lock, as far as this one may see them."""
    try:
        status, table = lock.stat(), Path("/proc/locks").read_text()
    except OSError:
        return []
    file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    # A waiter's row has an arrow in the second column.
    rows = [row for row in map(str.split, table.splitlines()) if row[1] == "FLOCK" and row[5] == file]
    return [pid for row in rows if (pid := int(row[4])) > 0 and pid != os.getpid()]


def is_of_this_run(pid: int) -> bool:
    """Return whether the process works in this folder, where only one run can be going on."""
    try:
        return Path(psutil.Process(pid).cwd()) == Path.cwd()
    except psutil.Error:
        return False


def _describe(pid: int) -> str:
    """Name a process by its user, program and folder, but not by its command line, which may hold a secret."""
    text = f"process {pid}"
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        text = f"{process.username()}'s {text} ({process.name()})"
        text += f" in {process.cwd()}"  # which the kernel shows only to the owner
    # Another user chose these names, and must not steer the terminal.
    return "".join(letter if letter.isprintable() else "?" for letter in text)


@cache
def _say_once(device: str, pids: Sequence[int]) -> None:
    more = f" and {len(pids) - MOST_NAMED} more" if len(pids) > MOST_NAMED else ""
    print(f"Waiting for {device}, held by {'; '.join(map(_describe, pids[:MOST_NAMED]))}{more}", flush=True)


@contextmanager
def waiting_for(device: str, find_holders: Callable[[], list[int]]) -> Iterator[None]:
    """Print who holds the device if the block has to wait for it, unless the holder is a job of this run."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(SILENT_S):
            if others := {pid for pid in find_holders() if not is_of_this_run(pid)}:
                _say_once(device, tuple(sorted(others)))
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
