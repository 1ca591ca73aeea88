"""What one depth or schedule costs under given lengths, by width.

At width n a step is linear in its batch's mean context, with the slope that the model has over the range in
which the mean of n requests varies. Held at n, a replica serves a request every

    stall + (steps of a request) x (ms of a step) / n.

Outside the known widths a step costs what the narrowest does, or follows the line through the widest. That only
serves to let rare excursions through, and to say which widths to add.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from speccost.capacity.batching import Scheduler
from speccost.capacity.lengths import (
    DEVIATES,
    STRATA,
    Floats,
    Lengths,
    scattered,
    steps_for,
    strata,
    usual_most,
)
from speccost.planning.surface import CostSurface, Step, Unmeasured

Depth = int | Mapping[int, int]
MOST_WIDTH = 8192  # where nothing else limits a batch
# The surface is asked at these widths, and is taken to be linear between them.
KNOTS = {quarters << power for quarters in range(1, 16) for power in range(11)}
PREFILL_POINTS = CONTEXT_POINTS = 33
ROUNDING = 1e-6
NO_PREFILL = "Prefill was not measured, so there is no TTFT, and every other figure is too low."


class DoesNotFit(ValueError):
    """Not even one request fits the model or its cache."""


def _tiers(k: Depth) -> dict[int, int]:
    tiers = dict(sorted(k.items())) if isinstance(k, Mapping) else {MOST_WIDTH: k}
    if not all(isinstance(n, Integral) and isinstance(d, Integral) and n > 0 <= d for n, d in tiers.items()):
        raise ValueError("k must be a whole depth of 0 or more, or a mapping from widths to such depths")
    return tiers if max(tiers, default=0) >= MOST_WIDTH else tiers | {MOST_WIDTH: 0}


class Policy:
    def __init__(self, model: CostSurface, lengths: Lengths, k: Depth) -> None:
        self.model, self.lengths = model, lengths
        tiers = _tiers(k)
        self._bounds, self._depths = list(tiers), list(tiers.values())
        self.is_drafting = any(self._depths)
        self.left_out: list[str] = []
        self._find_limits()
        self._find_prefills()
        self._price_steps()
        # By depth: its narrowest width, and how each request's steps differ with its context.
        self.tiers = {
            int(k): int(n) + 1 for k, n in zip(*np.unique(self.depth_at[1:], return_index=True), strict=True)
        }
        self._paces = {depth: self._pace_by_request(depth) for depth in self.tiers}
        picks = lengths.by_size[strata(len(lengths.outputs), max(len(lengths.outputs), STRATA))]
        luck = DEVIATES[np.arange(len(picks)) * 97 % STRATA]  # a stride that mixes lengths and luck
        tier = np.searchsorted(list(self.tiers), self.depth_at).astype(float)
        # The mean tokens that a request's steps yield, with the last one's overshoot.
        self.work_at = self.work(picks, lengths.outputs[picks], luck).mean(axis=1)[tier.astype(int)]
        self.scheduler = Scheduler(
            *self._lines,
            self.at["tokens"],
            tier,
            float(self.cache_tokens),
            self.prefill_tokens,
            self.shares_steps,
        )

    def _pace_by_request(self, depth: int) -> Floats:
        """Returns each request's steps per token at its own context, over those at the mean context."""
        lengths = self.lengths
        points = np.unique(np.geomspace(lengths.shortest_context, lengths.longest_context, CONTEXT_POINTS))
        points = np.minimum(points, lengths.longest_context)
        tokens = np.array([self._ask(1, depth, at).tokens for at in (lengths.mean_context, *points)], float)
        return np.asarray(tokens[0] / np.interp(lengths.contexts, points, tokens[1:]))

    def work(self, picks: NDArray[np.intp], outputs: Floats, luck: Floats, short_by: float = 0) -> Floats:
        """Returns the tokens that the steps of these requests yield, in a row for each depth."""
        rows = []
        for depth, n in self.tiers.items():
            tokens, scatter = float(self.at["tokens"][n]), self.at["request_scatter"][n]
            steps, pace = steps_for(outputs, luck, tokens, depth), self._paces[depth][picks]
            if depth and (scatter or np.ptp(pace) > ROUNDING):
                steps = scattered(
                    np.minimum(steps * pace, outputs - 1), outputs, luck, tokens, depth, scatter
                )
            rows.append((steps - short_by) * tokens)
        return np.array(rows)

    def _find_limits(self) -> None:
        model, lengths = self.model, self.lengths
        self.max_width = self.widest_known = MOST_WIDTH
        self.narrowest_known, self.cache_tokens, below = 1, math.inf, 0
        for bound, depth in zip(self._bounds, self._depths, strict=True):
            if below >= min(self.max_width, self.widest_known):
                break
            limits = model.limits(depth, lengths.mean_context, self.is_drafting)
            if (
                limits.max_tokens
                and (usual := usual_most(lengths.inputs + lengths.outputs)) > limits.max_tokens
            ):
                raise DoesNotFit(
                    f"A request has {usual:,.0f} tokens with its answer, and the model takes {limits.max_tokens:,}"
                )
            model.limits(depth, lengths.longest_context, self.is_drafting)  # refuses a context that it lacks
            if limits.max_width is not None and limits.max_width <= bound:
                self.max_width = max(limits.max_width, below)
            if limits.widest_known is not None and limits.widest_known < bound:
                self.widest_known = max(limits.widest_known, below)
            if limits.cache_tokens is not None:
                self.cache_tokens = min(self.cache_tokens, limits.cache_tokens)
            if below < self.widest_known:
                self.left_out += limits.left_out
            self.narrowest_known = max(self.narrowest_known, limits.narrowest_known)
            self.prefill_tokens, below = limits.prefill_tokens, bound
        if not self.max_width:
            raise DoesNotFit(f"The smallest batch does not fit at k={self._depths[0]}")
        if (longest := (lengths.inputs + lengths.outputs).max()) > self.cache_tokens:
            raise DoesNotFit(
                f"A request of {longest:,.0f} tokens does not fit a KV cache of {self.cache_tokens:,}"
            )
        self.full_width = max(int(min(self.max_width, self.cache_tokens / lengths.mean_context)), 1)

    def _find_prefills(self) -> None:
        inputs = self.lengths.inputs
        longest = usual_most(inputs)
        usual = np.sort(inputs[inputs <= longest])
        points = sorted({*usual[strata(len(usual), PREFILL_POINTS)].tolist(), usual[0], longest})
        found = [self.model.prefill(int(tokens), self.is_drafting) for tokens in points]
        self.has_prefill = found[0] is not None
        if not self.has_prefill:
            self.left_out.append(NO_PREFILL)
        # None becomes NaN, which then marks every figure that needs it.
        columns = np.array([each or (0, 0, 0, 0) for each in found], float).T
        ms, stall, joules = (
            np.interp(inputs, points, each) * np.maximum(inputs / longest, 1) for each in columns[:3]
        )
        self.prefill_ms: Floats = ms
        self.stall_ms: Floats = stall
        self.mean_stall_ms = float(stall.mean())
        self.prefill_j_per_ms = float(joules.sum() / ms.sum()) if ms.any() else 0.0
        self.prefill_spread = float(np.nan_to_num(columns[3]).mean())
        self.shares_steps = bool(stall.sum() < ms.sum())

    def _ask(self, n: int, depth: int, context: float) -> Step:
        return self.model.step(max(n, self.narrowest_known), depth, context, self.is_drafting)

    def _slope(self, n: int, depth: int, step: Step) -> tuple[float, float]:
        """Returns a step's ms for each token of mean context, and the least that it takes."""
        lengths, mean = self.lengths, self.lengths.mean_context
        if lengths.shortest_context >= lengths.longest_context:
            return 0.0, 0.0
        reach = lengths.context_sd / math.sqrt(n)
        low = max(mean - reach, lengths.shortest_context)
        high = max(min(mean + reach, lengths.longest_context), mean)
        try:
            top = self._ask(n, depth, high).ms
        except Unmeasured:
            top = math.inf
        if math.isinf(top):
            high, top = mean, step.ms
        slope = max(top - self._ask(n, depth, low).ms, 0) / (high - low)
        return slope, min(self._ask(n, depth, lengths.shortest_context).ms, step.ms)

    def _price_steps(self) -> None:
        """Fills `at` with each field of a step, by width and at the mean context. What is not known is NaN."""
        widths, mean = np.arange(self.max_width + 1), self.lengths.mean_context
        known = min(self.widest_known, self.max_width)
        self.depth_at = np.take(self._depths, np.searchsorted(self._bounds, np.minimum(widths, known)))
        edges = {known, self.narrowest_known, *self._bounds, *(bound + 1 for bound in self._bounds)}
        knots, rows = sorted(n for n in KNOTS | edges if n <= known), []
        for n in knots:
            step = self._ask(n, depth := int(self.depth_at[n]), mean)
            rows.append((*step, *self._slope(n, depth, step)))
        *fields, slope, least = (np.interp(widths, knots, column) for column in np.array(rows, float).T)
        self.at: dict[str, Floats] = dict(zip(Step._fields, fields, strict=True))
        inner, rise = max(known // 2, self.narrowest_known), 1 / known
        if inner < known:
            rise = max(1 - self._ask(inner, depth, mean).ms / step.ms, 0) / (known - inner)
        for name in ("ms", "joules"):
            self.at[name] *= 1 + np.maximum(widths - known, 0) * rise
        self._lines = self.at["ms"] - slope * mean, slope / np.maximum(widths, 1), least

    def rate_at(self, n: int) -> float:
        """Returns the requests a second that a replica serves while it is held at this width."""
        return float(
            1e3 / (self.mean_stall_ms + self.work_at[n] / self.at["tokens"][n] * self.at["ms"][n] / n)
        )

    def width_for(self, rate: float) -> int:
        """Returns the width at which it would settle if requests came evenly."""
        return 1 + bisect_left(range(1, self.full_width), rate, key=self.rate_at)

    @property
    def is_fully_known(self) -> bool:
        return self.full_width <= self.widest_known

    @property
    def most_rate(self) -> float:
        """The requests a second with a queue that never empties, at the widest batch that fits and is known."""
        return self.rate_at(min(self.full_width, self.widest_known))

    def too_wide(self, needed: int) -> Unmeasured:
        width = min(1 << (max(needed, self.widest_known + 1) - 1).bit_length(), self.max_width)
        return Unmeasured(
            f"This load takes {self.model.name} past width {self.widest_known}, the widest measured at "
            f"k={self.depth_at[-1]}. Add `widths` up to {width}",
            width=width,
        )

    def too_narrow(self) -> Unmeasured:
        return Unmeasured(
            f"This load takes {self.model.name} below width {self.narrowest_known}, the narrowest measured. "
            "Add 1 to `widths`",
            width=1,
        )
