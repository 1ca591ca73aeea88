"""What the pipeline asks of a subject, by what the subject can do.

Every kind can be deployed. A `CellKind` also measures or imports cells, and a `TrafficKind`, in traffic.py, also
answers prompts, which measures acceptance.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from speccost.config.acceptance import GivenAcceptance
from speccost.config.load import Load
from speccost.config.section import Depth, Widths
from speccost.config.settings import BaseSubject, Settings
from speccost.core.record import Key, Samples, Visit
from speccost.devices.device import Device, Lease
from speccost.devices.idle import idle_watts
from speccost.devices.leases import GpuNeed
from speccost.subjects.capabilities import Capabilities
from speccost.subjects.variants import Variant
from speccost.timing.window import StoppingRule

RESULTS, LOGS = Path("results"), Path("logs")
POWER_ONLY_STRETCH = 3  # instant power sees a quarter of the time, so alone it needs longer


class LiveSubject(BaseSubject):
    widths: Widths | None = None
    max_depth: Depth | None = None

    def grid(self, settings: Settings) -> tuple[list[int], list[int]]:
        """Returns the widths and the depths."""
        own = self if self.depths or self.max_depth is not None else settings
        return self.widths or settings.widths, own.depths or list(range((own.max_depth or 0) + 1))

    def check_depths(self, depths: list[int]) -> None:
        """Raises ValueError if the keys cannot serve a sweep of these depths."""


S = TypeVar("S", bound=BaseSubject)
L = TypeVar("L", bound=LiveSubject)


class ProcessStart(NamedTuple):
    """One start of a subject, in a fresh process."""

    repeat: int
    visit: int
    depth: int | None = None  # where a process can run only one
    drafter: str = ""  # of a variant
    is_again: bool = False  # this job has started it before, but for another visit


@dataclass
class Bench:
    """A subject that has started on its device."""

    setup: dict[str, Any]
    visit: Callable[[int, int, int], tuple[Visit, Samples]]  # a width, a depth and a context
    run: dict[str, Any] = field(default_factory=dict)
    is_spent: Callable[[], bool] = lambda: False  # the last visit left something that would spoil the next


@dataclass
class Kind(ABC, Generic[S]):
    """A subject with one drafter at one context."""

    subject: S
    settings: Settings
    variant: Variant | None = None

    @property
    def name(self) -> str:
        return f"{self.subject.name} ({self.variant})" if self.variant else self.subject.name

    @property
    def folder(self) -> Path:
        return RESULTS / self.subject.name / (f"variants/{self.variant.folder}" if self.variant else "")

    @property
    def load(self) -> Load | None:
        return self.subject.load or self.settings.load

    @property
    def context(self) -> int | None:
        return None

    @property
    def drafter(self) -> str | None:
        return None

    @property
    def given_acceptance(self) -> GivenAcceptance | None:
        return getattr(self.subject, "acceptance", None)

    @property
    @abstractmethod
    def depths(self) -> list[int]:
        """The depths that every width must have."""

    @abstractmethod
    def inputs(self) -> dict[str, str | None]:
        """Returns fingerprints of the files that the costs depend on, and None for a file that is not here."""

    def check_inputs(self, depth: int) -> None:
        """Refuses what the user's files and settings rule out, with no device and no weights, as a dry run does."""

    def capabilities(self, facts: dict[str, Any]) -> Capabilities:
        return Capabilities()


class CellKind(Kind[S]):
    """A subject whose costs come from cells."""

    # Subject keys that do not change what a step costs.
    free_keys: ClassVar = frozenset({"name", "export", "load", "widths", "max_depth", "depths"})
    is_live: ClassVar = False
    one_depth_a_start: ClassVar = False  # so a depth cannot take turns with k=0

    @abstractmethod
    def keys(self) -> list[Key]: ...

    @abstractmethod
    def lease(self, gpus: GpuNeed | None) -> AbstractContextManager[Lease]: ...

    @abstractmethod
    def open(self, start: ProcessStart, lease: Lease, logs: Path) -> AbstractContextManager[Bench]: ...

    @property
    @abstractmethod
    def acceptance_source(self) -> str:
        """One of trace, given, server, window and recorded."""

    @property
    def visits(self) -> int:
        return 1

    def gpus(self) -> GpuNeed | None:
        """Returns the GPUs that a cell needs on this machine: 0 for the whole CPU, and None for neither."""
        return None

    @property
    def takes_any_device(self) -> bool:
        """Whether it takes a GPU if there is one, and else the CPU."""
        return False

    def check(self, depth: int, here: bool) -> dict[str, Any]:
        """Refuses what no cell could measure, fetches what all need, and returns facts for later stages.

        `here` is false if the cells will run on other machines.
        """
        return {}

    def times_prefill(self, width: int, depth: int) -> bool:
        """Says whether prefill is measured beside this cell."""
        return False

    def can_measure(self, key: Key) -> bool:
        return True

    def advice_on_faults(self, keys: Sequence[Key]) -> str | None:
        """Says how to get better records, where measuring them again is no help."""
        return None

    @property
    def caveats(self) -> list[str]:
        return []

    @property
    def remarks(self) -> list[str]:
        """What a dry run says of how it will be measured."""
        return []

    @property
    def has_zero_tier(self) -> bool:
        """Whether it is also started with a schedule's tier of 0, which keeps the drafter loaded."""
        return False


class LiveKind(CellKind[L]):
    """A subject whose cells are measured now."""

    is_live = True
    default_seconds: ClassVar[float]  # measure.max_seconds

    def keys(self) -> list[Key]:
        return [
            Key(*at) for at in product(*self.subject.grid(self.settings), range(1, self.settings.repeats + 1))
        ]

    @property
    def depths(self) -> list[int]:
        return self.subject.grid(self.settings)[1]

    @property
    def cell_seconds(self) -> float:
        """The most that a cell's windows take together, unless its steps are slow."""
        return self.settings.measure.max_seconds or self.default_seconds

    def is_narrowest(self, width: int) -> bool:
        return width == self.subject.grid(self.settings)[0][0]

    def note_idle_power(
        self, visit: Visit, device: Device, start: ProcessStart, width: int, depth: int
    ) -> None:
        """Measures idle power once in a sweep, after a visit that leaves the model loaded."""
        if start.repeat == start.visit == 1 and depth == 0 and self.is_narrowest(width):
            visit.result.telemetry.idle_w = idle_watts(device.sensors, self.settings.measure.idle_seconds)

    def rule(self, device: Device) -> StoppingRule:
        """Returns one visit's share of what `measure` allows a cell."""
        measure, visits = self.settings.measure, self.visits
        stretch = max(
            (POWER_ONLY_STRETCH if each.joules() is None else 1 for each in device.sensors), default=0
        )
        return StoppingRule(
            measure.precision * math.sqrt(visits),
            max(math.ceil(measure.min_steps / visits), 2),
            self.cell_seconds / visits,
            measure.energy_seconds * stretch / visits,
        )
