"""Reports how much of a measure job is done, and how long the rest will take.

The time left is the visits ahead at their mean so far, plus the starts ahead at theirs: a server's start can
take longer than all of its visits.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


@dataclass
class Pace:
    """Tracks how long one kind of work, visits or starts, has taken and how many of them are left."""

    ahead: int = 0
    count: int = 0
    seconds: float = 0

    @contextmanager
    def timing(self, count: int = 1) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.count += count
        self.seconds += time.monotonic() - began

    @property
    def seconds_left(self) -> float:
        return max(self.ahead, 0) * self.seconds / max(self.count, 1)


@dataclass
class Progress:
    done: int = 0
    total: int = 0
    visits: Pace = field(default_factory=Pace)
    starts: Pace = field(default_factory=Pace)

    def line(self, text: str) -> str:
        left = self.visits.seconds_left + self.starts.seconds_left
        is_known = self.visits.count and left >= 0.5
        return f"[{self.done}/{self.total}] {text}" + (f" (about {duration(left)} left)" if is_known else "")
