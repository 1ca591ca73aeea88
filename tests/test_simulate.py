"""`simulate` against queueing theory and a naive simulator, and a cost table as its model."""

import math
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean

import numpy as np
import polars as pl
import pytest
from pytest import approx
from support.grids import cells_of, cost, table_of, table_of_cells

from speccost import MeasuredModel, Unmeasured, simulate
from speccost.config.acceptance import expected_tokens
from speccost.core.provenance import PrefillCost, Replica
from speccost.core.runs import replay, runs_of
from speccost.core.store import Stamp, write_table
from speccost.planning.surface import Limits, Prefill, Step
from speccost.tables.acceptance import from_trace

SCHEDULE = {4: 4, 10: 2}
PROMPTS, ANSWERS = [100, 3000, 400, 800], [20, 60, 150, 8]


@dataclass
class Formula:
    base: float = 20
    row: float = 0.5
    cached: float = 0
    prefill_ms: float | None = 0.02
    bounds: Limits = field(default_factory=Limits)
    name, gpus, idle_w, accept = "formula", 2, 100, 0.7

    def step(self, n, k, context, is_drafting):
        ms = self.base + 2 * k + n * (self.row * (k + 1) + self.cached * context)
        return Step(ms, expected_tokens(self.accept, k), 0.4 * ms)

    def prefill(self, tokens, is_drafting):
        if self.prefill_ms is None:
            return None
        ms = self.base + self.prefill_ms * tokens
        return Prefill(ms, ms - self.base, 0.4 * ms)

    def limits(self, k, context, is_drafting):
        return self.bounds


def naive(model, requests, k, clients=0):
    """Step by step, with a coin for each draft. A request is (ms of arrival, prompt, answer)."""
    coins, unsent = random.Random(1), deque(requests[clients:] if clients else [])
    waiting, running, done, now = deque(requests[: clients or None]), [], [], 0.0
    while waiting or running:
        now = now if running else max(now, waiting[0][0])
        new, room = [], (model.bounds.max_width or math.inf) - len(running)
        while waiting and waiting[0][0] <= now and len(new) < room:
            if new and sum(each[1] for each in new) + waiting[0][1] > model.bounds.prefill_tokens:
                break
            new.append(waiting.popleft())
        depth = next((d for n, d in k.items() if len(running) <= n), 0) if isinstance(k, dict) else k
        context = fmean([each["prompt"] + each["written"] for each in running] or [0])
        now += model.step(len(running), depth, context, True).ms if running else model.base
        now += sum(model.prefill_ms * each[1] for each in new)
        for each in running:
            each["written"] += 1 + next((i for i in range(depth) if coins.random() >= model.accept), depth)
        running += [{"sent": a, "prompt": p, "answer": o, "first": now, "written": 1} for a, p, o in new]
        for each in [each for each in running if each["written"] >= each["answer"]]:
            running.remove(each)
            done.append(((now - each["first"]) / (each["answer"] - 1), each["first"] - each["sent"]))
            if unsent:
                waiting.append((max(now, waiting[-1][0] if waiting else 0) + 1e-3, *unsent.popleft()[1:]))
    tokens, firsts = np.array(done[clients : len(done) - clients]).T
    return tokens.mean(), np.percentile(tokens, 95), firsts.mean()


def figures(found):
    return found.ms_per_token, found.p95_ms_per_token, found.first_token_ms


@pytest.mark.parametrize(("k", "max_width"), [(0, 8), (3, None), (SCHEDULE, None)])
def test_a_replay_agrees_with_a_coin_for_each_draft(k, max_width):
    draws, model = random.Random(0), Formula(cached=1e-4, bounds=Limits(max_width))
    seconds = list(accumulate(draws.expovariate(3.5) for _ in range(4000)))
    prompts, answers = zip(*draws.choices(list(zip(PROMPTS, ANSWERS, strict=True)), k=4000), strict=True)
    found = simulate(model, input_tokens=prompts, output_tokens=answers, arrivals=seconds, k=k)
    mean, p95, first = naive(model, list(zip(np.array(seconds) * 1e3, prompts, answers, strict=True)), k)
    assert found.ms_per_token == approx(mean, rel=0.015)
    assert found.p95_ms_per_token == approx(p95, rel=0.04) and found.first_token_ms == approx(first, rel=0.05)
    steady = simulate(model, input_tokens=PROMPTS, output_tokens=ANSWERS, requests_per_second=3.5, k=k)
    assert steady.ms_per_token == approx(mean, rel=0.025) and steady.p95_ms_per_token == approx(p95, rel=0.05)


@pytest.mark.parametrize(
    ("k", "clients", "prompt"), [(0, 8, 1024), (0, 32, 1024), (0, 16, 8000), (3, 16, 2000)]
)
def test_clients_of_equal_lengths_move_in_waves(k, clients, prompt):
    model = Formula(cached=1e-4)
    found = simulate(model, input_tokens=prompt, output_tokens=64, concurrency=clients, k=k)
    mean, _, first = naive(
        model, [(i * 1e-3, prompt, 64) for i in range(clients)] + [(0, prompt, 64)] * 30 * clients, k, clients
    )
    assert found.ms_per_token == approx(mean, rel=0.02) and found.first_token_ms == approx(first, rel=0.1)
    cycle_ms = found.first_token_ms + 63 * found.ms_per_token
    assert found.requests_per_second == approx(1e3 * clients / cycle_ms)


@pytest.mark.parametrize("answer", [2, 6, 50])
def test_short_answers_pay_for_luck_and_overshoot(answer):
    found = simulate(Formula(), input_tokens=10, output_tokens=answer, concurrency=1, k=4)
    mean, p95, _ = naive(Formula(), [(0, 10, answer)] * 3000, 4, 1)
    assert found.ms_per_token == approx(mean, rel=0.02) and found.p95_ms_per_token == approx(p95, rel=0.07)


@pytest.mark.parametrize(("busy", "answers"), [(0.3, [11, 101, 491]), (0.6, 201), (0.85, [11, 101, 491])])
def test_processor_sharing_whatever_the_lengths(busy, answers):
    model = Formula(base=0, row=1, prefill_ms=None)
    found = simulate(model, input_tokens=1, output_tokens=answers, requests_per_second=busy * 5)
    assert found.mean_width == approx(busy / (1 - busy), rel=0.03)
    assert found.ms_per_token == approx(1 / (1 - busy), rel=0.03) and found.first_token_ms is None


def test_a_free_batch_is_infinite_servers_and_idles_as_they_do():
    model = Formula(row=0, prefill_ms=None)
    found = simulate(model, input_tokens=1, output_tokens=101, requests_per_second=0.5, gpu_hour_price=3)
    assert (found.ms_per_token, found.p95_ms_per_token, found.mean_width) == approx((20, 20, 1))
    watts = 100 * math.exp(-1) + 400 * (1 - math.exp(-1))
    assert found.kwh_per_million_tokens == approx(watts / 50.5 / 3.6, rel=0.015)
    assert found.price_per_million_tokens == approx(6 / (50.5 * 3600) * 1e6)
    assert "Prefill was not measured" in found.left_out[0]


@pytest.mark.parametrize("bounds", [Limits(max_width=1), Limits(cache_tokens=1200)])
def test_one_at_a_time_queues_as_md1_until_it_is_overloaded(bounds):
    model, lengths = Formula(row=0, bounds=bounds), {"input_tokens": 1000, "output_tokens": 49}
    found = simulate(model, **lengths, requests_per_second=0.6)
    assert found.first_token_ms == approx(40 + 1000 * 0.6 / (2 * 0.4), rel=0.05)
    over = simulate(model, **lengths, requests_per_second=1.1)
    assert over.is_overloaded and figures(over) == (None,) * 3
    assert over.max_requests_per_second == approx(1, rel=0.03)


def test_it_is_seeded_and_another_seed_says_the_same():
    load = {"input_tokens": PROMPTS, "output_tokens": ANSWERS, "requests_per_second": 7, "k": SCHEDULE}
    first, again, other = (simulate(Formula(), **load, seed=seed) for seed in (0, 0, 1))
    assert first == again != other and other.ms_per_token == approx(first.ms_per_token, rel=0.015)


@pytest.mark.parametrize(
    "wrong",
    [
        {"concurrency": None},
        {"requests_per_second": 1},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"concurrency": None, "requests_per_second": math.nan},
        {"concurrency": None, "arrivals": [0, 1], "input_tokens": [1, 2, 3]},
        {"concurrency": None, "arrivals": []},
        {"output_tokens": 1},
        {"input_tokens": []},
        {"input_tokens": 5000},
        {"k": -1},
        {"k": {0: 1}},
    ],
)
def test_refusals(wrong):
    with pytest.raises(ValueError):
        load = {"input_tokens": 10, "output_tokens": 10, "concurrency": 1} | wrong
        simulate(Formula(bounds=Limits(cache_tokens=4000)), **load)


def variant(context, widths=(1, 4, 16), draft="mtp", unfitting=()):
    costs = {(n, k): cost(10 + k + n * context / 1000) for n in widths for k in (0, 2)}
    costs |= {(n, k): {"status": "infeasible"} for n in unfitting for k in (0, 2)}
    return table_of(costs).with_columns(context=pl.lit(context), draft=pl.lit(draft))


def test_a_table_of_several_contexts_loads_as_one_model(tmp_path):
    table = pl.concat(variant(context, draft=draft) for draft in ("mtp", "ngram") for context in (1000, 3000))
    replicas = [
        Replica(
            context=1000,
            draft=draft,
            gpus=gpus,
            prefill=[PrefillCost(tokens=n, is_drafting=False, ms=n / 10) for n in (100, 3000)],
        )
        for draft, gpus in (("ngram", 1), ("mtp", 4))
    ]
    stamp = Stamp("", {"subject": "s", "replicas": [each.model_dump() for each in replicas]})
    write_table(tmp_path / "t.parquet", table.to_arrow(), stamp)
    model = MeasuredModel.load(tmp_path / "t.parquet", draft="mtp")
    found = simulate(model, input_tokens=1900, output_tokens=200, concurrency=1)
    assert figures(found) == approx((12, 12, 190)) and found.gpus == 4
    assert found.kwh_per_million_tokens is None and "joules of a step" in found.left_out[-1]
    assert MeasuredModel.load(tmp_path / "t.parquet", 3000, "mtp").cost(2, 0).latency == 16
    for ambiguous in (lambda: model.cost(1, 0), lambda: MeasuredModel.load(tmp_path / "t.parquet")):
        with pytest.raises(LookupError, match="1000, 3000"):
            ambiguous()


@pytest.mark.parametrize(
    ("widths", "load", "said"),
    [
        ((1, 4, 16), {"concurrency": 20}, "`widths` up to 32"),
        ((1, 4, 16), {"requests_per_second": 5}, "`widths` up to 32"),
        ((1, 4, 16), {"requests_per_second": 500}, "`widths` up to 64"),
        ((4, 16), {"requests_per_second": 1}, "Add 1 to `widths`"),
        ((1, 4, 16), {"concurrency": 1, "input_tokens": 1200}, "Add 1280 to `context`"),
        ((1, 4, 16), {"concurrency": 1, "input_tokens": [100] * 19 + [5000]}, "Add 5120 to `context`"),
        ((1, 4, 16), {"concurrency": 1, "k": 1}, "depth 1"),
    ],
)
def test_it_names_the_cells_that_it_lacks(widths, load, said):
    with pytest.raises(Unmeasured, match=said):
        simulate(
            MeasuredModel("m", variant(1000, widths)), **{"input_tokens": 1000, "output_tokens": 100} | load
        )


def test_a_width_that_does_not_fit_is_a_limit():
    model = MeasuredModel("m", pl.concat([variant(1000), variant(4000, (1, 4), unfitting=[16])]))
    near, between = (simulate(model, input_tokens=n, output_tokens=100, concurrency=16) for n in (1000, 1950))
    assert (near.mean_width, between.mean_width, between.ms_per_token) == approx((16, 4, 18), rel=0.01)
    assert "held to 4" in between.left_out[0]
    assert simulate(model, input_tokens=1950, output_tokens=100, requests_per_second=3).is_overloaded


def test_a_schedules_tier_of_0_pays_for_the_drafter():
    table = variant(1000).with_columns(zero_tier_speedup=pl.when(k=0).then(0.8))
    load = {"input_tokens": 950, "output_tokens": 100, "concurrency": 16}
    off, tier = (simulate(MeasuredModel("m", table), **load, k=k).ms_per_token for k in (0, {4: 2}))
    assert (off, tier) == approx((26, 26 / 0.8), rel=0.01)


def test_requests_that_draft_badly_set_the_p95():
    """Half of the requests keep a draft with chance 0.05, and half with 0.65."""
    coins, rows, paces = random.Random(0), [], []
    for prompt in range(200):
        matched = [coins.random() < (0.05, 0.65)[prompt % 2] for _ in range(200)]
        rows += [(prompt, at, each, False) for at, each in enumerate(matched)]
        paces.append(len(steps := replay(runs_of(matched), 3)) / sum(steps))
    trace = pl.DataFrame(rows, ["prompt", "position", "matched", "in_loop"], orient="row")
    table = table_of_cells(cells_of({(1, 0): cost(10), (1, 3): cost(12)}), from_trace(trace, 3), "trace")
    found = simulate(MeasuredModel("m", table), input_tokens=10, output_tokens=200, concurrency=1, k=3)
    assert found.ms_per_token == approx(12 * fmean(paces), rel=0.02) and found.ms_per_token < 10
    assert (
        found.p95_ms_per_token == approx(12 * np.percentile(paces, 95), rel=0.05)
        and found.p95_ms_per_token > 10
    )

    alike = pl.Series([coins.random() < 0.5 for _ in rows])
    assert from_trace(trace.with_columns(matched=alike), 3).scatter[3] < 0.03


def test_a_long_request_drafts_as_its_own_context_does():
    costs = {(1, 0): cost(10), (1, 3): cost(12)}
    table = pl.concat(
        table_of(costs, rate).with_columns(context=at) for at, rate in ((200, 0.7), (4100, 1e-9))
    )
    model, short = MeasuredModel("m", table), 12 / expected_tokens(0.7, 3)
    found = simulate(model, input_tokens=[100] * 9 + [4000], output_tokens=200, concurrency=1, k=3)
    assert found.ms_per_token == approx(0.9 * short + 0.1 * 12, rel=0.03)
    assert found.p95_ms_per_token == approx(12, rel=0.05)
