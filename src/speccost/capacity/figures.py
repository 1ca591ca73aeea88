"""The figures of one policy under a load. Whatever is None needs something that was not measured."""

from dataclasses import dataclass, field
from typing import NamedTuple

from speccost.core.estimate import Estimate


class Point(NamedTuple):
    """The latency of one replica at one load."""

    concurrency: int | None
    requests_per_second: float
    ms_per_token: Estimate
    p95_ms_per_token: Estimate


@dataclass(frozen=True)
class Capacity:
    """One policy under the load. Without `replicas` it does not serve the load, and `note` says why."""

    # slo, saturation or widths. Where it could not be simulated: fit, or cells for those that the table lacks.
    limited_by: str
    note: str | None = None
    replicas: Estimate | None = None
    gpus: int | None = None
    mean_width: float | None = None
    ms_per_token: Estimate | None = None
    p95_ms_per_token: float | None = None
    first_token_ms: float | None = None
    p95_first_token_ms: float | None = None
    max_requests_per_second: float | None = None
    price_per_million_tokens: Estimate | None = None
    kwh_per_million_tokens: Estimate | None = None
    decoding_kwh: Estimate | None = None  # of a million tokens, without prefill and idle time
    speedup: Estimate | None = None
    energy_gain: Estimate | None = None
    decoding_energy_gain: Estimate | None = None
    replicas_at_least_gain: int | None = None
    exact_replicas: float | None = None  # before it is rounded up
    widest_known: int | None = None
    needed_width: int = 1  # that a table must reach, for the count not to rest on its edge
    is_too_narrow: bool = False  # for the table's narrowest width
    left_out: list[str] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
