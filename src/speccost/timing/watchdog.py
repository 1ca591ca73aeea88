"""Ends a process whose step has hung, even inside native code, and records where it was.

No Python code can run by then, so the stack goes to a file, which the parent process reads to tell the user.
"""

import faulthandler
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

STACK_VARIABLE = "SPECCOST_STACK"  # names that file; without it the stack goes to standard error


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, 0.0
        self._descriptor, self._cleanup = sys.__stderr__.fileno() if sys.__stderr__ else 2, ExitStack()

    def __enter__(self) -> "Watchdog":
        if name := os.environ.get(STACK_VARIABLE):
            (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"a set-up or a step took over {self._seconds:g} s (measure.timeout_seconds)\n")
            self._cleanup.callback(path.unlink, missing_ok=True)
            self._descriptor = self._cleanup.enter_context(path.open("a")).fileno()
        self.feed()
        return self

    def feed(self) -> None:
        # Arming starts a thread, which is too slow for every step.
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._seconds / 4
            faulthandler.dump_traceback_later(self._seconds * 1.25, exit=True, file=self._descriptor)

    def __exit__(self, *_: object) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._cleanup.close()


def explain_timeout(stack: Path) -> str | None:
    """Return the message for a process that the watchdog ended, or None if it ended in another way."""
    limit, _, frames = (stack.read_text() if stack.exists() else "").partition("\n")
    if not frames:
        stack.unlink(missing_ok=True)
        return None
    kept = stack.replace(stack.with_name(f"{stack.stem.removesuffix('.log')}.hung.log"))
    return (
        f"timed out: {limit}\nIf it is only slow, raise that limit. Its stack trace is in {kept.absolute()}"
    )
