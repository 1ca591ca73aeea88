"""EAGLE-3 heads against a plain torch reference."""

import os
from itertools import chain

import numpy as np
import pytest
import torch
from support import eagle, models
from support.cuda_shim import ShimOps
from support.models import error

from speccost.core.errors import Refusal
from speccost.core.runs import replay
from speccost.engine.batch import Opening
from speccost.engine.cpu.ops import CpuOps
from speccost.engine.cuda.ops import CudaOps
from speccost.engine.decode import Decoder
from speccost.engine.ops import Draw
from speccost.engine.session import Session
from speccost.engine.trace import accepted_runs, write
from speccost.engine.weights import check_tensors
from speccost.models import checkpoint
from speccost.models.drafter import drafter_for
from speccost.models.eagle import as_drafter, usual_for
from speccost.subjects.config import parse_config

TAPS = "eagle_aux_hidden_state_layer_ids"
# The layout, the reference's options, and what config.json says beyond those.
HEADS = {
    "authors": ("authors", {}, {}),
    "specforge": ("specforge", {"taps": (1, 3, 6)}, {"eagle_config": {TAPS: [0, 2, 5]}}),
    "qwen3": (
        "specforge",
        {"taps": (1, 3, 6), "model_type": "qwen3"},
        {"architectures": ["Qwen3ForCausalLM"], "target_layer_ids": [0, 2, 5]},
    ),
    "speculators": ("speculators", {"norm_before_residual": True, "own_embedding": True}, {}),
    "two-taps": ("speculators", {"taps": (0, 7), "norm_before_residual": False}, {TAPS: [7, 0]}),
    "whole-vocabulary": ("specforge", {"drafted": torch.arange(models.VOCAB), "attention_bias": True}, {}),
    "normed-intake": ("specforge", {"norm_before_fc": True, "num_hidden_layers": 2}, {}),
    "normed-taps-and-output": (
        "speculators",
        {"fc_norm": True, "norm_output": True, "norm_before_residual": True, "model_type": "qwen3"},
        {},
    ),
}
gpu = pytest.mark.gpu
BACKENDS = [
    (CpuOps, 1e-4),
    pytest.param(ShimOps, 0.01, marks=pytest.mark.shim),
    pytest.param(CudaOps, 0.01, marks=gpu),
]


def found(head, folder, *how, **more):
    target = checkpoint.cached(models.save(head.target[0], folder / "target"))
    return target, as_drafter(checkpoint.cached(eagle.save(head, folder / "head", *how, **more)), target)


def assert_drafts_as_the_reference(head, session, lengths, bound):
    ops, prompts = session.ops, models.random_texts(lengths)
    decoder = Decoder(*session, prompts, 3, 0)
    decoder.draft_alone()
    agreed = []
    tokens, logits = ops.download(decoder.batch.tokens), ops.download(decoder.drafter.model.logits)
    for index, prompt in enumerate(prompts):
        drafts, wanted = head.drafts(prompt, 3)
        agreed.append(tokens[index, len(prompt) :][:3].tolist() == drafts)
        assert not agreed[-1] or error(logits[index], wanted) < bound
    # A card's rounding may break a near tie the other way.
    assert agreed.count(False) <= (type(ops) is CudaOps)


@pytest.mark.parametrize(("backend", "bound"), BACKENDS)
@pytest.mark.parametrize("name", HEADS)
def test_drafts_match_the_reference(tmp_path, name, backend, bound):
    layout, options, more = HEADS[name]
    head = eagle.random_head(eagle.target(), **options)
    target, draft = found(head, tmp_path, layout, **more)
    check_tensors(draft)
    assert bool(draft.caveats) == ("eagle_config" in more)
    session = Session.load(backend("float16"), target, draft, None)
    assert_drafts_as_the_reference(head, session, [5, 9] if backend is ShimOps else [600, 5, 41], bound)


@pytest.mark.parametrize(
    ("more", "taps", "in_vllm"),
    [
        ({"eagle_config": {"layer_ids": [1, 3, 6]}}, (1, 3, 6), None),
        ({"eagle_config": {"layer_ids": [0, 7]}}, (0, 7), None),
        ({"eagle_config": {"layer_ids": [1, 3, 6]}, TAPS: [0, 1, 2]}, (0, 1, 2), None),
        ({"eagle_config": {"layer_ids": [1, 3, 6]}, "target_layer_ids": [0, 1, 2]}, (1, 2, 3), None),
        ({"eagle_config": {"layer_ids": [1, 3, 6], TAPS: [0, 2, 5]}}, (1, 3, 6), None),
        ({"eagle_config": {"layer_ids": [0, 2, 5], TAPS: [0, 2, 5]}}, (1, 3, 6), [0, 2, 5]),
    ],
)
def test_layer_ids_under_eagle_config_count_as_in_vllm(tmp_path, more, taps, in_vllm):
    target, draft = found(eagle.random_head(eagle.target(), taps=taps), tmp_path, **more)
    check_tensors(draft)
    assert draft.shape.taps == taps
    assert [f"vLLM would give it {in_vllm}" in each for each in draft.caveats] == [True] * bool(in_vllm)
    priced = drafter_for(draft.name, target.description).parts["intake"]
    assert priced.parameters == draft.shape.intake_weights


def test_a_head_reads_granites_hidden_states_at_their_own_scale(tmp_path):
    head = eagle.random_head(eagle.target("granitemoe", **models.GRANITE))
    session = Session.load(CpuOps("bfloat16"), *found(head, tmp_path), None)
    assert_drafts_as_the_reference(head, session, [30, 5], 1e-4)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return found(eagle.fitted(), tmp_path_factory.mktemp("fitted"))


@pytest.mark.parametrize("temperature", [0, 0.05])
def test_the_output_is_plain_output_and_the_replay_is_the_loops_own(fitted, temperature):
    """The first prompt ends just before the ring of taps wraps round."""
    session, prompts = Session.load(CpuOps("bfloat16"), *fitted, None), models.random_texts([250, 6, 30, 17])
    draws, budget = [Draw(temperature, seed=seed) for seed in range(4)], 60
    texts = write(Decoder(*session, prompts, 0, budget, draws=draws), [budget] * 4, set(), lambda: None)
    runs = accepted_runs(session, prompts, texts, 5, None, lambda: None)
    started = [[*prompt, text[0]] for prompt, text in zip(prompts, texts, strict=True)]
    for depth in range(1, 6):
        emitted = models.decode(Decoder(*session, started, depth, 6 * budget, draws=draws), budget)
        assert {len(step) for step in chain(*emitted)} >= {1, 2, depth + 1}
        for text, own, steps in zip(texts, runs, emitted, strict=True):
            assert list(chain(*steps))[: budget - 1] == text[1:]
            replayed = replay(own, depth)
            assert replayed == [len(step) for step in steps[: len(replayed)]] and sum(replayed) > budget - 8
    # A run is not the rest of the one before it, as it would be for a small model.
    assert any(0 < own[at] < 5 and own[at + 1] != own[at] - 1 for own in runs for at in range(budget - 6))
    for at in range(0, 50, 7):
        drafts, _ = eagle.fitted().drafts(prompts[2] + texts[2][:at], 5)
        assert runs[2][at] == np.cumprod(np.equal(drafts, texts[2][at : at + 5])).sum()


@pytest.mark.parametrize("backend", [CpuOps, pytest.param(CudaOps, marks=gpu)])
def test_a_shared_or_saved_opening_changes_no_draft(fitted, backend):
    session, (opening, other) = (
        Session.load(backend("float16"), *fitted, None),
        models.random_texts([300, 20]),
    )
    openings, bound = (Opening(), Opening()), 0 if backend is CpuOps else 0.01

    def logits(decoder):
        for _ in range(2):
            decoder.step(), decoder.plain().step()
        return session.ops.download(decoder.drafter.model.logits)

    for start, depth in ((opening, 4), (opening, 1), (opening[:90] + other, 2), (opening[:50], 3)):
        prompts = [[*start, ending, 7] for ending in (1, 2, 3)]
        together = logits(Decoder(*session, prompts, depth, 0, openings))
        for prompt, own in zip(prompts, together, strict=True):
            assert error(own, logits(Decoder(*session, [prompt], depth, 0))[0]) <= bound


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"hidden_size": 128}, "made for another target"),
        ({TAPS: [2, 2, 5]}, "must be different ones"),
        ({"eagle_config": {"layer_ids": [1, "3", 6]}}, "reads layers"),
        ({"parallel_drafting": True}, "EAGLE-3 and not peagle.*kind: server"),
        ({"architectures": ["DFlashDraftModel"]}, "EAGLE-3 and not dflash.*kind: server"),
        ({"draft_vocab_size": 100}, "lm_head.weight has shape"),
        ({"norm_before_fc": True}, "no tensor model.input_norm"),
    ],
)
def test_a_head_that_would_run_wrongly_is_refused(tmp_path, more, said):
    with pytest.raises(Refusal, match=said):
        check_tensors(found(eagle.random_head(eagle.target()), tmp_path, **more)[1])


def test_a_part_that_the_config_does_not_name_is_refused(tmp_path):
    head = eagle.random_head(eagle.target(), norm_before_fc=True)
    with pytest.raises(Refusal, match=r"no use for its tensor model\.input_norm"):
        check_tensors(found(head, tmp_path, norm_before_fc=False)[1])


def test_a_pickle_runs_no_code_and_offsets_stay_in_the_vocabulary(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    target, draft = found(eagle.random_head(eagle.target(), drafted=eagle.DRAFTED + 1), tmp_path, "authors")
    with pytest.raises(Refusal, match="d2t leads outside"):
        check_tensors(draft)
    torch.save({"fc.weight": Trap()}, draft.folder / "pytorch_model.bin")
    with pytest.raises(Refusal, match=r"cannot read pytorch_model\.bin: it holds posix\.mkdir"):
        check_tensors(as_drafter(checkpoint.cached(draft.name), target))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-8b", "qwen3-30b-a3b"])
def test_shipped_heads_are_of_the_usual_shape(name):
    target = checkpoint.cached(name)
    shape = as_drafter(checkpoint.cached(f"{name}-eagle3"), target).shape
    assert (
        shape.stored_weights == usual_for(target).shape.stored_weights and shape.limit == target.shape.limit
    )
    parts = drafter_for(f"{name}-eagle3", target.description).parts
    assert shape.stored_weights == sum(part.parameters for part in parts.values())
    if name == "qwen3-8b":  # Tengyunw/qwen3_8b_eagle3 has 799,493,246 bytes, with its norms and tables
        assert 2 * shape.stored_weights == pytest.approx(799_493_246, rel=1e-3) and shape.taps == (2, 18, 33)


@pytest.mark.slow
def test_a_fitted_head_is_swept_traced_again_when_deepened_and_confirmed(project, fitted):
    (project / "prompts.txt").write_text("\n".join(f"Question {index}?" for index in range(8)))
    subject = {
        "name": "s",
        "kind": "engine",
        "device": "cpu",
        "context": 40,
        "threads": 1,
        "prompts": "prompts.txt",
    }
    subject |= {"target": fitted[0].name, "draft": fitted[1].name, "acceptance_tokens": 40, "predict": "h100"}
    project.config |= {
        "subjects": [subject | {"sampling": {"temperature": 0.3}}],
        "widths": [2],
        "max_depth": 1,
    }
    project.run("results/s/cost_table.csv")
    project.config["max_depth"] = 2
    project.run()
    assert project.table("acceptance")["run"].max() == 2
    table = project.table()
    assert (table["tokens_per_step"].diff()[1:] > 0).all() and (table["draft_ms"][1:] > 0).all()
    assert project.table("roofline")["predicted_ms"].is_sorted()
    project.plan_depth(2)
    assert "prediction error" in project.run("confirm")


def test_the_export_names_the_head_as_vllm_does(fitted):
    subject = {
        "name": "s",
        "kind": "engine",
        "device": "cpu",
        "target": fitted[0].name,
        "draft": fitted[1].name,
    }
    (kind,) = parse_config({"subjects": [subject | {"acceptance": 0.5}]}).kinds()
    assert kind.capabilities(kind.check(3, True)).vllm_drafter == {
        "method": "eagle3",
        "model": fitted[1].name,
    }
