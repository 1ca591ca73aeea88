"""One schedule for several contexts, and the best subject at each width."""

from random import Random

import polars as pl
import pytest
from support.grids import cost, plan_of, table_of
from support.stored import SERVER, Truth

from speccost.core.record import Result


def table(times, rate, context):
    costs = {
        (1, k): cost(ms) if ms else Result(status="infeasible", reason="full") for k, ms in enumerate(times)
    }
    return table_of(costs, rate).with_columns(context=context)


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

    (decision,) = plan_of(pl.concat(table(times[each], rates[each], each) for each in times), shares)
    speedups = [each.gain(decision.before).value for each in decision.candidates]
    assert speedups == pytest.approx([serve(0) / serve(k) for k in range(3)], rel=0.015)


@pytest.mark.parametrize(("short", "depth"), [(0.95, 2), (0.6, 1), (0.2, 0)])
def test_the_schedule_follows_the_traffic(short, depth):
    tables = pl.concat([table((10, 11, 13), 0.8, 1), table((10, 11, 15), 1e-9, 2)])
    assert plan_of(tables, {1: short, 2: 1 - short})[0].after.k == depth


@pytest.mark.parametrize(("short", "gap"), [(0.9, None), (0.5, "infeasible")])
def test_a_rare_long_context_that_cannot_fill_a_width_is_left_out_there(short, gap):
    tables = pl.concat([table((10, 11), 0.8, 100), table((None, None), 0.8, 2000)])
    assert [each.gap for each in plan_of(tables, {100: short, 2000: 1 - short})[0].candidates] == [gap] * 2


@pytest.fixture
def best(decide):
    def best(*subjects, objective="latency"):
        """Each has a name, its keys, its times by depth, and its watts."""
        truths = {
            name: Truth(lambda n, k, _, ms=ms: ms[k], rate=0.5, watts=watts)
            for name, _, ms, watts in subjects
        }
        listed = [SERVER | {"name": name} | keys for name, keys, _, _ in subjects]
        found = decide(
            *listed,
            truth=lambda kind: truths[kind.name],
            widths=[1],
            depths=[1],
            plan={"objective": objective},
        )
        return (
            found.table("backends", ".")
            .select("subject", "draft", "k", "rivals", pl.col("score").round(2))
            .rows()
        )

    return best


def test_only_like_subjects_are_compared(best):
    first, other = ("a", {}, (5, 6), 300), {"launch": "serve other"}
    assert best(first, ("b", other | {"context": 4096}, (9, 12), 300)) == [
        ("a", "mtp", 1, 0, 4),
        ("b", "mtp", 1, 0, 8),
    ]
    assert best(first, ("b", other, (9, 12), 300)) == [("a", "mtp", 1, 1, 4)]


def test_missing_joules_are_not_free(best):
    subjects = ("fast", {}, (5, 9), None), ("metered", {"launch": "serve other"}, (9, 20), 1000)
    assert best(*subjects) == [("fast", None, 0, 1, 5)]
    assert best(*subjects, objective="energy") == [("metered", None, 0, 0, 9)]
    assert best(*subjects, objective={"latency": 3, "energy": 1}) == [("metered", None, 0, 0, 1)]


def test_drift_does_not_crown_a_drafter_that_is_switched_off(best):
    off, ngram = ("off", {}, (8, 16), 300), {"draft": "ngram"}
    assert best(off, ("on", ngram, (10, 14), 300)) == [("on", "ngram", 1, 1, 8.4)]
    assert best(off, ("on", ngram, (10, 30), 300)) == [(None, None, 0, 1, 9)]
    assert best(off, ("on", ngram | {"launch": "serve other"}, (10, 14), 300)) == [("off", None, 0, 1, 8)]
