"""The lengths of requests, and the steps that each takes.

A sequence's context is its prompt and half its answer: the mean over its life. A batch's mean context weighs
each request by its answer, since long ones stay longer.

Drafts are kept by coins at the flat rate that gives the step's mean m and so its variance v. An answer of T
tokens after the first is done within s steps with chance Phi((s m - T + 1/2) / sqrt(s v)). Solving that for s at
a request's own normal deviate gives its steps, overshoot included, with the same luck under every policy.
Short answers take the exact distribution. Requests also differ in how well they draft, by their text and their
context. That widens the same deviate's effect, and leaves the mean as it is.
"""

from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from speccost.config.acceptance import flat_rate

Floats = NDArray[np.float64]
Tokens = float | Sequence[float]
RARE = 0.01  # of the requests or of the time: what may lie past the measured cells
STRATA = 250
RECENTRINGS = 6
QUANTILES = (np.arange(STRATA) + 0.5) / STRATA
DEVIATES = np.array([NormalDist().inv_cdf(each) for each in QUANTILES])
SHORT = 48  # tokens of an answer, below which its steps are far from normal


class Lengths:
    """Two sequences of one length are pairs. Otherwise prompts and answers are independent."""

    def __init__(self, input_tokens: Tokens, output_tokens: Tokens) -> None:
        inputs, outputs = (np.rint(np.array(each, float, ndmin=1)) for each in (input_tokens, output_tokens))
        for name, given in (("input_tokens", inputs), ("output_tokens", outputs)):
            if given.ndim > 1 or not len(given) or not np.all(np.isfinite(given) & (given >= 1)):
                raise ValueError(f"{name} must be a number of at least 1, or a sequence of them")
        if np.mean(outputs >= 2) < RARE:
            raise ValueError(
                "1% of output_tokens or more must reach 2, for there to be a time between tokens"
            )
        if len(inputs) != len(outputs) and min(len(inputs), len(outputs)) > 1:
            count = max(len(inputs), len(outputs), 8 * STRATA)
            inputs = np.sort(inputs)[strata(len(inputs), count)]
            outputs = np.random.default_rng(0).permutation(np.sort(outputs)[strata(len(outputs), count)])
        self.inputs, self.outputs = np.broadcast_arrays(inputs, outputs)
        self.contexts = self.inputs + self.outputs / 2
        self.by_size = np.lexsort((self.inputs, self.outputs))
        self.mean_context = float(np.average(self.contexts, weights=self.outputs))
        self.context_sd = float(
            np.average((self.contexts - self.mean_context) ** 2, weights=self.outputs) ** 0.5
        )
        self.shortest_context, self.longest_context = float(self.contexts.min()), usual_most(self.contexts)
        self.are_equal = not np.ptp(self.inputs) and not np.ptp(self.outputs)


def usual_most(figures: Floats) -> float:
    return float(np.sort(figures)[-1 - int(RARE * len(figures))])


def strata(size: int, count: int) -> NDArray[np.intp]:
    """Returns `count` evenly spaced indices, so that a sample has the mean of what it is drawn from."""
    return ((np.arange(count) + 0.5) * size / count).astype(np.intp)


@lru_cache(256)
def _coins(tokens: float, depth: int) -> tuple[float, Floats]:
    """Returns the deviation of a step's tokens, and the exact steps of short answers, by their tokens and luck."""
    reached = flat_rate(tokens, depth) ** np.arange(depth + 1)
    chances = np.r_[0, reached - np.r_[reached[1:], 0]]  # by the tokens of a step
    written, done = np.ones(1), []
    for _ in range(SHORT):
        done.append(1 - np.r_[0, np.pad(written, (0, SHORT)).cumsum()][:SHORT])
        written = np.convolve(written, chances)[:SHORT]
    exact = np.array([np.searchsorted(by_steps, QUANTILES) for by_steps in np.transpose(done)], float)
    return float(chances @ (np.arange(depth + 2) - tokens) ** 2) ** 0.5, exact


def steps_for(outputs: Floats, luck: Floats, tokens: float, depth: int) -> Floats:
    rest = outputs - 1
    if not depth:
        return rest
    deviation, exact = _coins(tokens, depth)
    shift = luck * deviation
    root = (shift + np.sqrt(shift**2 + 4 * tokens * np.maximum(rest - 0.5, 0))) / (2 * tokens)
    steps: Floats = np.clip(np.ceil(root**2), np.ceil(rest / (depth + 1)), rest)
    short = rest < SHORT
    steps[short] = exact[rest[short].astype(int), np.searchsorted(DEVIATES, luck[short])]
    return steps


def scattered(
    steps: Floats, outputs: Floats, luck: Floats, tokens: float, depth: int, scatter: float
) -> Floats:
    """No request takes more steps than it has tokens, or fewer than its drafts allow."""
    rest = np.maximum(outputs - 1, 0)
    by_luck = _coins(tokens, depth)[0] / np.sqrt(np.maximum(rest, 1) * tokens)
    spread = steps + rest / tokens * (np.hypot(by_luck, scatter) - by_luck) * luck
    for _ in range(RECENTRINGS):
        found: Floats = np.clip(spread, np.ceil(rest / (depth + 1)), rest)
        spread += (steps.sum() - found.sum()) * rest / max(rest.sum(), 1)
    return np.rint(found)
