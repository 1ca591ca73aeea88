"""The cost surface: what a step and a prefill cost at any width, depth and context, with drift removed.

A spread is half the 95% interval of a figure's logarithm. Whatever is None is not known. `is_drafting` says
that the drafter is loaded, which it also is at k=0 in a schedule's tier of 0.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from speccost.planning.cost import Cost


class Unmeasured(LookupError):
    """The load runs past the measured cells. The message says which to add."""

    def __init__(self, message: str, width: int | None = None, context: int | None = None) -> None:
        super().__init__(message)
        self.width, self.context = width, context


class Step(NamedTuple):
    ms: float  # infinite where it does not fit
    tokens: float | None = 1.0  # of one sequence, on average
    joules: float | None = None
    spread: float | None = None  # of ms per token
    joules_spread: float | None = None  # of joules per token
    ms_ratio_spread: float = 0.0  # of the step's ratio to k=0
    joules_ratio_spread: float = 0.0
    tokens_spread: float = 0.0  # infinite where acceptance rests on one prompt
    request_scatter: float = 0.0  # how much requests differ in their steps per token, as a share of it
    p95_ms: float | None = None
    memory_gib: float | None = None
    draft_ms: float | None = None
    draft_joules: float | None = None

    def cost(self, n: int) -> Cost:
        if math.isinf(self.ms):
            return Cost.infinite()
        joules = self.tokens and self.joules and self.joules / (self.tokens * n)
        return Cost(self.tokens and self.ms / self.tokens, n, self.memory_gib, joules, self.p95_ms)


class Prefill(NamedTuple):
    ms: float  # to the first token, on an idle replica
    stall_ms: float  # taken from the sequences that are decoding. Below `ms`, it shares their step
    joules: float | None = None  # over `ms`
    spread: float | None = None


class Limits(NamedTuple):
    max_width: int | None = None  # further requests queue
    cache_tokens: int | None = None
    prefill_tokens: int = 8192  # of the prompts that one step takes together
    max_tokens: int | None = None  # of a prompt with its answer
    # `step` is not asked outside these widths.
    narrowest_known: int = 1
    widest_known: int | None = None
    left_out: tuple[str, ...] = ()  # sentences on what the surface lacks at this depth and context


class CostSurface(Protocol):
    """One replica with one drafter. A method raises Unmeasured for a point of which it cannot say."""

    @property
    def name(self) -> str: ...

    @property
    def gpus(self) -> int | None: ...

    @property
    def idle_w(self) -> float | None: ...

    def step(self, n: int, k: int, context: float, is_drafting: bool) -> Step:
        """`context` is the mean over the n sequences."""

    def gap(self, n: int, k: int, context: float) -> str | None:
        """Returns why this step has no cost: a `Reason`, or the server's refusal. None if it has one."""

    def prefill(self, tokens: int, is_drafting: bool) -> Prefill | None: ...

    def limits(self, k: int, context: float, is_drafting: bool) -> Limits: ...


def neighbours(points: Sequence[int], at: float) -> dict[int, float]:
    """Returns the one or two sorted points around `at`, with their weights in a linear interpolation."""
    above = bisect_left(points, at)
    if above in (0, len(points)) or points[above] == at:
        return {points[min(above, len(points) - 1)]: 1.0}
    low, high = points[above - 1 : above + 1]
    return {low: (high - at) / (high - low), high: (at - low) / (high - low)}


def blend(records: Iterable[Sequence[Any]], weights: Iterable[float]) -> list[Any]:
    """Returns the weighted mean of each field, which is None where any record lacks it."""
    weights = list(weights)
    return [
        None if None in field else sum(map(math.prod, zip(field, weights, strict=True))) / sum(weights)
        for field in zip(*records, strict=True)
    ]


def mixed(steps: Sequence[Step], shares: Iterable[float]) -> Step:
    """Returns the step of a batch whose sequences have several contexts, each with its share of the tokens.

    A context with a share w takes w / tokens of the steps, and a step's cost is linear in its sequences' lengths.
    The contexts were measured in the same processes and on much the same prompts, so their noise is taken to add.
    """
    weights = (share / (step.tokens or 1) for step, share in zip(steps, shares, strict=True))
    memory = max(filter(None, (step.memory_gib for step in steps)), default=None)
    return Step(*blend(steps, weights))._replace(memory_gib=memory)
