"""What the planner weighs and what it says."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Self

from speccost.core.estimate import Estimate
from speccost.planning.cost import Cost
from speccost.planning.surface import CostSurface, Step, mixed

LEAST_FITTING = 0.5  # more of the traffic must fit, for a width to count as fitting
# Each metric's column in the plan. Lower is better.
METRICS = {"latency": "ms_per_token", "energy": "j_per_token", "stall": "p95_ms", "memory": "memory_mib"}


class Reason(StrEnum):
    COMMITTED = "committed"
    REGRESSED_LATENCY = "regressed-latency"
    REGRESSED_ENERGY = "regressed-energy"
    REGRESSED_STALL = "regressed-stall"
    REGRESSED_MEMORY = "regressed-memory"
    NO_IMPROVEMENT = "no-improvement"
    INFEASIBLE = "infeasible"
    BUDGET_EXHAUSTED = "budget-exhausted"
    NOT_CONTIGUOUS = "not-contiguous"
    SUBSUMED = "subsumed"
    IMPLAUSIBLE = "implausible"


class Verdict(StrEnum):
    SPECULATE = "speculate"
    OFF = "off"
    INCONCLUSIVE = "inconclusive"
    INFEASIBLE = "infeasible"  # of a recommendation alone: no option serves the traffic


@dataclass(frozen=True)
class Remark:
    n: int
    k: int
    reason: Reason
    against_k: int  # the choice that the candidate had to beat
    delta: dict[str, float]  # the candidate's metrics less that choice's
    budget_left: int | None
    detail: str
    context: int | None = None
    draft: str | None = None

    @property
    def kind(self) -> str:
        return "applied" if self.reason == Reason.COMMITTED else "missed"

    def to_json(self) -> str:
        return json.dumps({"n": self.n, "k": self.k, "kind": self.kind} | asdict(self), allow_nan=False)

    @classmethod
    def from_json(cls, line: str) -> Self:
        fields = json.loads(line)
        del fields["kind"]
        return cls(**fields | {"reason": Reason(fields["reason"])})


@dataclass(frozen=True)
class Candidate:
    """What one depth costs, as the planner weighs it. A metric that was not measured is absent."""

    k: int
    gap: str | None = None  # why it has no cost
    metrics: dict[str, float] = field(default_factory=dict)
    # Half the 95% interval of the logarithm of the ratio to k=0. It is 0 where none is known.
    step_noise: dict[str, float] = field(default_factory=dict)
    token_noise: float = 0  # infinite for a single prompt
    tokens: float | None = None
    acceptance_source: str | None = None
    token_noise_against: dict[int, float] = field(default_factory=dict)  # another depth, on the same prompts
    is_predicted: bool = False

    @classmethod
    def of(cls, n: int, k: int, step: Step | str) -> Self:
        """Takes the step, or why there is none."""
        if isinstance(step, str):
            return cls(k, step)
        cost = step.cost(n)
        metrics = zip(
            METRICS, (cost.latency, cost.energy, cost.stall, cost.size and cost.size * 1024), strict=True
        )
        noise = {"latency": step.ms_ratio_spread, "energy": step.joules_ratio_spread}
        return cls(
            k, None, {name: each for name, each in metrics if each}, noise, step.tokens_spread, step.tokens
        )

    @property
    def cost(self) -> Cost:
        latency, energy, stall, mib = map(self.metrics.get, METRICS)
        return Cost(latency, 1, mib and mib / 1024, energy, stall)

    def noise(self, metric: str) -> float:
        return math.hypot(self.step_noise[metric], self.token_noise) if metric in self.step_noise else 0

    def gain(self, base: "Candidate", metric: str = "latency") -> Estimate | None:
        """Returns how many times better than `base` it is in one metric, where both have that."""
        if metric not in self.metrics or metric not in base.metrics:
            return None
        return Estimate.around(base.metrics[metric] / self.metrics[metric], self.noise(metric))


def step_for(
    surface: CostSurface, contexts: Mapping[float, float], n: int, k: int, is_drafting: bool = False
) -> Step | str:
    """Returns the step of traffic that has these shares of contexts, or why it has none.

    A long context that does not fit a whole width is left out there, if it is the smaller part.
    """
    fitting = {context: share for context, share in contexts.items() if not surface.gap(n, 0, context)}
    shares = fitting if sum(fitting.values()) > LEAST_FITTING else contexts
    if gap := next(filter(None, (surface.gap(n, k, context) for context in shares)), None):
        return gap
    return mixed([surface.step(n, k, context, is_drafting) for context in shares], shares.values())
