"""Ends a process whose step has hung, even inside native code, and shows where it was."""

import faulthandler
import sys
import time


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, 0.0

    def __enter__(self) -> "Watchdog":
        self.feed()
        return self

    def feed(self) -> None:
        # Arming starts a thread, which is too slow for every step.
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._seconds / 4
            faulthandler.dump_traceback_later(self._seconds * 1.25, exit=True, file=sys.__stderr__ or 2)

    def __exit__(self, *_: object) -> None:
        faulthandler.cancel_dump_traceback_later()
