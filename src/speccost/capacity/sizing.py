"""How much load one replica can take under one policy, and so how many replicas a load needs.

A replica's load is a rate, or a number of clients. It is held to the SLO, to the measured widths, and to 85% of
the rate that saturates it or to the clients that fit its batch. Between runs a figure is linear in the load.

Intervals need no runs of their own. A replica that is s times slower in everything is this one on a slower
clock: its latency at rate r is s times this one's at rate s r, and with fixed clients simply s times this one's.
"""

import math
from bisect import bisect
from collections.abc import Callable

import numpy as np

from speccost.capacity import runs
from speccost.capacity.lengths import RARE
from speccost.capacity.policy import Policy
from speccost.capacity.runs import Run
from speccost.config.load import Load

HEADROOM = 0.85
POINTS = 8
ALONE = 0.002  # of the time, that a replica is busy at the lightest load
LEAST, MEMORIES, MOST = 1000, 6, 16_000  # requests in a run, and as a multiple of the width's memory
LEAST_CLOSED, ROUNDS = 500, 4
FINER = 8  # times the requests, for the run at the chosen load
WIDTH_DEVIATE = 2.6  # for the width that is passed 0.5% of the time
WIDTH_MARGIN = 0.92  # of the widest measured, since short runs miss some excursions
REFINEMENTS = 6
CLOSE = 0.01  # of the SLO or the width, where a search stops
SHAVE = 0.997  # so that each retry takes a load that is really lower


class Sizing:
    def __init__(self, policy: Policy, load: Load) -> None:
        self.policy, self.slo = policy, load.ms_per_token
        self.is_open = load.concurrency is None
        self.total = load.concurrency or load.requests_per_second or 0
        self._runs: dict[float, Run] = {}
        self._samples: dict[tuple[float, int], Run] = {}
        self.top, self.limited_by = self._top_rate() if self.is_open else self._top_clients()
        if self.is_open:
            lightest = ALONE * policy.rate_at(1)
            self.loads = [lightest, *(self.top * step / (POINTS - 1) for step in range(1, POINTS))]
        else:
            self.loads = np.unique(np.linspace(1, self.top, POINTS).round()).tolist()
        for each in self.loads:
            self.run(each)
        self._refine(self.slo)
        self.most = self.most_at(1)
        if self.most < self.top:
            self.limited_by = "slo"
        self.replicas = self._replicas_for(self.most)

    def count(self, load: float) -> int:
        if self.is_open:
            return runs.count_for(LEAST, MEMORIES * runs.memory(self.policy, load), MOST)
        return runs.count_for(LEAST_CLOSED, ROUNDS * load, MOST)

    def sample(self, load: float, count: int) -> Run:
        if (load, count) not in self._samples:
            policy = self.policy
            run = runs.poisson(policy, load, count) if self.is_open else runs.closed(policy, int(load), count)
            self._samples[load, count] = run
        return self._samples[load, count]

    def run(self, load: float) -> Run:
        """Returns a sample that the searches and intervals also rest on."""
        if load not in self._runs:
            self._runs[load] = self.sample(load, self.count(load))
        return self._runs[load]

    def _top_clients(self) -> tuple[float, str]:
        policy = self.policy
        return (policy.full_width, "saturation") if policy.is_fully_known else (policy.widest_known, "widths")

    def _top_rate(self) -> tuple[float, str]:
        policy = self.policy
        ceiling, widest = HEADROOM * policy.rate_at(policy.full_width), policy.widest_known
        if policy.is_fully_known:
            return ceiling, "saturation"

        aim = max(WIDTH_MARGIN * widest, 1)

        def is_too_wide(n: int) -> bool:
            return n + WIDTH_DEVIATE * math.sqrt(runs.memory(policy, policy.rate_at(n))) > aim

        settled = bisect(range(1, widest + 1), False, key=is_too_wide)
        rate = min(policy.rate_at(settled) if settled else ALONE * policy.rate_at(1), ceiling)
        for _ in range(REFINEMENTS):
            found = self.run(rate).widest
            if abs(found / aim - 1) < CLOSE and found > 1:
                break
            if max(run.widest for run in self._runs.values()) > aim:
                rate = self._crossing(lambda run: run.widest, aim) or rate / 2
            elif rate < ceiling:
                further = policy.rate_at(min(policy.width_for(rate) + math.ceil(aim - found), widest))
                rate = min(further if settled else 3 * rate, ceiling)
        top = self._crossing(lambda run: run.widest, aim) or rate
        return top, "widths" if top < ceiling else "saturation"

    def _crossing(self, figure: Callable[[Run], float], most: float) -> float:
        """Returns the load at which a figure first passes `most`: 0 if it always does, the heaviest run if never."""
        load = before = 0.0
        for heavier in sorted(self._runs):
            after = figure(self._runs[heavier])
            if after > most:
                return load and load + (heavier - load) * (most - before) / (after - before)
            load, before = heavier, after
        return load

    def _within(self, slo: float | None) -> float:
        load = min(self._crossing(lambda run: run.p95_ms_per_token, slo), self.top) if slo else self.top
        return load if self.is_open else math.floor(load)

    def _refine(self, slo: float | None) -> None:
        for _ in range(REFINEMENTS):
            if not slo or (load := self._within(slo)) in (0, self.top):
                return
            if not self.is_open:
                self.run(load + 1 if load in self._runs else load)
            elif abs(self.run(load).p95_ms_per_token / slo - 1) < CLOSE:
                return

    def most_at(self, slowdown: float) -> float:
        """Returns the most load of a replica that is so much slower, or 0 if none meets the SLO."""
        return self._within(self.slo and self.slo / slowdown) / (slowdown if self.is_open else 1)

    def _replicas_for(self, most: float) -> int | None:
        return math.ceil(self.total / most) if most else None

    def replicas_at(self, slowdown: float) -> int | None:
        """Returns the count at this slowdown, never on the wrong side of `replicas`, which rests on a finer run."""
        if (
            self.slo and math.isfinite(slowdown) and not self.is_open
        ):  # clients move in waves, so it is no line
            self._refine(self.slo / slowdown)
        if not math.isfinite(slowdown) or not (found := self._replicas_for(self.most_at(slowdown))):
            return None
        if self.replicas is None or slowdown == 1:
            return self.replicas if slowdown >= 1 else found
        return max(found, self.replicas) if slowdown > 1 else min(found, self.replicas)

    def share(self, replicas: int) -> float:
        """Returns the load of the busiest replica."""
        return self.total / replicas if self.is_open else math.ceil(self.total / replicas)

    def settle(self, count: int) -> Run | None:
        """Returns the run at the chosen load, with replicas added until that run itself keeps the limits."""
        while self.replicas:
            load = self.share(self.replicas)
            run = self._runs[load] = self.sample(load, count)
            is_too_slow = self.slo and run.p95_ms_per_token > self.slo
            if not is_too_slow and run.too_wide <= RARE:
                return run
            self.most = min(self.most_at(1), load * SHAVE if self.is_open else load - 1)
            self.limited_by = "slo" if is_too_slow else "widths"
            self.replicas = self._replicas_for(self.most)
        return None

    def rate(self, replicas: int) -> float:
        """Returns the mean of the replicas' requests a second. Clients may not divide evenly."""
        if self.is_open:
            return self.total / replicas
        fewer, fuller = divmod(int(self.total), replicas)
        rates = [(replicas - fuller, fewer), (fuller, fewer + 1)]
        return sum(many * self.run(clients).rate for many, clients in rates if many and clients) / replicas

    def slower(self, name: str, load: float, slowdown: float) -> float:
        """Returns the factor on a latency if the replica were that much slower: infinite if overloaded."""
        if not self.is_open or not math.isfinite(slowdown):
            return slowdown
        if (scaled := load * slowdown) > max(self._runs):
            if runs.is_overloaded(self.policy, scaled):
                return math.inf
            self.run(scaled)
        loads = sorted(self._runs)
        figures = np.maximum.accumulate([getattr(self._runs[each], name) for each in loads])
        return slowdown * float(np.interp(scaled, loads, figures) / np.interp(load, loads, figures))

    def needed_width(self, replicas: int, speed: float) -> int:
        """Returns the widest batch that a table needs, to size the load on replicas that may be so much faster.

        Past the known widths it rests on the line through them.
        """
        policy, load = self.policy, self.share(replicas)
        n = min(policy.width_for(load) if self.is_open else int(load), policy.full_width)
        if self.slo:  # by Little's law, a request takes n / rate
            seconds = speed * self.slo * float(policy.lengths.outputs.mean()) / 1e3
            n = max(bisect(range(1, n + 1), seconds, key=lambda each: each / policy.rate_at(each)), 1)
        if self.is_open:
            n = math.ceil(
                (n + WIDTH_DEVIATE * math.sqrt(runs.memory(policy, policy.rate_at(n)))) / WIDTH_MARGIN
            )
        return min(1 << (n - 1).bit_length(), policy.max_width)
