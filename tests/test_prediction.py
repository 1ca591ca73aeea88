"""PredictedModel, and the script that calibrates it."""

import csv
import math
import re
import subprocess
import sys

import calibrate
import numpy as np
import pytest
from benchmarks.prediction import speedups
from support import configs

from speccost import Cost, Evaluator, PredictedModel, RooflineModel, simulate
from speccost.core.errors import Refusal
from speccost.devices.cards import CARDS
from speccost.prediction.calibration import shipped

LOAD = {"input_tokens": 2000, "output_tokens": 400}


@pytest.mark.parametrize("card", ["h200", "b200"])
@pytest.mark.parametrize(
    ("target", "quantization"), [("qwen3-30b-a3b", None), ("gpt-oss-120b", None), ("llama-3.3-70b", "fp8")]
)
def test_todays_models_are_priced_under_load_with_a_head(card, target, quantization):
    model = PredictedModel.of(
        card, target, "eagle3", 2200, {"mean_length": 2.74, "depth": 3}, quantization=quantization
    )
    plain, drafted = (simulate(model, **LOAD, concurrency=2, k=k) for k in (0, 3))
    assert model.step_ms(1, 0) < plain.ms_per_token < 3 * drafted.ms_per_token < 3 * plain.ms_per_token
    assert drafted.kwh_per_million_tokens is None and drafted.gpus == 1


@pytest.mark.parametrize("card", CARDS)
def test_a_prediction_lies_above_the_roofline_and_rises_with_width_and_depth(card):
    model, floor = (kind.of(card, "qwen3-8b", "eagle3") for kind in (PredictedModel, RooflineModel))
    cells = [[(n, k) for k in (0, 1, 7)] for n in (1, 8, 32)]
    ms = np.array([[model.step_ms(*cell) for cell in row] for row in cells])
    assert (ms > [[floor.step_ms(*cell) for cell in row] for row in cells]).all()
    assert (np.diff(ms, axis=0) > 0).all() and (np.diff(ms, axis=1) > 0).all()


def test_it_is_a_cost_model_without_joules():
    model = PredictedModel.of("h100", "qwen3-8b", "dspark", acceptance=0.5)
    assert model.cost(4, 1) == Cost(model.step_ms(4, 1) / 1.5, 4, model.memory_gib(4, 1), None)
    assert model.basis(4, 1) == "prediction" and Evaluator([model]).best(4, 1) == "h100 (prediction)"
    assert model.cost(4096, 0) == Cost.infinite() and model.step_ms(4096, 0) == math.inf
    for silent, k in (
        (model, 8),
        (PredictedModel.of("h100", "qwen3-8b", "eagle"), 1),
        (PredictedModel.of("h100", "qwen3-8b", acceptance=0.5), 1),
    ):
        with pytest.raises(LookupError):
            silent.cost(1, k)


def test_a_small_model_is_as_dear_as_it_was_measured_to_be():
    model = PredictedModel.of("h100", "qwen3-8b", "qwen3-0.6b", acceptance=0.7)
    assert model.draft_ms(1, 1) / model.verify_ms(1, 0) == pytest.approx(0.375, abs=0.02)
    best = min(range(8), key=lambda k: model.cost(1, k).latency)
    assert best == 2 and model.cost(1, 0).latency / model.cost(1, 2).latency == pytest.approx(1.25, abs=0.08)


def test_a_block_drafters_cost_barely_moves_with_depth():
    block, chain = (PredictedModel.of("h100", "qwen3-8b", draft) for draft in ("dflash", "eagle3"))
    assert block.draft_ms(1, 15) < 1.1 * block.draft_ms(1, 3) and chain.draft_ms(1, 15) > 4 * chain.draft_ms(
        1, 3
    )
    assert 0 == block.draft_ms(1, 0) < block.draft_ms(1, 15) < 0.25 * block.step_ms(1, 15)


def test_drafts_cost_experts_more_at_one_sequence():
    dense, sparse = (PredictedModel.of("h200", target, "ngram") for target in ("qwen3-32b", "qwen3-30b-a3b"))
    assert dense.verify_ms(1, 3) < 1.02 * dense.verify_ms(1, 0) and sparse.verify_ms(
        1, 3
    ) > 1.3 * sparse.verify_ms(1, 0)


def test_more_gpus_share_the_memory_and_less_than_share_the_time():
    one, four = (PredictedModel.of("h200", "qwen3-32b", tensor_parallel=gpus) for gpus in (1, 4))
    assert four.memory_gib(8, 0) == pytest.approx(one.memory_gib(8, 0) / 4)
    assert one.step_ms(8, 0) / 4 < four.step_ms(8, 0) < one.step_ms(8, 0) / 2


def test_the_replica_holds_what_fits(tmp_path):
    target = configs.save(tmp_path, configs.QWEN_HYBRID)
    model, narrow = (PredictedModel.of("h100", target, "mtp", 4096, kv_cache=kind) for kind in (None, "fp8"))
    replica = model.replica(depth=3)
    for tokens, k in ((replica.cache_tokens, 0), (replica.drafting_cache_tokens, 3)):
        assert model.step_ms(tokens // 4096, k) < math.inf == model.step_ms(tokens // 4096 + 1, k)
    assert 2 * replica.drafting_cache_tokens < replica.cache_tokens < narrow.replica().cache_tokens
    plain, drafting = (each for each in replica.prefill if each.tokens == 4096)
    assert plain.stall_ms < plain.ms < drafting.ms and replica.gpus == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hardware": "h900"}, "is not among h100"),
        ({"tensor_parallel": 3}, "does not divide the target's heads. Set it to 1 or 2 or 4 or 8"),
        ({"tensor_parallel": 16}, "more than a node's"),
        ({"tensor_parallel": 0}, "tensor_parallel: "),
        ({"hardware": "gb10", "tensor_parallel": 2}, "needs a link"),
        ({"target": "llama-3.3-70b"}, "set `tensor_parallel` to 2, or set a narrower `quantization`"),
        ({"draft": "mtp"}, "no MTP module"),
        ({"draft": "llama-3.2-1b"}, "another tokenizer"),
        (
            {"quantization": "nvfp4"},
            "h100 has no nvfp4 arithmetic. Set `quantization` to one of none, fp8, int4, mxfp4",
        ),
        ({"hardware": "a100", "quantization": "fp8"}, "a100 has no fp8"),
        ({"quantization": "int8"}, "'int4'"),
        ({"kv_cache": "int4"}, "kv_cache: "),
        ({"server": "ollama"}, "'sglang'"),
        ({"context": 50_000}, "requests, to 40,960 tokens"),
        ({"acceptance": {"mean_length": 5, "depth": 3}}, "at most 4 tokens"),
        ({"acceptance": [0.8, 0.55, 0.35]}, "look cumulative"),
    ],
)
def test_bad_input_is_refused_with_the_mend(keys, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        PredictedModel.of(**{"hardware": "h100", "target": "qwen3-8b"} | keys)


def test_a_head_for_another_target_and_a_depth_past_its_block_are_refused(tmp_path):
    head = configs.shipped("llama-3.1-8b") | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    with pytest.raises(Refusal, match="another target: its vocabulary is 128256"):
        PredictedModel.of("h100", "qwen3-8b", configs.save(tmp_path, head))
    with pytest.raises(Refusal, match="keep the depth to 15"):
        PredictedModel.of("h100", "qwen3-8b", "dflash").step_ms(1, 16)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, []),
        ({"hardware": "RTX 5090"}, ["card rtx-5090"]),
        (
            {"hardware": {"name": "h100", "bandwidth_gb_s": 1000, "tflops": 100}},
            ["card h100", "no memory_gib"],
        ),
        ({"hardware": "l40s", "tensor_parallel": 2}, ["card l40s", "PCIe"]),
        ({"quantization": "int4"}, ["int4"]),
        ({"context": 32768}, ["32,768"]),
        ({"target": "qwen3-0.6b"}, ["smallest"]),
        ({"draft": "dspark"}, ["dspark"]),
        ({"target": configs.NEMOTRON}, ["Mamba"]),
        (
            {"target": configs.shipped("qwen3-8b") | {"quantization_config": {"quant_algo": "NVFP4"}}},
            ["unpack"],
        ),
    ],
)
def test_it_says_what_lies_outside_the_calibration(tmp_path, keys, said):
    keys = {"hardware": "h100", "target": "qwen3-8b", "context": 2048} | keys
    if isinstance(keys["target"], dict):
        keys["target"] = configs.save(tmp_path, keys["target"])
    model = PredictedModel.of(**keys)
    outside = model.outside_at(model.context)
    assert len(outside) == len(said) and all(word in line for word, line in zip(said, outside, strict=True))


def test_the_stated_error_of_a_speedup_covers_the_published_ones():
    misses = [abs(math.log(each.predicted / each.published)) for each in speedups()]
    assert max(misses) <= shipped().speedup_spread + 0.02 and np.median(misses) < 0.15


def test_the_fit_finds_the_constants_that_made_its_rows(tmp_path):
    configs.save(tmp_path / "model", configs.shipped("qwen3-8b"))
    rows = [
        {"model": "model", "quantization": "none", "hardware": card, "server": "vllm", "tensor_parallel": 1}
        | {
            "input_tokens": 1024,
            "output_tokens": 128,
            "concurrency": n,
            "first_token_ms": 1,
            "ms_per_token": 1,
        }
        for card in ("a100", "h100", "b200")
        for n in (1, 2, 8)
    ]
    with (tmp_path / "times.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows * 40)
    runs, start = calibrate.Runs(tmp_path / "times.csv", tmp_path), np.log(calibrate.START)
    runs.measured = runs.errors(np.log(calibrate.START._replace(bandwidth=0.6)))
    logs = calibrate.fit(runs, np.ones(len(runs.rows), bool), start, runs.slopes(start))
    assert math.exp(logs[0]) == pytest.approx(0.6, abs=0.02) and abs(runs.errors(logs)[:, 0]).max() < 0.02


def test_predicting_imports_nothing_heavy():
    code = (
        "import sys, speccost; speccost.PredictedModel.of('b200', 'gpt-oss-120b', 'eagle3').step_ms(8, 3);"
        "assert not {'torch', 'scipy', 'numba', 'polars', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
