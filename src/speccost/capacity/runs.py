"""One run of a policy under Poisson arrivals, a fixed concurrency or given arrivals, and its figures.

Most of a short run's error is in its mean rate and lengths, so the counted requests have exactly the asked rate
and evenly spaced lengths and luck, in random order. Their gaps are ordered so that they bunch at every scale by
just as much as Poisson arrivals do on average. A Poisson run starts at the width where it would settle, and
its arrivals wrap around, so that the counted requests see neither an empty start nor a drain.

A figure that needs something which was not measured is NaN here.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from speccost.capacity.batching import TURNAROUND_MS, Requests, Timeline, serve
from speccost.capacity.lengths import DEVIATES, RARE, STRATA, Floats, strata, usual_most
from speccost.capacity.policy import Policy

Indices = NDArray[np.intp]
FULL = 0.98  # of the most that a replica can serve: from here its queue outgrows any run
WHITENING = 8  # rounds
NEGLIGIBLE_IDLE = 1e-3  # of the time


@dataclass(frozen=True)
class Run:
    token_ms: Floats  # of each request
    first_ms: Floats  # to each request's first token
    rate: float  # requests a second
    mean_width: float
    joules: float  # for each request
    decoding_joules: float  # of those, for its steps
    spread: float  # of all its times
    joules_spread: float
    speedup_spread: float
    energy_gain_spread: float
    too_wide: float  # the share of the decoding time
    too_narrow: float
    widest: float  # but for half of the excursions that are allowed

    @cached_property
    def ms_per_token(self) -> float:
        return float(self.token_ms.mean())

    @cached_property
    def p95_ms_per_token(self) -> float:
        return p95(self.token_ms)


def p95(figures: Floats) -> float:
    rank = math.ceil(0.95 * len(figures)) - 1
    return float(np.partition(figures, rank)[rank])


def _white_order(values: Floats, random: np.random.Generator) -> Indices:
    """Returns a random order of these rising values that has a flat spectrum, as independent ones have on average."""
    order, centred = random.permutation(len(values)), values - values.mean()
    for _ in range(WHITENING if len(values) > STRATA else 0):
        flat = np.fft.irfft(np.exp(1j * np.angle(np.fft.rfft(centred[order]))), len(values))
        order[np.argsort(flat)] = np.arange(len(values))
    return order


@lru_cache(512)
def _draws(count: int, seed: int) -> tuple[Floats, Indices, Floats]:
    """Returns gaps with a mean of 1, an order for the lengths, and luck with the drafts."""
    random = np.random.default_rng(seed)
    gaps = -np.log1p(-(np.arange(count) + 0.5) / count)
    gaps = gaps[_white_order(gaps, random)]
    return gaps / gaps.mean(), random.permutation(count), random.permutation(DEVIATES[strata(STRATA, count)])


def _sample(policy: Policy, count: int, seed: int) -> tuple[Floats, Indices, Floats]:
    gaps, order, luck = _draws(count, seed)
    by_size = policy.lengths.by_size
    return gaps, by_size[strata(len(by_size), count)[order]], luck


def _requests(policy: Policy, arrivals: Floats, picks: Indices, luck: Floats, begun: int = 0) -> Requests:
    """The first `begun` are already decoding, at evenly spaced stages of their answers."""
    lengths = policy.lengths
    outputs, is_new = lengths.outputs[picks], np.arange(len(picks)) >= begun
    outputs[:begun] = np.ceil(outputs[:begun] * (_draws(begun, 0)[1] + 0.5) / begun) if begun else 0
    # Half a step short, so that it ends on its last step whatever the rounding.
    work = policy.work(picks, outputs, luck, short_by=0.5)
    prompt, ms, stall = (
        each[picks] * is_new for each in (lengths.inputs, policy.prefill_ms, policy.stall_ms)
    )
    return Requests(np.append(arrivals, math.inf), prompt, ms, stall, lengths.contexts[picks], work)


def _weighted(figures: Floats, weights: Floats) -> float:
    used = weights > 0
    return float(figures[used] @ weights[used] / weights[used].sum())


def _run(
    policy: Policy, requests: Requests, picks: Indices, counted: range, rate: float | None, clients: int = 0
) -> Run:
    """With no rate and no clients, the rate is the counted requests over the run's whole time."""
    trace: Timeline = serve(policy.scheduler, requests, counted.start, counted.stop, int(clients))
    part = slice(counted.start, counted.stop)
    arrival, first, last = (each[part] for each in (requests.arrival_ms, trace.first_ms, trace.last_ms))
    rest = policy.lengths.outputs[picks[part]] - 1
    # By Little's law, since every client always has one request out.
    rate = rate or 1e3 * (
        clients / float((last - arrival).mean()) if clients else len(counted) / trace.end_ms
    )
    (widths,) = np.nonzero(trace.steps)
    steps, at = trace.steps[widths], {name: each[widths] for name, each in policy.at.items()}
    time, energy = steps * at["ms"], steps * at["joules"]
    speedup, energy_gain = (
        np.hypot(at[f"{name}_ratio_spread"], at["tokens_spread"]) for name in ("ms", "joules")
    )
    served = float(steps * widths * at["tokens"] @ (1 / policy.work_at[widths]))
    prefill_ms, idle = trace.prefill_ms / trace.joined, trace.idle_ms / trace.end_ms
    idle_w = policy.model.idle_w
    if idle_w is None:
        idle_w = math.nan if idle > NEGLIGIBLE_IDLE else 0
    total_j = energy.sum() / served + prefill_ms * policy.prefill_j_per_ms + idle_w * idle / rate
    decoding = time.sum() / (time.sum() + trace.prefill_ms)
    has_joules = bool(np.all(energy > 0))
    return Run(
        (last - first)[rest > 0] / rest[rest > 0],
        first - arrival if policy.has_prefill else np.full(1, math.nan),
        rate,
        rate * float((last - first).mean()) / 1e3,
        float(total_j),
        float(energy.sum() / served),
        decoding * _weighted(at["spread"], time) + (1 - decoding) * policy.prefill_spread,
        _weighted(at["joules_spread"], energy) if has_joules else math.nan,
        decoding * _weighted(speedup, time),
        _weighted(energy_gain, energy) if has_joules else math.nan,
        float(time[widths > policy.widest_known].sum() / time.sum()),
        float(time[widths < policy.narrowest_known].sum() / time.sum()),
        float(np.interp((1 - RARE / 2) * time.sum(), time.cumsum(), widths)),
    )


def is_overloaded(policy: Policy, rate: float) -> bool:
    """Past the known widths, the answer rests on the line through them."""
    return rate >= FULL * policy.rate_at(policy.full_width)


def memory(policy: Policy, rate: float) -> float:
    """Returns about how many requests pass before the width forgets. Wider batches are slower, which prolongs it."""
    n = policy.width_for(rate)
    wider = min(2 * n, policy.full_width)
    feedback = (
        rate * (wider / policy.rate_at(wider) - n / policy.rate_at(n)) / (wider - n) if wider > n else 0
    )
    feedback = min(max(feedback, 0), 0.95)
    return (n + 1 + 4 * feedback / (1 - feedback)) / (1 - feedback)


def count_for(least: int, wanted: float, most: int) -> int:
    """Doubles the count, so that like loads under different policies get the same draws."""
    count = least
    while count < min(wanted, most):
        count *= 2
    return count


def _trailing(policy: Policy, width: int) -> int:
    """Returns enough requests to keep the load up until the counted ones have ended."""
    outputs = policy.lengths.outputs
    return math.ceil((width + 3 * math.sqrt(width) + 3) * usual_most(outputs) / float(outputs.mean()))


def poisson(policy: Policy, rate: float, count: int, seed: int = 0) -> Run:
    width, lengths = policy.width_for(rate), policy.lengths
    gaps, picks, luck = _sample(policy, count, seed)
    lead, begun = 2 * width + 20, width - 1
    order = np.arange(-lead - begun, count + _trailing(policy, width)) % count
    gaps, picks, luck = gaps[order], picks[order], luck[order]
    # A long answer is the likelier to be under way.
    share = lengths.outputs[lengths.by_size].cumsum() / lengths.outputs.sum()
    picks[:begun] = lengths.by_size[np.searchsorted(share, (np.arange(begun) + 0.5) / max(begun, 1))]
    gaps[:begun] = 0
    requests = _requests(policy, gaps.cumsum() * 1e3 / rate, picks, luck, begun)
    counted = range(begun + lead, begun + lead + count)
    return _run(policy, requests, picks, counted, rate)


def closed(policy: Policy, clients: int, count: int, seed: int = 0) -> Run:
    """Clients start together, as a benchmark's do. Their first requests are not counted."""
    count = clients * math.ceil(count / clients)
    _, picks, luck = _sample(policy, count, seed)
    order = np.arange(-clients, count + _trailing(policy, clients)) % count
    arrivals = np.full(len(order), math.inf)
    arrivals[:clients] = np.arange(clients) * TURNAROUND_MS
    requests = _requests(policy, arrivals, picks[order], luck[order])
    return _run(policy, requests, picks[order], range(clients, clients + count), None, clients)


def replay(policy: Policy, seconds: Floats, seed: int = 0) -> Run:
    """Runs from an idle replica until the last answer ends. Every request counts."""
    order, counted = np.argsort(seconds, kind="stable"), range(len(seconds))
    picks = order % len(policy.lengths.inputs)
    luck = np.random.default_rng(seed).permutation(
        np.resize(DEVIATES, STRATA * math.ceil(len(order) / STRATA))
    )
    requests = _requests(policy, (seconds[order] - seconds.min()) * 1e3, picks, luck[: len(order)])
    return _run(policy, requests, picks, counted, None)
