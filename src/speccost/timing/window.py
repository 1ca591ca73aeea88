"""A window of consecutive steps, and the rule that closes it.

A step costs the window's time divided by its steps, so the loop between steps is included. Neighbouring
steps correlate, so the interval comes from ten long blocks and not from single steps.
"""

from collections.abc import Callable
from dataclasses import dataclass

from speccost.timing.interval import blocks, ratio_margin


class Window:
    def __init__(self, opened: float) -> None:
        """`opened` is the time at which the first step starts. All times are in seconds."""
        self._times, self._steps = [opened], [0]

    def add(self, now: float, steps: int = 1) -> float:
        """Record that `steps` more steps have ended at `now`, and return their mean time in milliseconds."""
        self._times.append(now)
        self._steps.append(self._steps[-1] + steps)
        return (now - self._times[-2]) * 1e3 / steps

    @property
    def steps(self) -> int:
        return self._steps[-1]

    @property
    def seconds(self) -> float:
        return self._times[-1] - self._times[0]

    @property
    def wall_ms(self) -> float:
        return self.seconds * 1e3 / self.steps

    @property
    def margin_ms(self) -> float | None:
        """Half the 95% interval of `wall_ms`, or None until `add` has been called twice."""
        runs = [(int(run[0]), int(run[-1]) + 1) for run in blocks(range(len(self._times) - 1))]
        return ratio_margin(
            [(self._times[last] - self._times[first]) * 1e3 for first, last in runs],
            [self._steps[last] - self._steps[first] for first, last in runs],
        )

    def margin_share(self) -> float | None:
        return None if (margin := self.margin_ms) is None else margin / self.wall_ms


@dataclass(frozen=True)
class StoppingRule:
    """Closes a window once its margin is within `precision`, or at `max_seconds`, but never before `min_steps`."""

    precision: float = 0.01
    min_steps: int = 20
    max_seconds: float = 10
    min_seconds: float = 0  # what the energy sensor needs

    def closes(self, window: Window) -> bool:
        return self.is_met(window.steps, window.seconds, window.margin_share)

    def is_met(self, steps: int, seconds: float, margin_share: Callable[[], float | None]) -> bool:
        if steps < self.min_steps:
            return False
        if seconds >= self.max_seconds:
            return True
        if seconds < self.min_seconds:
            return False
        margin = margin_share()
        return margin is not None and margin <= self.precision
