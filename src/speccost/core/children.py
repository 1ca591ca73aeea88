"""Starts a command that cannot outlive this process."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO


def start_kept(
    command: Sequence[str],
    locks: Sequence[int] = (),
    descriptor: int | None = None,
    output: IO[bytes] | None = None,
    secret_variable: str = "",
) -> subprocess.Popen[bytes]:
    """Start the command under keeper.py. Leaving the returned process's `with` stops it and its descendants."""
    handed = [] if descriptor is None else [descriptor]
    keeper = [sys.executable, "-P", str(Path(__file__).with_name("keeper.py"))]
    return subprocess.Popen(
        [*keeper, secret_variable, "".join(map(str, handed)), *command],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=[*locks, *handed],
        start_new_session=True,
        bufsize=0,
    )


def drop_output(keeper: subprocess.Popen[bytes]) -> None:
    """Discard all that the kept command prints from now on."""
    assert keeper.stdin
    with suppress(BrokenPipeError):  # it has already ended
        keeper.stdin.write(b"\n")
