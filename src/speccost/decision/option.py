"""An option is one way to deploy: a subject, a drafter and a policy, with what that costs."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean, geometric_mean
from typing import NamedTuple

from speccost.capacity.figures import Capacity
from speccost.config.load import Load
from speccost.core.estimate import Estimate
from speccost.planning.decisions import METRICS, Candidate
from speccost.subjects.capabilities import Deployed, tiers_of

OFF, SCHEDULE = "off", "plan"
HOURS_A_MONTH = 730
PLAIN = Candidate(0, None, dict.fromkeys(METRICS, 1.0))  # what `Option.against_off` is a multiple of


class BreakEven(NamedTuple):
    """The acceptance length above which a depth pays at a width, beside the one that it has."""

    n: int
    k: int
    needed: float
    length: float

    @property
    def share(self) -> float:
        return self.needed / self.length


@dataclass(frozen=True)
class Scenario:
    """A subject as its options share it: the model on its hardware, under its traffic."""

    name: str
    model: str
    hardware: str  # a card as the config names it, or a device as it names itself
    device: str  # those of one replica, as a sentence names them
    gpus: int | None  # of one replica; 0 on a CPU
    quantization: str | None
    server: str | None
    is_predicted: bool
    load: Load | None
    conditions: list[str]  # sentences on the load, the context, the sampling and the prompts
    context: int  # the traffic's mean, or 0 where it is not known
    sampling: str | None
    prompts: str | None  # a fingerprint
    baseline: str  # the same for all subjects whose k=0 is one and the same thing

    def replica_price(self, in_money: bool) -> float:
        """Returns what one replica costs an hour, or else its GPUs. One with no GPU counts as one."""
        return (self.gpus or 1) * (((self.load and self.load.gpu_hour_price) or 0) if in_money else 1)


def is_priced(scenarios: Iterable[Scenario]) -> bool:
    return all(each.load and each.load.gpu_hour_price and each.gpus is not None for each in scenarios)


@dataclass(frozen=True)
class Option:
    scenario: Scenario
    draft: str | None
    draft_name: str | None
    policy: str  # off, k=3 or plan
    by_width: dict[int, Candidate]  # what it runs at each width that fits without speculation
    ruled_out: str | None
    break_even: BreakEven | None  # where it pays least. For `off`, where any depth comes nearest to paying
    capacity: Capacity | None = None  # under the load
    # Under the load, where the table covers it: at its own count of replicas, and at that of `off`.
    loaded: Candidate | None = None
    against_off: Candidate | None = None
    doubts: list[str] = field(default_factory=list)  # that make it inconclusive if it is chosen
    unsettled: list[str] = field(default_factory=list)  # why its drafter's plan is inconclusive somewhere
    deployed: Deployed | None = None  # how the user's own command ran its drafter, if it did

    @property
    def depths(self) -> dict[int, int]:
        return {n: each.k for n, each in self.by_width.items()}

    @property
    def depth(self) -> int | dict[int, int]:
        """The one depth that it runs, or its schedule."""
        return self.depths if self.policy == SCHEDULE else int(self.policy.partition("=")[2] or 0)

    @property
    def replicas(self) -> float:
        """The replicas that it needs: 1 with no load, and infinitely many where no count is known."""
        if not self.capacity:
            return 1
        return self.capacity.replicas.value if self.capacity.replicas else math.inf

    @property
    def monthly_cost(self) -> float | None:
        is_known = is_priced([self.scenario]) and self.replicas < math.inf
        return self.replicas * self.scenario.replica_price(True) * HOURS_A_MONTH if is_known else None

    @property
    def rests_on_the_edge(self) -> bool:
        """Whether its count is only an upper bound, since wider batches were not measured."""
        found = self.capacity
        is_capped = found and found.limited_by == "widths" and found.widest_known == max(self.by_width)
        return bool(is_capped) and self.replicas > 1

    def speedup(self, plain: "Option") -> Estimate | None:
        """Returns its speedup over all the widths, where there is no load."""
        widths = self.by_width.keys() & plain.by_width.keys()
        return self.over(widths).gain(plain.over(widths)) if widths and not self.capacity else None

    def __str__(self) -> str:
        if self.policy == OFF:
            return "no speculation"
        drafter = f"{self.draft_name} at " if self.draft_name else ""
        if self.policy != SCHEDULE:
            return drafter + self.policy
        first, *later, _ = tiers_of(self.depths)
        tiers = [
            f"k={first.k} up to batch size {first.last}",
            *(f"k={each.k} up to {each.last}" for each in later),
        ]
        return f"{drafter}{', '.join(tiers)}, then off"

    def over(self, widths: Collection[int]) -> Candidate:
        """Returns the geometric mean of these widths, whose noise is taken to add."""
        parts = [self.by_width[n] for n in widths]
        deepest = max(parts, key=lambda each: each.k)
        known = [name for name in deepest.metrics if all(name in each.metrics for each in parts)]
        return replace(
            deepest,
            metrics={name: geometric_mean(each.metrics[name] for each in parts) for name in known},
            step_noise={
                name: fmean(each.step_noise.get(name, 0) for each in parts) for name in deepest.step_noise
            },
            token_noise=fmean(each.token_noise for each in parts),
            token_noise_against={
                k: fmean(each.token_noise_against.get(k, each.token_noise) for each in parts)
                for k in deepest.token_noise_against
            },
        )
