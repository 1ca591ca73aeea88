"""One replica under load. Runs with fresh draws are pooled until their mean's standard error is 0.5%."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from statistics import fmean, stdev

import numpy as np

from speccost.capacity import runs
from speccost.capacity.lengths import RARE, Lengths, Tokens
from speccost.capacity.policy import Depth, Policy
from speccost.capacity.runs import Run
from speccost.planning.surface import CostSurface

PRECISION = 0.005
LEAST_RUNS, MOST_RUNS, MOST_REQUESTS = 4, 64, 400_000
LEAST_POISSON, MEMORIES = 4000, 60  # requests in a run, and as a multiple of the width's memory
LEAST_CLOSED, ROUNDS = 250, 10  # requests in a run, and for each client
LEAST_RATE = 1e-6
J_PER_KWH = 3.6e6


@dataclass(frozen=True)
class Simulation:
    """A figure is None if it needs what was not measured, or if the replica is overloaded."""

    gpus: int | None
    max_requests_per_second: float  # whatever the latency, and within the measured widths
    left_out: tuple[str, ...]
    is_overloaded: bool = False
    requests_per_second: float | None = None
    mean_width: float | None = None  # over all the time, idle or not
    ms_per_token: float | None = None
    p95_ms_per_token: float | None = None
    first_token_ms: float | None = None
    price_per_million_tokens: float | None = None
    kwh_per_million_tokens: float | None = None
    noise: float | None = None  # the standard error of ms_per_token, as a share of it
    replicas: int = 1
    basis: str = "model"


def known(figure: float) -> float | None:
    return None if math.isnan(figure) else float(figure)


def price_of(policy: Policy, gpu_hour_price: float | None, rate: float) -> float:
    """Returns the price of a million output tokens at this rate. A replica with no GPU is priced as one GPU."""
    if gpu_hour_price is None or policy.model.gpus is None:
        return math.nan
    return (
        (policy.model.gpus or 1) * gpu_hour_price * 1e6 / (3600 * rate * float(policy.lengths.outputs.mean()))
    )


def kwh_of(policy: Policy, joules: float) -> float:
    return joules * 1e6 / float(policy.lengths.outputs.mean()) / J_PER_KWH


def left_out_of(policy: Policy, joules: float, gpu_hour_price: float | None) -> list[str]:
    said, model = list(dict.fromkeys(policy.left_out)), policy.model
    has_joules = policy.at["joules"][1] > 0
    if math.isnan(joules):
        lacking = "Idle power was"
        if not has_joules or model.idle_w is not None:
            lacking = "The joules of a step were"
        if has_joules and math.isnan(policy.prefill_j_per_ms):
            lacking = "The joules of prefill were"
        said.append(f"{lacking} not measured, so there is no figure for energy.")
    if gpu_hour_price is not None and model.gpus is None:
        said.append("The number of GPUs in a replica is not known, so there is no price.")
    if gpu_hour_price is not None and model.gpus == 0:
        said.append("A replica has no GPU, so gpu_hour_price is taken as the price of a replica for an hour.")
    return said


def _noise(found: Sequence[Run]) -> float:
    means = [run.ms_per_token for run in found]
    return stdev(means) / fmean(means) / math.sqrt(len(means)) if len(means) > 1 else 0.0


def _pooled(run: Callable[[int], Run], seed: int) -> list[Run]:
    found = [run(seed * MOST_RUNS + index) for index in range(LEAST_RUNS)]
    most = min(MOST_RUNS, MOST_REQUESTS / len(found[0].token_ms))
    while len(found) < most and _noise(found) > PRECISION:
        found.append(run(seed * MOST_RUNS + len(found)))
    return found


def _poisson(policy: Policy, rate: float, seed: int) -> list[Run]:
    """Returns no run if the replica is overloaded."""
    if not LEAST_RATE <= rate < math.inf:
        raise ValueError(f"requests_per_second must be at least {LEAST_RATE:g}")
    if runs.is_overloaded(policy, rate):
        if policy.is_fully_known or rate * policy.mean_stall_ms >= 1e3:
            return []
        raise policy.too_wide(min(policy.full_width, 4 * policy.widest_known))
    if (width := policy.width_for(rate)) > policy.widest_known:
        raise policy.too_wide(math.ceil(width + 3 * math.sqrt(runs.memory(policy, rate))))
    count = runs.count_for(LEAST_POISSON, MEMORIES * runs.memory(policy, rate), MOST_REQUESTS // 8)
    return _pooled(partial(runs.poisson, policy, rate, count), seed)


def _closed(policy: Policy, clients: int, seed: int) -> list[Run]:
    if not isinstance(clients, Integral) or not 1 <= clients <= MOST_REQUESTS / ROUNDS:
        raise ValueError(f"concurrency must be a whole number from 1 to {MOST_REQUESTS // ROUNDS:,}")
    if policy.lengths.are_equal and not policy.is_drafting:  # nothing is random
        return [runs.closed(policy, clients, 3 * clients)]
    return _pooled(partial(runs.closed, policy, clients, max(LEAST_CLOSED, ROUNDS * clients)), seed)


def _replay(policy: Policy, arrivals: Sequence[float], seed: int) -> list[Run]:
    seconds = np.array(arrivals, float)
    if seconds.ndim != 1 or not len(seconds) or not np.isfinite(seconds).all():
        raise ValueError("arrivals must be a sequence of seconds")
    run = partial(runs.replay, policy, seconds)
    return _pooled(run, seed) if policy.is_drafting else [run(seed)]


def simulate(
    model: CostSurface,
    *,
    input_tokens: Tokens,
    output_tokens: Tokens,
    concurrency: int | None = None,
    requests_per_second: float | None = None,
    arrivals: Sequence[float] | None = None,
    k: Depth = 0,
    gpu_hour_price: float | None = None,
    seed: int = 0,
) -> Simulation:
    """`k` is a depth, or a schedule from widths to depths. With `arrivals`, lengths are by request, in order.

    Raises Unmeasured where the load runs past the model's cells, and ValueError if a request does not fit.
    """
    if sum(each is not None for each in (concurrency, requests_per_second, arrivals)) != 1:
        raise ValueError("give one of concurrency, requests_per_second and arrivals")
    if arrivals is not None and {np.size(input_tokens), np.size(output_tokens)} - {1, len(arrivals)}:
        raise ValueError("with arrivals, give one length for all, or one for each")
    if gpu_hour_price is not None and not 0 <= gpu_hour_price < math.inf:
        raise ValueError("gpu_hour_price must be 0 or more")
    policy = Policy(model, Lengths(input_tokens, output_tokens), k)
    if arrivals is not None:
        found = _replay(policy, arrivals, seed)
    elif concurrency is not None:
        found = _closed(policy, concurrency, seed)
    else:
        found = _poisson(policy, requests_per_second or 0, seed)
    if not found:
        return Simulation(
            model.gpus, policy.most_rate, tuple(left_out_of(policy, 0, None)), is_overloaded=True
        )

    def mean(name: str) -> float:
        return fmean(getattr(run, name) for run in found)

    if mean("too_wide") > RARE:
        raise policy.too_wide(math.ceil(max(run.widest for run in found)))
    if mean("too_narrow") > RARE and (concurrency or 0) < policy.narrowest_known:
        raise policy.too_narrow()
    return Simulation(
        model.gpus,
        policy.most_rate,
        tuple(left_out_of(policy, mean("joules"), gpu_hour_price)),
        requests_per_second=mean("rate"),
        mean_width=mean("mean_width"),
        ms_per_token=mean("ms_per_token"),
        p95_ms_per_token=runs.p95(np.concatenate([run.token_ms for run in found])),
        first_token_ms=known(fmean(run.first_ms.mean() for run in found)),
        price_per_million_tokens=known(price_of(policy, gpu_hour_price, mean("rate"))),
        kwh_per_million_tokens=known(kwh_of(policy, mean("joules"))),
        noise=_noise(found),
    )
