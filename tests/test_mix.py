"""One schedule for several contexts, one drafter of several, and which subjects are compared."""

from random import Random

import pytest
from support.grids import cost, plan_of, table_of

from speccost.config.settings import Plan
from speccost.core.provenance import Conditions
from speccost.core.record import Result
from speccost.planning.backends import Entrant, best_backends
from speccost.planning.drafters import best_drafter, standing
from speccost.planning.mix import mixed_table, shares_of
from speccost.planning.planner import Planner


def table(times, rate, n=1):
    costs = {
        (n, k): cost(ms) if ms else Result(status="infeasible", reason="full") for k, ms in enumerate(times)
    }
    return table_of(costs, rate).with_columns(context=1)


def test_lengths_go_to_the_nearest_context_by_ratio():
    assert shares_of([256, 1024, 4096], [10, 511, 513, 10**6]) == {256: 0.5, 1024: 0.25, 4096: 0.25}
    assert shares_of([256, 1024], []) == {256: 0.5, 1024: 0.5}


@pytest.mark.parametrize("seed", range(5))
def test_the_mixed_speedup_is_that_of_serving_the_traffic(seed):
    """The reference decodes requests one by one, with a coin for each draft."""
    rng = Random(seed)
    times = {context: sorted(rng.uniform(10, 14) * context for _ in range(3)) for context in (1, 2, 5)}
    rates, shares = {context: rng.uniform(0.01, 0.9) for context in times}, {1: 0.6, 2: 0.3, 5: 0.1}

    def serve(k):
        total = 0
        for context, share in shares.items():
            left = share * 100_000
            while left > 0:
                left -= 1 + next((at for at in range(k) if rng.random() > rates[context]), k)
                total += times[context][k]
        return total

    mixed = mixed_table({context: table(times[context], rates[context]) for context in times}, shares)
    assert mixed["speedup"].to_list() == pytest.approx([serve(0) / serve(k) for k in range(3)], rel=0.015)


@pytest.mark.parametrize(("short", "depth"), [(0.95, 2), (0.6, 1), (0.2, 0)])
def test_the_schedule_follows_the_traffic(short, depth):
    tables = {1: table((10, 11, 13), 0.8), 2: table((10, 11, 15), 1e-9)}
    assert plan_of(mixed_table(tables, {1: short, 2: 1 - short}))["k"].item() == depth


@pytest.mark.parametrize(("short", "statuses"), [(0.9, ["measured"] * 2), (0.5, ["infeasible"] * 2)])
def test_a_rare_long_context_that_cannot_fill_a_width_is_left_out_there(short, statuses):
    tables = {1: table((10, 11), 0.8), 2: table((None, None), 0.8)}
    assert mixed_table(tables, {1: short, 2: 1 - short})["status"].to_list() == statuses


def test_the_drafter_is_chosen_by_its_gain_over_its_own_k0():
    planner = Planner(Plan())
    off, slow_day, fast_day = (
        standing(planner, planner.plan(table(times, 0.5)), None) for times in ((5, 9), (20, 22), (10, 14))
    )
    assert best_drafter([off, fast_day, slow_day]) == 2 and slow_day.served.times == pytest.approx(1.5 / 1.1)
    assert off.verdict == "off" and off.served.times == 1


def best(*entrants):
    found = [
        Entrant(name, plan_of(table(times, 0.5)), Conditions(context=context), f"{name}'s", baseline)
        for name, times, context, baseline in entrants
    ]
    return best_backends(found, Plan()).select("subject", "draft", "k", "rivals").rows()


def test_only_like_subjects_are_compared():
    assert best(("a", (5, 6), 64, "x"), ("b", (9, 10), 500, "y")) == [("a", "a's", 1, 0), ("b", "b's", 1, 0)]
    assert best(("a", (5, 6), 64, "x"), ("b", (9, 10), 64, "y")) == [("a", "a's", 1, 1)]


def test_drift_does_not_crown_a_drafter_that_is_switched_off():
    assert best(("off", (8, 16), 64, "x"), ("on", (10, 14), 64, "x")) == [("on", "on's", 1, 1)]
    assert best(("off", (8, 16), 64, "x"), ("also", (10, 30), 64, "x")) == [(None, None, 0, 1)]
    assert best(("off", (8, 16), 64, "x"), ("on", (10, 14), 64, "other card")) == [("off", None, 0, 1)]
