"""Which prompts stand for a context, and what a file of them implies."""

from collections import Counter

import polars as pl
import pytest

from speccost.config.sampling import GREEDY, Sampling
from speccost.core.errors import Refusal
from speccost.subjects.config import parse_config
from speccost.tables.acceptance import from_batches
from speccost.traffic import summary
from speccost.traffic.filler import filler
from speccost.traffic.fit import Fitter, category_shares, topping_up
from speccost.traffic.loops import loop_start
from speccost.traffic.prompts import Prompt

WARM = Sampling(temperature=0.7)


def words(prompt):
    return sum(len((message["content"] or "").split()) + 3 for message in prompt.messages)


def prompt(length, row=0, **keys):
    text = " ".join(f"w{index}" for index in range(length))
    return Prompt(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}], row, **keys
    )


def fitter(lengths, limit=None, **keys):
    prompts = [prompt(length, row, **keys) for row, length in enumerate(lengths, 1)]
    return Fitter(prompts, words, words, limit, 100, 0)


@pytest.mark.parametrize(
    ("lengths", "context", "sources"),
    [
        ([20] * 50 + [1000] * 20 + [9000] * 5, 1024, {"own": 20}),
        ([20] * 50 + [1000] * 3 + [9000] * 5, 1024, {"own": 3, "padded": 50, "cut": 5}),
        ([100] * 20 + [6000] * 180, 4096, {"cut": 180}),
        ([20] * 5 + [3000] * 5, 32_000, {"padded": 10}),
        ([20] + [9000] * 5, 1024, {"padded": 1, "cut": 5}),
    ],
)
def test_every_prompt_of_a_context_is_about_that_long(lengths, context, sources):
    found = fitter(lengths).at(context)
    assert Counter(each.source for each in found) == sources
    assert [words(each.prompt) + 50 for each in found] == pytest.approx([context] * len(found), rel=0.2)
    for each in found:
        assert each.prompt.messages[0]["content"] == "Be brief."
        assert each.prompt.messages[-1]["content"].endswith(f"w{lengths[each.prompt.row - 1] - 1}")


def test_without_a_context_the_prompts_stay_as_they_are():
    assert sorted(words(each.prompt) for each in fitter([20, 9000]).at(None)) == [28, 9008]


def test_the_filler_is_text_that_does_not_repeat():
    text = filler(150_000)
    assert text.startswith(filler(1000)) and len(filler(3_000_000)) == 3_000_000
    assert len(set(text.split("\n\n"))) == len(text.split("\n\n")) and loop_start(text[:3000], 48) == 3000


def test_a_few_long_prompts_are_skipped_and_many_are_refused():
    few = fitter([20, 990, 950, 30], limit=1000, max_tokens=80)
    assert sorted(each.budget for each in few.usable) == [42, 80, 80]
    assert few.skipped == {"too long for the model's 1000 tokens": [2]}
    with pytest.raises(Refusal, match="2 of 3 prompts cannot be used: 2 too long"):
        fitter([20, 990, 5000], limit=1000).at(100)


def test_a_rare_category_gets_enough_prompts_and_counts_by_its_share():
    prompts = [prompt(5, row, category="rare" if row % 50 == 0 else "chat") for row in range(1000)]
    pool = Fitter(prompts, words, words, None, 100, 0).usable
    taken = pool[:32] + topping_up(pool, pool[:32])
    assert Counter(each.prompt.category for each in taken)["rare"] == 8
    rows = [
        (1, batch, name, 0.02 if name == "rare" else 0.98, 1, 100, 50 if name == "rare" else 100)
        for batch, name in enumerate(each.prompt.category for each in taken)
    ]
    names = ["k", "batch", "category", "share", "prompts", "tokens", "steps"]
    found = from_batches(pl.DataFrame(rows, names, orient="row"))
    assert found.frame["tokens_per_step"].item() == pytest.approx(100 / (0.98 * 100 + 0.02 * 50))
    assert found.by_category.select("category", "tokens_per_step").rows() == [("chat", 1), ("rare", 2)]


def test_many_small_categories_keep_their_share():
    prompts = [prompt(5, row, category="big" if row % 2 else f"small {row}") for row in range(400)]
    shares = category_shares(Fitter(prompts, words, words, None, 100, 0).usable)
    assert len(shares) == 16 and shares["big"] == 0.5 and shares["(all others)"] == 186 / 400


@pytest.mark.parametrize(("size", "context"), [(10, 256), (4000, 1024), (4300, 1024), (13_000, 3072)])
def test_the_default_context_is_that_of_the_prompts(size, context):
    prompts = [Prompt([{"role": "user", "content": "x" * each}]) for each in (5, size, size, 10**6)]
    assert summary.usual_context(prompts) == context


@pytest.mark.parametrize(("warm", "usual"), [(0, GREEDY), (2, GREEDY), (3, WARM), (10, WARM)])
def test_costs_are_measured_with_sampling_if_many_requests_sample(warm, usual):
    assert (
        summary.usual_sampling([prompt(1, sampling=WARM)] * warm + [prompt(1)] * (10 - warm), GREEDY) == usual
    )


def given(acceptance):
    subject = {"name": "s", "target": "a", "draft": "b", "acceptance": acceptance}
    return parse_config({"subjects": [subject]}).subjects[0].acceptance


@pytest.mark.parametrize(
    ("acceptance", "mean_length"),
    [
        ({"mean_length": 2.74, "depth": 3}, "2.74"),
        ({"cumulative": [0.8, 0.6, 0.45]}, "2.85"),
        ({"cumulative": "0.8, 0.6, 0"}, "2.40"),
        ({"conditional": [0.8, 0.6, 0.45]}, "2.50"),
        ([0.8, 0.75, 0.75], "2.85"),
        ("70%", "2.53"),
        (0, "1.00"),
    ],
)
def test_given_acceptance_says_what_it_implies(acceptance, mean_length):
    found = given(acceptance)
    assert f"mean length of {mean_length} at k=3" in found.describe(3)
    rates = found.rates if isinstance(found.rates, list) else [found.rates] * 3
    assert 1 + rates[0] * (1 + rates[1] * (1 + rates[2])) == pytest.approx(float(mean_length), abs=0.005)


@pytest.mark.parametrize(
    ("acceptance", "message"),
    [
        ([0.8, 0.6, 0.45], r"look cumulative.*mean length of 2\.85.*2\.50"),
        ({"mean_length": 2.7}, "mean_length with depth"),
        ({"mean_length": 4.5, "depth": 3}, "at most 4 tokens"),
        ({"cumulative": [0.5, 0.6, 0.4]}, "cannot rise"),
        ([0.5, 7, 0.1], r"acceptance.*at most 1"),
    ],
)
def test_doubtful_acceptance_is_refused(acceptance, message):
    with pytest.raises(Refusal, match=message):
        given(acceptance)


@pytest.mark.parametrize(("longest", "context"), [(4000, 1408), (7000, 2304), (40_000, 1408)])
def test_under_a_load_the_default_context_covers_the_prompts_but_not_a_long_tail(longest, context):
    prompts = [Prompt([{"role": "user", "content": "x" * size}]) for size in (3000, 4000, 4000, longest)]
    assert summary.covering_context(prompts, 400) == context
