"""The cost vector, what yields one, and how backends are compared."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, TypeVar

T = TypeVar("T")


class Weights(NamedTuple):
    latency: float = 1.0
    size: float = 0.0
    energy: float = 0.0
    stall: float = 0.0


@dataclass(frozen=True)
class Cost:
    """A part that was not measured is None. It is never free: any score that weighs it is infinite."""

    latency: float | None = 0.0
    throughput: float = 1.0
    size: float | None = 0.0
    energy: float | None = 0.0
    stall: float | None = None  # the p95 time of a step

    @classmethod
    def infinite(cls) -> Self:
        return cls(math.inf, 0.0, math.inf, math.inf)

    def __add__(self, other: "Cost") -> "Cost":
        if not isinstance(other, Cost):
            return NotImplemented
        pairs = zip(self._parts, other._parts, strict=True)
        latency, size, energy, stall = (None if a is None or b is None else a + b for a, b in pairs)
        return Cost(latency, min(self.throughput, other.throughput), size, energy, stall)

    @property
    def _parts(self) -> tuple[float | None, ...]:
        return self.latency, self.size, self.energy, self.stall

    def score(self) -> float:
        """Returns latency / throughput + 0.5 size + 0.2 energy."""
        return self.weighted_score(1 / self.throughput, 0.5, 0.2) if self.throughput > 0 else math.inf

    def weighted_score(self, latency: float, size: float, energy: float, stall: float = 0) -> float:
        if not self.throughput > 0 or any(
            part is not None and not math.isfinite(part) for part in self._parts
        ):
            return math.inf
        weighted = zip((latency, size, energy, stall), self._parts, strict=True)
        total = sum((math.inf if part is None else weight * part for weight, part in weighted if weight), 0.0)
        return math.inf if math.isnan(total) else total


class CostModel(Protocol):
    """Gives latency in ms per token of one sequence, throughput as n, size in GiB and energy in J per token."""

    @property
    def name(self) -> str: ...

    @property
    def default_weights(self) -> Weights: ...

    def cost(self, n: int, k: int) -> Cost:
        """Raises LookupError where the model cannot say."""

    def basis(self, n: int, k: int) -> str:
        """Returns "measured", "interpolated" or "prediction"."""


class Evaluator:
    def __init__(self, models: Iterable[CostModel]) -> None:
        self.models = list(models)
        if len({model.name for model in self.models}) < len(self.models):
            raise ValueError("two cost models have the same name")

    def costs(self, n: int, k: int) -> dict[str, Cost]:
        """Returns the cost on every backend that can say."""
        costs = {}
        for model in self.models:
            try:
                costs[model.name] = model.cost(n, k)
            except LookupError:
                continue
        return costs

    @staticmethod
    def scores(costs: Mapping[T, Cost], weights: Weights) -> dict[T, float]:
        """Returns the finite scores, from the best to the worst. Ties keep their order."""
        scores = ((key, cost.weighted_score(*weights)) for key, cost in costs.items())
        return dict(sorted((pair for pair in scores if pair[1] < math.inf), key=lambda pair: pair[1]))

    def best(self, n: int, k: int, weights: Weights | None = None) -> str | None:
        """Returns the backend with the lowest finite score, by these weights or else by each one's own."""
        costs, scores = self.costs(n, k), dict[str, float]()
        for model in (each for each in self.models if each.name in costs):
            scores |= self.scores({model.name: costs[model.name]}, weights or model.default_weights)
        return min(scores, key=scores.__getitem__, default=None)
