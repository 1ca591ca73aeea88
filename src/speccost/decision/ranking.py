"""The one order of things that can be deployed: the cheapest first, and then the best by the plan's objective."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from speccost.decision.option import Scenario, is_priced
from speccost.planning.cost import Evaluator, Weights
from speccost.planning.decisions import METRICS, Candidate


class Entry(NamedTuple):
    """What one deployment costs, and what it would cost without speculation."""

    scenario: Scenario
    own: Mapping[Any, float]  # by metric, and under a load also "replicas", before they are rounded up
    plain: Mapping[Any, float]


class Rank(NamedTuple):
    spend: float  # an hour, or in GPUs where some price is not known; 0 with no load
    score: float  # by the objective; lower is better
    metrics: Mapping[Any, float]  # without drift


def ranks(entries: Sequence[Entry], objective: Mapping[Any, float]) -> list[Rank]:
    """Subjects that differ only in their drafter share one k=0, so that drift between them decides nothing.

    With no load, latency counts times the price of a replica: twice the GPUs must be twice as fast to tie.
    """
    plain: dict[str, dict[str, Mapping[Any, float]]] = {}
    for each in entries:
        plain.setdefault(each.scenario.baseline, {})[each.scenario.name] = each.plain

    def without_drift(entry: Entry, name: str) -> float:
        shared = [each.get(name, math.inf) for each in plain[entry.scenario.baseline].values()]
        return entry.own[name] * (
            fmean(shared) / entry.plain[name] if len(shared) > 1 and max(shared) < math.inf else 1
        )

    metrics = [{name: without_drift(each, name) for name in each.own} for each in entries]
    in_money = is_priced(each.scenario for each in entries)
    prices = [each.scenario.replica_price(in_money) for each in entries]
    weighed = [
        own if "replicas" in own else {name: own[name] * (price if name == "latency" else 1) for name in own}
        for own, price in zip(metrics, prices, strict=True)
    ]
    weights = {name: weight for name, weight in objective.items() if any(name in each for each in metrics)}
    relative = {
        name: weight / min(each.get(name, math.inf) for each in weighed)
        for name, weight in (weights or {"latency": 1}).items()
    }
    latency, energy, stall, memory = (relative.get(name, 0) for name in METRICS)
    costs = {index: Candidate(0, None, each).cost for index, each in enumerate(weighed)}
    scores = Evaluator.scores(costs, Weights(latency, memory * 1024, energy, stall))
    counts = [each.get("replicas", 0) for each in metrics]
    return [
        Rank(
            price * math.ceil(count) if count < math.inf else count,
            scores.get(index, math.inf),
            metrics[index],
        )
        for index, (count, price) in enumerate(zip(counts, prices, strict=True))
    ]
