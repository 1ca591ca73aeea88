"""Reports how much of a measure job is done, and how long the rest will take.

The time left is the starts ahead at their pace so far, plus the other visits ahead at theirs. A start includes its
first visit, which may load a model, and on a server it can take longer than all of its visits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def _pace(seconds: list[float]) -> float:
    """The longest is left out, since some work is done only once: compiling, or waiting for idle power."""
    usual = sorted(seconds)[:-1] or seconds
    return sum(usual) / max(len(usual), 1)


@dataclass
class Progress:
    done: int = 0
    total: int = 0
    visits_ahead: int = 0
    starts_ahead: int = 0
    visits_s: list[float] = field(default_factory=list)  # what each took
    starts_s: list[float] = field(default_factory=list)

    def expected_s(self, starts: int, visits: int) -> float:
        return starts * _pace(self.starts_s) + max(visits - starts, 0) * _pace(self.visits_s)

    def advance(self, visits: int) -> None:
        """Passes one place in the order. It is no visit if its cell has ended before."""
        self.done, self.visits_ahead = self.done + 1, self.visits_ahead - visits

    def line(self, text: str, spare_s: Callable[[float], float]) -> str:
        """`spare_s` gives the most that further visits may add to those ahead."""
        line, left = (
            f"[{self.done}/{self.total}] {text}",
            self.expected_s(self.starts_ahead, self.visits_ahead),
        )
        if left < 0.5 or (len(self.visits_s) < 2 and self.visits_ahead > self.starts_ahead):
            return line
        least, most = duration(left), duration(left + spare_s(left))
        return f"{line} (about {least} left{f', or up to {most}' * (most != least)})"
