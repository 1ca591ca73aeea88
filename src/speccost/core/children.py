"""Starts a command that cannot outlive this process."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO


def start_kept(
    command: Sequence[str],
    locks: Sequence[int] = (),
    descriptor: int | None = None,
    output: IO[bytes] | None = None,
    secret_variable: str = "",
    variables: Mapping[str, str] | None = None,
    removal: Sequence[str] = (),
) -> subprocess.Popen[bytes]:
    """Start the command under keeper.py. Leaving the returned process's `with` stops it and its descendants.

    `removal` is a command that stops what is not among those, such as a container.
    """
    handed = [] if descriptor is None else [descriptor]
    keeper = [sys.executable, "-P", str(Path(__file__).with_name("keeper.py"))]
    return subprocess.Popen(
        [*keeper, secret_variable, "".join(map(str, handed)), shlex.join(removal), *command],
        env={**os.environ, **(variables or {})},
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
