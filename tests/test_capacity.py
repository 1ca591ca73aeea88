"""Replicas for a load."""

import math

import pytest
from pytest import approx
from support.grids import cost, table_of

from speccost import MeasuredModel, simulate
from speccost.capacity.table import capacity
from speccost.config.load import Load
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


def size(model, policies=(), **load):
    return capacity(model, Load(**load), **LENGTHS, policies={"off": 0} | dict(policies))


def test_the_replicas_are_the_fewest_that_meet_the_slo():
    model, policies = model_of(), {"off": 0, "k=3": 3, "plan": {4: 3, 64: 1}}
    found = size(model, policies, requests_per_second=40, ms_per_token=30, gpu_hour_price=2)
    for name, k in policies.items():
        row, count = found[name], found[name].replicas.value
        enough, fewer, most = (
            simulate(model, **LENGTHS, k=k, requests_per_second=rate)
            for rate in (40 / count, 40 / (count - 1), row.max_requests_per_second)
        )
        assert enough.p95_ms_per_token <= 30 < fewer.p95_ms_per_token
        assert most.p95_ms_per_token == approx(30, rel=0.04)
        figures = row.ms_per_token.value, row.mean_width, row.first_token_ms, row.kwh_per_million_tokens.value
        wanted = enough.ms_per_token, enough.mean_width, enough.first_token_ms, enough.kwh_per_million_tokens
        assert figures == approx(wanted, rel=0.02) and row.first_token_ms < row.p95_first_token_ms
        assert row.gpus == 2 * count
        assert row.price_per_million_tokens.value == approx(2 * row.gpus / (40 * 100 * 3600) * 1e6)
        assert len(row.curve) == 8 and all(
            each.ms_per_token.low < each.ms_per_token.high for each in row.curve
        )


@pytest.mark.parametrize("load", [{"requests_per_second": 400}, {"concurrency": 1000}])
def test_an_interval_is_what_a_slower_replica_would_show(load):
    row, slow = size(model_of(), **load, ms_per_token=30)["off"], model_of(slowdown=1.05)
    count, low, high = row.replicas
    assert low < count < high == approx(size(slow, **load, ms_per_token=30)["off"].replicas.value, rel=0.04)
    share = {name: math.ceil(n / count) if name == "concurrency" else n / count for name, n in load.items()}
    assert row.ms_per_token.high == approx(simulate(slow, **LENGTHS, **share).ms_per_token, rel=0.01)


def test_with_no_slo_replicas_keep_headroom_or_hold_every_client():
    row = size(model_of(), requests_per_second=1000)["off"]
    assert row.replicas.value == math.ceil(1000 / (0.85 * 1e3 / (20 + 99 * 36 / 64)))
    assert (row.limited_by, row.note) == ("saturation", None)
    assert size(model_of(), concurrency=130)["off"].replicas.value == 3


@pytest.mark.parametrize("widths", [(1,), (1, 2), (1, 4), (1, 4, 16)])
def test_the_count_keeps_within_the_measured_widths(widths):
    model = model_of(widths)
    row = size(model, requests_per_second=20)["off"]
    assert row.limited_by == "widths" and row.needed_width > widths[-1]
    assert simulate(model, **LENGTHS, requests_per_second=20 / row.replicas.value).ms_per_token


def test_what_cannot_be_sized_says_why():
    found = size(model_of(), {"k=2": 2, "k=3": 3}, requests_per_second=5, ms_per_token=18)
    assert [bool(each.replicas) for each in found.values()] == [False, False, True]
    assert "20.2 ms even on an idle replica" in found["off"].note and "depth 2" in found["k=2"].note
    short = size(model_of(context=256), requests_per_second=5)["off"]
    assert "Add 1152 to `context`" in short.note and not short.curve
    assert size(model_of((16, 64)), requests_per_second=1)["off"].is_too_narrow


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
    found = size(model_of(**facts), requests_per_second=0.5, gpu_hour_price=1)["off"]
    assert getattr(found, column) is None and said in " ".join(found.left_out)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"requests_per_second": 1e-300}, "at least 1e-06"),
        ({"gpu_hour_price": -1}, "0 or more"),
        ({"output_tokens": [1] * 9999 + [2]}, "1% of output_tokens"),
    ],
)
def test_simulate_refuses_absurd_input(keys, said):
    with pytest.raises(ValueError, match=said):
        simulate(model_of(), **LENGTHS | {"requests_per_second": 1} | keys)


@pytest.mark.parametrize(
    "arrivals", [{"requests_per_second": 5}, {"concurrency": 3}, {"arrivals": range(100)}]
)
@pytest.mark.parametrize("k", [0, 3])
def test_nearly_all_answers_may_be_one_token_long(arrivals, k):
    found = simulate(model_of(), input_tokens=1000, output_tokens=[1] * 99 + [50], k=k, **arrivals)
    assert 5 < found.ms_per_token < 100
