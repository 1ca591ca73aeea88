"""Mixtures of experts against transformers."""

import json
from itertools import chain
from random import Random

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.cuda_shim import ShimOps
from support.models import error

from speccost.core.errors import Refusal
from speccost.engine.circuit import Circuit
from speccost.engine.cpu.ops import CpuOps
from speccost.engine.cuda.ops import CudaOps
from speccost.engine.decode import Decoder
from speccost.engine.session import Session
from speccost.engine.weights import load_weights, random_weights
from speccost.models import checkpoint
from speccost.models.routing import Likeness, Routing
from speccost.models.shape import Shape
from speccost.subjects.engine import sequences

QWEN = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
ARCHITECTURES = {
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3-unnormalised": ("qwen3_moe", QWEN),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 96}),
    "granite": ("granitemoe", models.GRANITE),
}
gpu = pytest.mark.gpu
DEVICES = [CpuOps, pytest.param(CudaOps, marks=gpu)]


def build(folder, name="qwen3"):
    family, overrides = ARCHITECTURES[name]
    reference = models.build(family, hidden_size=64, **overrides)
    return reference, checkpoint.cached(models.save(reference, folder))


@pytest.mark.parametrize(
    ("backend", "dtype", "bound"),
    [
        (CpuOps, "bfloat16", 1e-5),
        (CpuOps, "float32", 1e-5),
        pytest.param(ShimOps, "float16", 4e-3, marks=pytest.mark.shim),
        pytest.param(CudaOps, "float16", 4e-3, marks=gpu),
    ],
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_transformers(tmp_path, name, backend, dtype, bound):
    """In 16 bits a row may choose the other of two experts that all but tie, so there the median counts."""
    (reference, model), ops = build(tmp_path, name), backend(dtype)
    texts = models.random_texts([40, 6] if backend is ShimOps else [300, 6, 41])
    errors = [
        list(map(error, logits, models.reference_logits(reference, text)[-5:]))
        for text, logits in zip(
            texts, models.engine_logits(ops, load_weights(ops, model), texts, 5), strict=True
        )
    ]
    assert (np.max if backend is CpuOps else np.median)(errors) < bound
    assert model.shape.stored_weights == sum(each.numel() for each in reference.parameters() if each.ndim > 1)


@pytest.mark.hub
@pytest.mark.slow
def test_granites_logits_match_transformers():
    name, ops = "ibm-granite/granite-3.1-1b-a400m-instruct", CpuOps("bfloat16")
    text = transformers.AutoTokenizer.from_pretrained(name).encode(
        "The tide goes out twice a day, because " * 5
    )
    (logits,) = models.engine_logits(ops, load_weights(ops, checkpoint.fetch(name, weights=True)), [text], 8)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert error(logits, models.reference_logits(reference, text)[-8:]) < 1e-4


@pytest.mark.parametrize("backend", DEVICES)
def test_the_experts_touched_are_those_that_transformers_chooses(tmp_path, backend):
    (reference, model), prompts = build(tmp_path), models.random_texts([20, 9])
    decoder, counts = Decoder(*Session.load(backend("float16"), model, "ngram", None), prompts, 1, 0), []
    decoder.draft_alone()
    texts = [
        own[: len(prompt) + 1]
        for own, prompt in zip(decoder.ops.download(decoder.batch.tokens).tolist(), prompts, strict=True)
    ]
    plain = decoder.plain()
    for _ in range(3):
        decoder.step(), plain.step()
    scores = [reference(torch.tensor([text]), output_router_logits=True).router_logits for text in texts]
    for rows in (slice(-2, None), slice(-2, -1)):
        layers = [torch.cat([own[rows] for own in layer]) for layer in zip(*scores, strict=True)]
        counts.append(np.mean([len(layer.topk(3).indices.unique()) for layer in layers]))
    assert [decoder.experts_touched(), plain.experts_touched()] == counts and counts[0] > counts[1]


def test_a_circuit_writes_plain_output_on_every_lap_whatever_its_reference_does(tmp_path):
    reference, model = build(tmp_path / "target")
    draft = checkpoint.cached(models.save(models.blurred(reference, 0.004), tmp_path / "draft"))
    session, prompts, rng = (
        Session.load(CpuOps("bfloat16"), model, draft, None),
        models.random_texts([30] * 3),
        Random(0),
    )
    wanted = [list(chain(*own)) for own in models.decode(Decoder(*session, prompts, 0, 40), 30)]
    alone, ours = (Circuit(Decoder(*session, prompts, 3, 12)) for _ in range(2))
    plain, reached = ours.plain(), set()
    for _ in range(40):
        for circuit in [ours, *[plain] * rng.randrange(9)]:
            emitted = circuit.step().tolist()
            for text, end, (count, *tokens) in zip(
                wanted, circuit.decoder.batch.host_lengths - 30, emitted, strict=True
            ):
                assert tokens[:count] == text[end - count : end]
            assert circuit is plain or emitted == alone.step().tolist()
        reached.add(plain.decoder.batch.host_lengths[0])
    assert len(reached) > 3 and 33 < ours.mean_context < 39


def test_a_reference_that_chooses_other_tokens_leaves_the_committed_text(tmp_path):
    """In 16 bits that happens at a near tie. Here the reference can choose only the first token of the vocabulary."""
    session = Session.load(CpuOps("bfloat16"), build(tmp_path)[1], "ngram", None)
    alone, ours = (Circuit(Decoder(*session, models.random_texts([30] * 2), 2, 12)) for _ in range(2))
    plain = ours.plain()
    plain.decoder.target.vocab = 1
    for _ in range(20):
        assert ours.step().tolist() == alone.step().tolist()
        assert not plain.step()[:, 1].any()
        assert (ours.decoder.batch.tokens == alone.decoder.batch.tokens).all()


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize(("width", "depth"), [(1, 0), (1, 3), (8, 0), (8, 3)])
def test_random_weights_route_as_the_predictor_assumes(backend, width, depth):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "vocab_size": 300, "head_dim": 16}
    shape, ops = Shape.from_config(checkpoint.cached("qwen3-30b-a3b").config | sizes), backend("bfloat16")
    prompts = sequences.alike(range(300), width, 6, 0)
    decoder = Decoder(ops, random_weights(ops, shape, 0), "ngram", prompts, depth, 0)
    decoder.step()
    assert decoder.experts_touched() == pytest.approx(shape.routing.touched(width, depth + 1), rel=0.07)


def test_a_prefill_gives_the_same_logits_in_chunks_of_any_size(tmp_path):
    ops, texts = CpuOps("bfloat16"), models.random_texts([700, 700])
    weights, found = load_weights(ops, build(tmp_path)[1]), []
    for ops.prefill_rows in (50, CudaOps.prefill_rows):
        found.append(models.engine_logits(ops, weights, texts, 2))
    assert (found[0] == found[1]).all()


def test_with_nothing_alike_routing_is_the_coupon_collectors():
    for width, rows in ((1, 1), (1, 4), (32, 1), (2.5, 3)):
        assert Routing(128, 8).touched(width, rows, Likeness(0, 0)) == pytest.approx(
            128 * (1 - (15 / 16) ** (width * rows))
        )
    assert Routing(128, 8).touched(1, 1) == pytest.approx(8) and Routing(4, 4).touched(3, 2) == 4
    assert Routing(32, 8).touched(1, 4) == pytest.approx(17.7, rel=0.02)  # as transformers routes Granite


def test_sequences_are_distinct_though_there_are_few_prompts():
    answered = [
        ([index] * 200, list(range(100 * index, 100 * index + sequences.WRITTEN))) for index in range(3)
    ]
    texts = sequences.distinct(range(5000, 6000), [*answered, ([9], [9])], 60, 500, Random(0))
    assert {len(text) for text in texts} == {500} and len({text[-1] for text in texts}) == 60
    assert {text[-1] // 100 for text in texts[:3]} == {0, 1, 2}
    assert sequences.distinct(range(9), [([1, 2], [3])], 2, 4, Random(0)) == [[0, 1, 1, 2]] * 2


@pytest.mark.parametrize(
    ("more", "said"),
    [({"mlp_only_layers": [3]}, "dense layers"), ({"moe_intermediate_size": 100}, "multiples of 32")],
)
def test_what_the_kernels_cannot_run_points_to_the_other_kinds(tmp_path, more, said):
    (tmp_path / "config.json").write_text(json.dumps(checkpoint.cached("qwen3-30b-a3b").config | more))
    with pytest.raises(Refusal, match=f"{said}.*kind: server"):
        _ = checkpoint.cached(str(tmp_path)).shape


@pytest.mark.slow
def test_a_sweep_records_the_experts_and_follows_the_prompts(project, tmp_path):
    (project / "prompts.txt").write_text("\n".join(f"{index * 'Why? '}And {index}?" for index in range(8)))
    subject = {"kind": "engine", "device": "cpu", "target": build(tmp_path / "model")[1].name, "context": 64}
    subject |= {"acceptance": 0.5, "threads": 1, "draft": "ngram"}
    real = subject | {"name": "s", "prompts": "prompts.txt", "predict": "h100"}
    project.config |= {
        "subjects": [real, subject | {"name": "r", "weights": "random"}],
        "widths": [1, 4],
        "max_depth": 1,
    }
    project.run()
    assert "routing was assumed" in (project / "results/report.html").read_text()
    for name in "sr":
        touched = project.table(subject=name)["experts_touched"]
        assert touched[0] == 3 < touched[1] < touched[3] <= 12
    assert project.table()["context_tokens"].is_between(60, 68).all()
    assert project.table("roofline")["predicted_ms"].n_unique() == 4
    (project / "prompts.txt").write_text("\n".join(f"Other {index}" for index in range(8)))
    output = project.run("results/s/cost_table.csv", "results/r/cost_table.csv")
    assert "s: measuring 4 cells" in output and "r: measuring" not in output
