"""What `speccost confirm` asks a subject to try, and what the subject gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Trial(NamedTuple):
    """A stretch of real decoding, on prompts that the sweep did not use."""

    ms: float  # summed over the sequences
    tokens: int


class ReplicaLoad(NamedTuple):
    """One replica's part of a load."""

    seconds: float
    requests_per_second: float | None
    concurrency: int | None
    input_tokens: int | None  # None for the prompts' own
    output_tokens: int


class ServedRequest(NamedTuple):
    """One request of a load."""

    arrival_s: float
    input_tokens: int
    output_tokens: int
    first_token_ms: float
    ms_per_token: float | None


class Confirming(NamedTuple):
    depths: dict[int, int]  # that are served at each width; none if nothing speculates
    shares: dict[int, float]  # of the traffic, by context
    offers: dict[str, list[ReplicaLoad]]  # by run
    exports: Path


@dataclass
class Confirmed:
    ran: str  # what was run, or why nothing was
    # By width, depth and run: plain, plan or adaptive.
    trials: dict[tuple[int, int, str], list[Trial]] = field(default_factory=dict)
    served: dict[tuple[str, ReplicaLoad], list[ServedRequest] | str] = field(
        default_factory=dict
    )  # or what went wrong
