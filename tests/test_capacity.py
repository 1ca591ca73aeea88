"""Replicas for a load, and the choice between policies."""

import math

import polars as pl
import pytest
from pytest import approx
from support.grids import cost, table_of

from speccost import MeasuredModel, simulate
from speccost.capacity.choice import best_policy
from speccost.capacity.table import SCHEMA, capacity
from speccost.config.load import Load
from speccost.config.settings import Plan
from speccost.core.provenance import PrefillCost, Replica

LENGTHS = {"input_tokens": 1000, "output_tokens": 100}


def model_of(widths=(1, 4, 16, 64), slowdown=1, margin=0.05, rate=0.7, context=1024, **facts):
    times = {(n, k): slowdown * (20 + 2 * k + 0.25 * n * (k + 1)) for n in widths for k in (0, 1, 3)}
    costs = {at: cost(ms, ms / 2, margin=margin * ms) for at, ms in times.items()}
    prefill = [
        PrefillCost(
            tokens=1000,
            is_drafting=each,
            ms=40 * slowdown,
            stall_ms=20 * slowdown,
            joules=9,
            spread=math.log1p(margin),
        )
        for each in (False, True)
    ]
    replica = Replica(**{"gpus": 2, "idle_w": 80, "max_width": 64, "prefill": prefill} | facts)
    return MeasuredModel("m", table_of(costs, rate).with_columns(context=context), [replica])


def size(model, schedule=None, depths=(3,), **load):
    return capacity(model, Load(**load), **LENGTHS, schedule=schedule, depths=depths)


def row_of(found, policy):
    return found.table.row(by_predicate=pl.col("policy") == policy, named=True)


def test_the_replicas_are_the_fewest_that_meet_the_slo():
    model = model_of()
    found = size(model, {4: 3, 64: 1}, requests_per_second=40, ms_per_token=30, gpu_hour_price=2)
    assert found.table["policy"].to_list() == ["off", "k=3", "plan"] and set(found.table["basis"]) == {
        "model"
    }
    for row, k in zip(found.table.to_dicts(), (0, 3, {4: 3, 64: 1}), strict=True):
        enough, fewer, most = (
            simulate(model, **LENGTHS, k=k, requests_per_second=rate)
            for rate in (40 / row["replicas"], 40 / (row["replicas"] - 1), row["max_requests_per_second"])
        )
        assert enough.p95_ms_per_token <= 30 < fewer.p95_ms_per_token
        assert most.p95_ms_per_token == approx(30, rel=0.04)
        for name in ("ms_per_token", "mean_width", "first_token_ms", "kwh_per_million_tokens"):
            assert row[name] == approx(getattr(enough, name), rel=0.02)
        assert row["gpus"] == 2 * row["replicas"]
        assert row["price_per_million_tokens"] == approx(2 * row["gpus"] / (40 * 100 * 3600) * 1e6)
    assert found.curves.group_by("policy").len()["len"].to_list() == [8] * 3
    assert found.curves.select((pl.col("ms_per_token_low") < pl.col("ms_per_token_high")).all()).item()


@pytest.mark.parametrize("load", [{"requests_per_second": 400}, {"concurrency": 1000}])
def test_an_interval_is_what_a_slower_replica_would_show(load):
    row = row_of(size(model_of(), depths=(), **load, ms_per_token=30), "off")
    slow = model_of(slowdown=1.05)
    assert row["replicas_low"] < row["replicas"] < row["replicas_high"]
    assert row["replicas_high"] == approx(
        row_of(size(slow, depths=(), **load, ms_per_token=30), "off")["replicas"], rel=0.04
    )
    share = {
        name: math.ceil(n / row["replicas"]) if name == "concurrency" else n / row["replicas"]
        for name, n in load.items()
    }
    assert row["ms_per_token_high"] == approx(simulate(slow, **LENGTHS, **share).ms_per_token, rel=0.01)


def test_with_no_slo_replicas_keep_headroom_or_hold_every_client():
    row = row_of(size(model_of(), depths=(), requests_per_second=1000), "off")
    assert row["replicas"] == math.ceil(1000 / (0.85 * 1e3 / (20 + 99 * 36 / 64)))
    assert (row["limited_by"], row["note"]) == ("saturation", None)
    assert row_of(size(model_of(), depths=(), concurrency=130), "off")["replicas"] == 3


@pytest.mark.parametrize("widths", [(1,), (1, 2), (1, 4), (1, 4, 16)])
def test_the_count_keeps_within_the_measured_widths(widths):
    model = model_of(widths)
    found = size(model, requests_per_second=20)
    row = row_of(found, "off")
    assert row["limited_by"] == "widths" and f"add `widths` up to {2 * widths[-1]}" in row["note"]
    assert simulate(model, **LENGTHS, requests_per_second=20 / row["replicas"]).ms_per_token
    assert "the saving may be smaller" in best_policy(found.table).reason


def test_what_cannot_be_sized_says_why():
    found = size(model_of(), depths=(2, 3), requests_per_second=5, ms_per_token=18)
    assert found.table["replicas"].is_null().to_list() == [True, True, False]
    assert "No count of replicas meets 18 ms" in row_of(found, "off")["note"]
    assert "20.2 ms" in row_of(found, "off")["note"] and "depth 2" in row_of(found, "k=2")["note"]
    assert best_policy(found.table).policy == "k=3"
    short = size(model_of(context=256), requests_per_second=5)
    assert all("Add 1152 to `context`" in note for note in short.table["note"])
    assert best_policy(short.table).policy is None and short.curves.is_empty()
    assert "upper bounds" in row_of(size(model_of((16, 64)), depths=(), requests_per_second=1), "off")["note"]


@pytest.mark.parametrize(
    ("facts", "column", "said"),
    [
        ({"prefill": []}, "first_token_ms", "Prefill was not measured"),
        ({"idle_w": None}, "kwh_per_million_tokens", "Idle power"),
        ({"gpus": None}, "price_per_million_tokens", "number of GPUs"),
        (
            {"prefill": [PrefillCost(tokens=1000, is_drafting=False, ms=9)]},
            "kwh_per_million_tokens",
            "of prefill",
        ),
    ],
)
def test_what_was_not_measured_is_null(facts, column, said):
    found = size(model_of(**facts), depths=(), requests_per_second=0.5, gpu_hour_price=1)
    assert row_of(found, "off")[column] is None and said in " ".join(found.left_out)


@pytest.mark.parametrize(("margin", "policy"), [(0.005, "k=1"), (0.1, "off")])
def test_a_gain_within_the_noise_is_not_taken(margin, policy):
    found = size(model_of(margin=margin, rate=0.2), {64: 1}, (1, 3), requests_per_second=1)
    choice = best_policy(found.table)
    assert (choice.policy, choice.is_schedule_no_better) == (policy, policy != "off")


def rows_of(*rows):
    """Each is a draft, a policy, its replicas, its ms per token, and then other columns."""
    offs = {draft: ms for draft, policy, _, ms, *_ in rows if policy == "off"}
    return pl.DataFrame(
        [
            {
                "draft": draft,
                "policy": policy,
                "replicas": count,
                "replicas_at_least_gain": count,
                "ms_per_token": ms,
            }
            | {"speedup": offs[draft] / ms, "speedup_low": 0.95 * offs[draft] / ms}
            | dict(*more)
            for draft, policy, count, ms, *more in rows
        ],
        dict(SCHEMA) | {"draft": pl.String},
    )


def test_the_choice():
    off = ("a", "off", 4, 20, {"kwh_per_million_tokens": 1})

    def chosen(*rows, **plan):
        choice = best_policy(rows_of(off, *rows), Plan(**plan))
        return choice.draft, choice.policy

    assert chosen(("a", "k=1", 3, 25), ("a", "k=3", 4, 10)) == ("a", "k=1")
    assert chosen(("a", "k=1", 3, 20, {"replicas_at_least_gain": 4}), ("a", "k=3", 5, 10)) == (None, "off")
    assert chosen(("a", "k=3", 4, 10), ("a", "plan", 4, 9.8)) == ("a", "plan")
    assert chosen(("a", "k=3", 4, 10), ("a", "plan", 4, 9.8), min_gain=0.05) == ("a", "k=3")
    assert chosen(("a", "k=3", 4, 10), ("a", "plan", 4, 12), tolerance={"stall": 0.1}) == ("a", "plan")
    # b was measured while the card was slow.
    assert chosen(("a", "k=3", 4, 10), ("b", "off", 4, 24), ("b", "k=3", 4, 11)) == ("b", "k=3")
    thrifty = {"kwh_per_million_tokens": 0.8, "energy_gain": 1.25, "energy_gain_low": 1.2}
    assert chosen(("a", "k=1", 4, 15, thrifty), ("a", "k=3", 4, 10), objective="energy") == ("a", "k=1")
    assert chosen(("a", "k=3", 4, 10), objective="energy") == (None, "off")
