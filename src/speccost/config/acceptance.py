"""Acceptance as a user gives it: one rate, or in one of the forms that servers print."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from speccost.config.numbers import listed
from speccost.config.section import MOST_DEPTH, Rate, Real, Section, Whole


def _split(given: Any) -> Any:
    """Return the rates as a list. They may be pasted from a line of a server's log."""
    return given.replace(",", " ").split() if isinstance(given, str) else listed(given)


Rates = Annotated[list[Rate], BeforeValidator(_split), Field(min_length=1, max_length=MOST_DEPTH)]
STEEP = 0.8  # the last of falling rates over the first; conditional ones are nearly level


def expected_tokens(rates: float | Sequence[float], depth: int) -> float:
    """Return the mean tokens a step. A position's rate is its chance once all before it were accepted."""
    return 1.0 + sum(accumulate(rates[:depth] if isinstance(rates, Sequence) else [rates] * depth, mul))


def flat_rate(tokens: float, depth: int) -> float:
    """Return the one acceptance rate at which a step of this depth yields this many tokens."""
    low, high = 0.0, 1.0
    for _ in range(50):
        rate = (low + high) / 2
        low, high = (rate, high) if expected_tokens(rate, depth) < tokens else (low, rate)
    return low


def step_variance(tokens: float, depth: int) -> float:
    """Return the variance of one step's tokens, at the flat rate that gives this mean."""
    rate = flat_rate(tokens, depth)
    return max(sum((2 * kept + 1) * rate**kept for kept in range(depth + 1)) - tokens**2, 0)


class GivenAcceptance(Section):
    rate: Rate | None = None
    conditional: Rates | None = None
    cumulative: Rates | None = None  # the share of all steps that accept each position, as vLLM logs it
    mean_length: Real | None = Field(None, ge=1)  # with the bonus token
    depth: Whole | None = Field(None, ge=1, le=MOST_DEPTH)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        forms = (self.rate, self.conditional, self.cumulative, self.mean_length)
        if sum(form is not None for form in forms) != 1 or (self.mean_length is None) != (self.depth is None):
            raise ValueError("give one rate, or mean_length with depth, or cumulative, or conditional")
        if self.mean_length and self.depth and self.mean_length > self.depth + 1:
            raise ValueError(f"a step at depth {self.depth} yields at most {self.depth + 1} tokens")
        if any(later > earlier for earlier, later in pairwise(self.cumulative or [])):
            raise ValueError("cumulative rates cannot rise: a draft is accepted only if all before it were")
        return self

    @property
    def rates(self) -> float | list[float]:
        """These are the conditional rates, or the one flat rate, that `expected_tokens` takes."""
        if self.cumulative:
            return [earlier and later / earlier for earlier, later in pairwise([1.0, *self.cumulative])]
        if self.mean_length and self.depth:
            return flat_rate(self.mean_length, self.depth)
        return self.conditional or self.rate or 0.0

    def describe(self, depth: int) -> str:
        """Say what was given, and what mean length it implies at this depth."""
        rates = self.rates
        implied = f"a mean length of {expected_tokens(rates, depth):.2f} at k={depth}"
        if self.mean_length:
            return f"a mean length of {self.mean_length:g} at k={self.depth}, taken as a flat rate of {rates:.3f}"
        if self.conditional:
            return f"rates for each position once all before it were accepted, which imply {implied}"
        given = "cumulative rates, which imply" if self.cumulative else f"{rates:g}, which implies"
        return f"{given} {implied}"


def _bare(given: Any) -> Any:
    if isinstance(given, dict | GivenAcceptance):
        return given
    if not isinstance(given, list | tuple) and ", " not in str(given):
        return {"rate": given}
    rates = TypeAdapter(Rates).validate_python(given)
    if len(rates) > 2 and rates == sorted(set(rates), reverse=True) and rates[-1] < STEEP * rates[0]:
        raise ValueError(
            f"these rates look cumulative, as vLLM logs them. Write {{cumulative: {rates}}} for a mean length of "
            f"{1 + sum(rates):.2f}, or {{conditional: {rates}}} for {expected_tokens(rates, len(rates)):.2f}"
        )
    return {"conditional": rates}


Acceptance = Annotated[GivenAcceptance, BeforeValidator(_bare)]
