"""Keeps a closed pipe on standard output or error from ending the program."""

import io
import sys
from typing import Any, TextIO


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _forgiving(stream: TextIO) -> TextIO:
    try:
        raw = _Forgiving(stream.fileno(), "w", closefd=False)
    except (AttributeError, OSError):  # it is closed, or no file
        return stream
    stream.flush()
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=True)


def ignore_closed_pipes() -> None:
    """Discard output once its reader has gone, as after `| head`, so that the run ends with its own status."""
    sys.stdout, sys.stderr = _forgiving(sys.stdout), _forgiving(sys.stderr)
