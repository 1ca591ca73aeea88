"""The recommendation, from cells of known cost and from predictions, with no other process."""

import json
import re

import polars as pl
import pytest
import yaml
from pytest import approx
from support.stored import LOAD, SERVER, Truth, usual_ms

from speccost import PredictedModel
from speccost.cli.compare import compare
from speccost.config.settings import Plan
from speccost.decision.option import SCHEDULE, Option
from speccost.decision.traffic import shares_of
from speccost.planning.decisions import Candidate
from speccost.planning.planner import Planner
from speccost.tables.acceptance import mean_answer_tokens

PREDICTED = {"name": "s", "kind": "prediction", "target": "qwen3-8b", "hardware": "h100", "draft": "eagle3"}
PREDICTED |= {"acceptance": {"mean_length": 2.7, "depth": 3}}
LLAMA = PREDICTED | {"target": "llama-3.3-70b", "quantization": "fp8"}
README_LOAD = {"requests_per_second": 5, "ms_per_token": 30, "input_tokens": 1000, "output_tokens": 400}


def fading(n, k, context):
    """k=3 is best at n=1 and 4, k=1 at n=16, and nothing pays at n=64."""
    return 20 + k * {1: 1, 4: 2, 16: 13, 64: 30}[n] + n / 4


def test_the_cheapest_subject_leads_wherever_it_is_listed(decide, here):
    wide = LLAMA | {"name": "wide", "tensor_parallel": 8, "load": README_LOAD | {"gpu_hour_price": 2}}
    few = LLAMA | {"name": "few", "hardware": "b200", "load": README_LOAD | {"gpu_hour_price": 20}}
    cheap = LLAMA | {"name": "cheap", "hardware": "h200", "load": README_LOAD | {"gpu_hour_price": 3}}
    found = decide(wide, few, cheap)
    own = found.table("options", ".").drop_nulls("verdict")
    assert own["subject"].to_list() == ["cheap", "wide", "few"] and own["gpus"].to_list() == [2, 8, 1]
    assert found["subject"] == "cheap" and found["price_per_million_tokens"] == approx(
        6 / (5 * 400 * 3600) * 1e6
    )
    assert re.search(r"<h1>Run llama-3.3-70b in FP8 on H200", (here / "results/report.html").read_text())
    assert decide(*(each | {"load": README_LOAD} for each in (wide, cheap, few)))["subject"] == "few"


def test_with_no_load_twice_the_gpus_must_be_twice_as_fast(decide):
    def truth(speed):
        return lambda kind: Truth(drift=1 / speed, run={"gpus": 2}) if kind.name == "two" else Truth()

    subjects = SERVER | {"name": "two", "gpus": 2}, SERVER
    assert decide(*subjects, truth=truth(1.5))["subject"] == "s"
    found = decide(*subjects, truth=truth(2.5))
    assert found["subject"] == "two" and set(found.table("backends", ".")["subject"]) == {"two"}


def test_subjects_under_other_traffic_are_not_ranked(decide):
    light = SERVER | {"name": "light", "load": LOAD | {"requests_per_second": 0.1}}
    found = decide(light, SERVER, SERVER | {"name": "also", "gpus": 1}, load=LOAD)
    assert found["subject"] != "light" and "does not rank light" in found.block


def test_many_subjects_get_a_line_each_and_one_block(decide):
    found = decide(*(PREDICTED | {"name": f"p{index}"} for index in range(14)), load=README_LOAD)
    assert len(found.printed.splitlines()) < 45 and found.printed.count("Recommendation") == 1


def test_the_best_estimate_wins_and_a_close_call_is_said(decide):
    """k=3 is 19% faster than k=1, which the noise cannot prove. Both clearly beat k=0."""
    truth = Truth(lambda n, k, _: {0: 20, 1: 22, 3: 27.5}[k], wobble=0.1)
    found = decide(SERVER, truth=truth, widths=[1])
    assert found["schedule"] == [[1, 1, 3], [2, 2, 0]] and found.table("plan")["k"].item() == 3
    assert (
        "Close call: it is not clearly better than k=1 at batch size 1 (1.55x against 1.84x)" in found.block
    )
    assert "Close call" not in decide(SERVER, truth=Truth(truth.ms), widths=[1]).block


def test_an_answer_on_the_edge_of_the_table_names_the_widths_to_add(decide):
    load = LOAD | {"requests_per_second": 100}
    narrow = decide(SERVER, widths=[1, 8], load=load)
    assert narrow["verdict"] == "inconclusive" and "at most" in narrow.block
    added = [int(each) for each in re.findall(r"\d+", re.search(r"Add (.*) to `widths`", narrow.block)[1])]
    wide = decide(SERVER, widths=[1, 8, *added], load=load)
    assert added[0] == 16 and wide["verdict"] == "speculate" and wide["gpus"] < narrow["gpus"] / 2


@pytest.mark.parametrize(
    "load", [README_LOAD, README_LOAD | {"requests_per_second": None, "concurrency": 300}]
)
def test_measuring_a_prediction_as_it_says_gives_its_answer(decide, load):
    predicted = decide(LLAMA | {"hardware": "h200"}, widths=[1, 2], load=load)
    (subject,) = yaml.safe_load(predicted.export("measure.yaml"))["subjects"]
    model = PredictedModel.of("h200", "llama-3.3-70b", "eagle3", 1280, quantization="fp8")
    truth = Truth(lambda n, k, _: model.fits(n, k) and model.step_ms(n, k), rate=0.742, run={"gpus": 1})
    measured = decide(subject | {"name": "m", "draft": "mtp"}, truth=truth)
    assert max(subject["widths"]) > 16 and measured["verdict"] == "speculate"


def test_an_unknown_energy_gain_is_not_no_gain(decide):
    config = {"load": LOAD | {"requests_per_second": 0.5}, "plan": {"objective": "energy"}}
    found = decide(SERVER, truth=Truth(idle_w=None), **config)
    assert set(found.table("plan")["verdict"]) == {"speculate"}
    assert (found["policy"], found["verdict"]) == ("k=3", "inconclusive") and "idle power" in found.block
    assert decide(SERVER, **config)["verdict"] == "speculate"


@pytest.mark.parametrize("load", [LOAD | {"input_tokens": 5000, "requests_per_second": 5}, None])
def test_a_length_between_two_contexts_is_priced_at_that_length(decide, load):
    """Speculation loses at 1,024 tokens, and pays at 5,050."""
    truth = Truth(lambda n, k, context: 5 + 6 * k + n * (0.1 + context / 500), conditions={"lengths": [5050]})
    between, exact = (
        decide(SERVER | {"name": name, "context": context}, truth=truth, load=load, widths=[1, 2, 4, 8, 64])
        for name, context in (("s", [1024, 32768]), ("exact", 5050))
    )
    assert between["verdict"] == "speculate" and between.table("plan")["k"][0] == 0
    assert [between[key] for key in ("policy", "schedule", "gpus")] == [
        exact[key] for key in ("policy", "schedule", "gpus")
    ]
    assert between["speedup"] == approx(exact["speedup"], rel=0.02)


def test_the_answer_states_the_context_that_its_figures_use(decide):
    load = LOAD | {"input_tokens": 3000, "requests_per_second": 2}
    found = decide(SERVER | {"context": 30720}, load=load)
    assert "Context: 30,720 tokens" in found.block and found["verdict"] == "inconclusive"
    assert "this load averages 3,050. Add 3072 to `context`" in found.block
    far, near = (decide(PREDICTED | {"name": "p", "context": each}, load=load) for each in (30720, None))
    assert far == near and far.block == near.block


@pytest.mark.parametrize(
    "subject",
    [
        SERVER | {"flavor": "sglang", "draft": "ngram"},
        SERVER | {"flavor": "llamacpp", "launch": None, "url": "http://127.0.0.1:1", "depth": 0},
        SERVER | {"flavor": "metrale"},
    ],
)
def test_a_server_that_takes_no_schedule_gets_one_depth(decide, subject):
    found = decide(subject, truth=Truth(fading), widths=[1, 4, 16])
    assert found["policy"] == "k=1" and "num_speculative_tokens_per" not in found.export("vllm.json")
    assert "takes no schedule. A schedule would give 2.21x with k=3 at batch size 1, not 1.62x" in found.block
    found = decide(subject, truth=Truth(fading))
    assert (found["policy"], found["verdict"]) == ("off", "inconclusive")
    assert "pays at batch sizes 1, 4 and 16, but no one depth" in found.block


def test_a_predicted_server_gets_only_what_it_can_run(decide):
    found = decide(PREDICTED | {"server": "sglang", "draft": "ngram"})
    assert found["policy"].startswith("k=") and "adaptive" not in found.export("serve.sh")
    # At this context a deeper draft pays more in wider batches, and TensorRT-LLM takes no such schedule.
    rising = PREDICTED | {"server": "trtllm", "target": "qwen3-30b-a3b", "context": 4096, "acceptance": 0.75}
    found = decide(rising, depths=[3, 5], widths=[1, 32])
    first, last = found.table("plan")["k"]
    assert first < last and found["policy"] != "plan" and "max_draft_len" in found.export("trtllm.yaml")


def test_a_schedule_is_called_one_and_the_gain_is_that_of_what_runs(decide):
    found = decide(SERVER, widths=[1, 2], truth=Truth(lambda n, k, _: 20 + k))
    assert "mtp at k=3 up to batch size 2, then off" in found["headline"] and found["policy"] == "plan"
    found = decide(SERVER | {"flavor": "llamacpp"}, widths=[1, 4, 16], truth=Truth(fading))
    gains = [1.7 * fading(n, 0, 0) / fading(n, 1, 0) for n in (1, 4, 16)]
    assert found.table("schedule")["scheduled_speedup"].to_list() == approx(gains)
    assert found["speedup"] == approx((gains[0] * gains[1] * gains[2]) ** (1 / 3))


def test_a_load_that_spans_the_crossover_gets_a_schedule(decide):
    load = LOAD | {"requests_per_second": 4, "ms_per_token": None}
    found = decide(
        SERVER, truth=Truth(lambda n, k, _: 20 + k * (1 if n <= 4 else 10)), widths=[1, 4, 5, 64], load=load
    )
    assert found["schedule"] == [[1, 4, 3], [5, 64, 1], [65, 65, 0]] and "per_batch_size" in found.export(
        "serve.sh"
    )


def test_a_tier_of_0_has_its_own_cost(decide):
    found = decide(SERVER, truth=Truth(fading))
    assert found["schedule"] == [[1, 4, 3], [5, 16, 1], [17, 65, 0]]
    assert found.table("schedule")["scheduled_speedup"][3] == approx(1 / 1.05, rel=1e-3)
    assert decide(SERVER, truth=Truth(fading, zero_tier=None))["policy"] == "off"


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("load", [LOAD | {"requests_per_second": 200}, None])
def test_drift_between_drafters_decides_nothing(decide, is_listed, load):
    """The better drafter was measured while the card was 30% slower."""

    def truth(kind):
        return Truth(rate=0.75, drift=1.3) if kind.drafter == "mtp" else Truth(rate=0.7)

    listed = [SERVER | {"draft": ["ngram", "mtp"]}]
    subjects = listed if is_listed else [SERVER | {"name": "n", "draft": "ngram"}, SERVER]
    assert decide(*subjects, truth=truth, load=load)["draft"] == "mtp"


def test_answers_count_by_their_categorys_share():
    kinds = [("short", 0.95, 20)] * 30 + [("long", 0.05, 400)] * 8
    tokens = [
        (at, name, share, position)
        for at, (name, share, count) in enumerate(kinds)
        for position in range(count)
    ]
    trace = pl.DataFrame(tokens, ["prompt", "category", "share", "position"], orient="row")
    counts = pl.DataFrame(
        [(*each[:2], 2, 2 * (each[2] - 1)) for each in kinds],
        ["category", "share", "prompts", "tokens"],
        orient="row",
    )
    assert mean_answer_tokens(trace) == mean_answer_tokens(counts) == approx(39)


def test_a_load_takes_its_answers_length_from_the_trace(decide):
    """The stored mean is that of the sample, in which rare categories have more than their share."""

    class Skewed(Truth):
        def trace(self, sweep):
            rows, stamp = super().trace(sweep)
            is_long = pl.col("batch") < 2
            tokens = pl.when(is_long).then(399.0).otherwise(19.0)
            skewed = pl.DataFrame(rows).with_columns(
                category=is_long.cast(pl.String),
                share=pl.when(is_long).then(0.05).otherwise(0.95),
                steps=tokens * pl.col("steps") / pl.col("tokens"),
                tokens=tokens,
            )
            return skewed.to_arrow(), stamp

    truth = Skewed(conditions={"answer_tokens": 115, "prompt_tokens": [1000]})
    assert "and 39 out" in decide(SERVER, truth=truth, load={"requests_per_second": 1}).block


@pytest.mark.parametrize(
    ("keys", "most"),
    [({}, 1024), ({"hardware": "a100"}, 256), ({"max_num_seqs": 2000}, 2000), ({"server": "sglang"}, 2048)],
)
def test_a_batch_is_no_larger_than_the_server_allows(decide, keys, most):
    load = {"concurrency": 3000, "input_tokens": 20, "output_tokens": 20}
    found = decide(PREDICTED | keys | {"target": "qwen3-0.6b"}, load=load)
    off, drafting = (
        found.table("capacity").filter(policy=each)["replicas"].item() for each in ("off", "k=3")
    )
    assert off == -(-3000 // most) and drafting == (63 if most == 2048 else off)
    assert ("--max-num-seqs 2000" in found.export("serve.sh")) == (most == 2000)


@pytest.mark.parametrize(
    ("subject", "load", "said"),
    [
        (
            PREDICTED,
            {"input_tokens": 26000, "output_tokens": 26000},
            "52,000 tokens with its answer, and the model takes 40,960",
        ),
        (SERVER, {"input_tokens": 800, "output_tokens": 500}, "the model takes 1,200"),
        (SERVER, {"ms_per_token": 1}, "even on an idle replica, and the limit is 1"),
    ],
)
def test_what_cannot_be_served_is_not_recommended(decide, subject, load, said):
    found = decide(subject, load=LOAD | load, truth=Truth(run={"gpus": 1, "max_tokens": 1200}))
    assert (found["verdict"], found["policy"], found["gpus"]) == (
        "infeasible",
        None,
        None,
    ) and said in found.block
    assert "Run " not in found.block and found.export("serve.sh") is found.export("vllm.json") is None


def test_nothing_is_recommended_where_no_batch_fits(decide):
    found = decide(SERVER, truth=Truth(lambda *_: None))
    assert (found["verdict"], found["policy"]) == ("infeasible", None) and "it is too wide" in found.block


def test_a_load_past_the_longest_context_still_gets_a_policy_for_now(decide):
    found = decide(SERVER, load=LOAD | {"input_tokens": 4000})
    assert (found["verdict"], found["gpus"]) == ("inconclusive", None) and found["policy"] != "off"
    assert "Add 4096 to `context`" in found.block and "For now" in found["headline"]


@pytest.mark.parametrize(("wobble", "verdict"), [(0.001, "speculate"), (0.1, "inconclusive")])
def test_a_gain_within_the_noise_is_not_taken_under_a_load(decide, wobble, verdict):
    found = decide(SERVER, truth=Truth(rate=0.2, wobble=wobble), load=LOAD | {"requests_per_second": 1})
    assert (found["verdict"], found["policy"]) == (verdict, "k=1" if verdict == "speculate" else "off")


def test_a_clear_loss_is_off_and_gives_the_break_even(decide):
    found = decide(SERVER, truth=Truth(rate=0.05), widths=[1])
    assert (found["verdict"], found["draft"]) == ("off", None) and found.export("serve.sh").endswith(
        'a/model "$@"\n'
    )
    assert (
        f"k=1 pays at an acceptance length above {usual_ms(1, 1, 0) / usual_ms(1, 0, 0):.2f}" in found.block
    )


@pytest.mark.parametrize(
    ("plan", "policy"),
    [
        ({}, "k=3"),
        ({"min_gain": 0.25}, "k=1"),
        ({"tolerance": {"stall": 0.2}}, "k=1"),
        ({"objective": "stall"}, "off"),
    ],
)
def test_a_load_obeys_the_plans_settings(decide, plan, policy):
    assert decide(SERVER, load=LOAD | {"requests_per_second": 1}, plan=plan)["policy"] == policy


def test_lengths_are_split_between_the_contexts_around_them():
    assert shares_of([256, 1024, 4096], [10, 640, 1024, 10**6]) == {256: 0.375, 1024: 0.375, 4096: 0.25}


def test_compare_tells_two_predictions_apart(decide, here, capsys):
    decide(PREDICTED, PREDICTED | {"name": "same"}, PREDICTED | {"name": "other", "hardware": "h200"})
    assert compare(["results/s", "results/same", "--check"]) == 0
    assert compare(["results/s", "results/other", "--check"]) == 1
    assert json.loads((here / "results/same/recommendation.json").read_text())["subject"] == "same"


def test_subjects_that_share_a_k0_say_that_their_figures_hold_drift(decide):
    def truth(kind):
        return Truth(drift=1.25, rate=0.8) if kind.name == "s" else Truth(rate=0.6)

    found = decide(SERVER | {"draft": "ngram"}, SERVER | {"name": "t"}, truth=truth, load=LOAD)
    assert found["subject"] == "s" and "t looks better only by drift" in found.block


def test_a_missing_price_leaves_the_ranking_open(decide):
    priced = PREDICTED | {"name": "priced", "load": README_LOAD | {"gpu_hour_price": 9}}
    found = decide(priced, PREDICTED, load=README_LOAD)
    assert found["verdict"] == "inconclusive" and "The cost of s is not known" in found["doubts"][0]


def test_a_schedule_that_ends_with_the_table_says_so(decide):
    assert "still pays at batch size 2, the largest" in decide(SERVER, widths=[1, 2]).block
    assert "still pays" not in decide(SERVER, truth=Truth(fading)).block


def test_an_objective_that_was_not_measured_leaves_a_saving_inconclusive(decide):
    found = decide(LLAMA | {"hardware": "h200"}, load=README_LOAD, plan={"objective": "energy"})
    assert (found["verdict"], found["gpus"]) == ("inconclusive", 2) and "weighs energy" in found["doubts"][0]


def test_a_tolerance_that_cannot_be_checked_is_not_called_infeasible(decide):
    plan, load = {"tolerance": {"energy": 0.05}}, LOAD | {"ms_per_token": 15}
    found = decide(SERVER, truth=Truth(watts=None), load=load, plan=plan)
    assert (found["verdict"], found["policy"]) == ("inconclusive", None) and "joules" in found["doubts"][0]


def test_an_inconclusive_subject_that_may_be_better_is_named(decide):
    open_ = LLAMA | {"name": "open", "hardware": "h200", "server": "sglang", "draft": "ngram"}
    weak = LLAMA | {"hardware": "h200", "acceptance": {"mean_length": 1.5, "depth": 3}}
    found = decide(open_, weak, widths=[1, 16, 256])
    assert found["verdict"] == "inconclusive" and found["doubts"][0].startswith("open may be better")


def test_subjects_within_each_others_noise_are_a_close_call_with_no_load(decide):
    def close_calls(rate):
        subjects = SERVER, SERVER | {"name": "t", "draft": "ngram"}
        rates = {"s": 0.7, "t": rate}
        return decide(*subjects, truth=lambda kind: Truth(rate=rates[kind.name], wobble=0.02))["close_calls"]

    assert "t" in close_calls(0.69) and "t" not in close_calls(0.3)


def test_a_gain_that_needs_more_replicas_is_no_doubt_and_says_why(decide):
    truth = Truth(lambda n, k, context: None if k and n > 4 else usual_ms(n, k, context))
    found = decide(SERVER, truth=truth, load=LOAD)
    assert found["verdict"] == "off" and "repeats" not in found.block and "pays" not in found.block


def test_a_faster_depth_that_the_objective_rejects_is_not_said_to_pay(decide):
    block = decide(SERVER, plan={"objective": "stall"}).block
    assert "Why not mtp at k=3? At batch size 1, " in block and "pays" not in block


def test_a_clear_gain_at_one_batch_size_is_not_lost_among_those_that_do_not_speculate():
    plain = Candidate(0, None, {"latency": 12})
    drafting = Candidate(2, None, {"latency": 10}, {"latency": 0.12}, 0.09, token_noise_against={0: 0.09})
    by_width = {1: drafting, 2: plain, 4: plain, 8: plain}
    schedule = Option(None, None, None, SCHEDULE, by_width, None, None).over(by_width)
    contest = Planner(Plan()).contest(schedule, plain, plain)
    assert contest.is_clear_gain and contest.noise == approx(0.15 / 4)
