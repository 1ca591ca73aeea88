"""A step split into host and device phases.

residual = wall - host phases - device phases. It is signed: below zero, the phases overlapped.
"""

from collections.abc import Mapping
from dataclasses import dataclass

HOST_PHASES = ("prepare", "commit")
DEVICE_PHASES = ("draft", "verify", "accept")
PHASES = ("prepare", "draft", "verify", "accept", "commit")


@dataclass(frozen=True)
class PhaseBreakdown:
    """A step's time by phase, in milliseconds. A total is None if none of its phases was timed."""

    wall_ms: float
    phases_ms: Mapping[str, float]

    def _total(self, phases: tuple[str, ...]) -> float | None:
        timed = [self.phases_ms[phase] for phase in phases if phase in self.phases_ms]
        return sum(timed) if timed else None

    @property
    def host_total_ms(self) -> float | None:
        return self._total(HOST_PHASES)

    @property
    def device_total_ms(self) -> float | None:
        return self._total(DEVICE_PHASES)

    @property
    def residual_ms(self) -> float | None:
        timed = self._total(PHASES)
        return None if timed is None else self.wall_ms - timed
