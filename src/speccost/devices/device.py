"""What a measurement runs on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from speccost.core.record import Telemetry
from speccost.devices.meter import Sensor


@dataclass(frozen=True)
class Lease:
    """The devices that a job has locked. The processes that it starts use them without locking again."""

    locks: Sequence[int] = ()  # descriptors, for a child that must hold the device as long as it lives
    gpus: Sequence[str] = ()  # UUIDs; none for the CPU


@dataclass
class Peak:
    mib: float | None = None


@dataclass
class Device:
    """A CPU or a set of GPUs. This base class stands for a remote one, of which nothing can be observed."""

    setup: dict[str, Any]  # what two machines must share for their cells to be one table
    sensors: Sequence[Sensor] = ()
    meter: str = "none: the server runs elsewhere, or `gpus` does not list its cards"
    run: dict[str, Any] = field(default_factory=dict)
    is_cuda: bool = False

    @contextmanager
    def guard(self) -> Iterator[Telemetry]:
        """Watch the device while the block runs. Afterwards fill in the telemetry, or raise Disturbed."""
        yield Telemetry()

    def check_alone(self) -> None:
        """Raise Disturbed if something else holds the device, or its memory."""

    def memory_mib(self) -> float | None:
        """Return the memory in use now, or None if that is not known."""
        return None

    @contextmanager
    def peak_memory(self, is_timed: bool) -> Iterator[Peak]:
        """Yield a Peak that gets the most memory used in the block. `is_timed` makes it disturb the block less."""
        yield Peak()

    def has_room(self, mib: float) -> bool:
        """Return whether it is safe to try allocating `mib`: on a CPU, too much kills the process."""
        return True
