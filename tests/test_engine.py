"""The engine against transformers, on every backend."""

import weakref
from itertools import chain

import numpy as np
import pytest
import torch
import transformers
from support import models
from support.cuda_shim import ShimOps
from support.models import error

from speccost.core.errors import Refusal
from speccost.engine.batch import Opening
from speccost.engine.cpu.kernels import SEGMENT
from speccost.engine.cpu.ops import CpuOps
from speccost.engine.cuda.ops import CudaOps
from speccost.engine.decode import Decoder
from speccost.engine.model import Model
from speccost.engine.ops import Draw
from speccost.engine.weights import load_weights, random_weights
from speccost.models import checkpoint
from speccost.timing.stages import StageTimings

gpu, shim = pytest.mark.gpu, pytest.mark.shim
# The last figure bounds the logits' relative error.
BACKENDS = [
    pytest.param(CpuOps, "float32", 1e-5),
    pytest.param(CpuOps, "bfloat16", 1e-5),
    pytest.param(CpuOps, "float16", 1e-5),
    pytest.param(ShimOps, "float16", 4e-3, marks=shim),
    pytest.param(CudaOps, "float16", 4e-3, marks=gpu),
    pytest.param(CudaOps, "bfloat16", 3e-2, marks=gpu),
]
DEVICES = [CpuOps, pytest.param(CudaOps, marks=gpu)]


def scaled(scheme, **keys):
    return {"rope_parameters": {"rope_type": scheme, "rope_theta": 5000.0, "factor": 8.0, **keys}}


ARCHITECTURES = {
    "llama2": ("llama", {"num_key_value_heads": 6}),
    "llama2-linear": ("llama", scaled("linear")),
    "llama2-dynamic": ("llama", scaled("dynamic")),
    "llama3": (
        "llama",
        scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128),
    ),
    "smollm2": ("llama", {"tie_word_embeddings": True, "head_dim": 64}),
    "mistral": ("mistral", {"sliding_window": 512}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", scaled("yarn", original_max_position_embeddings=128)),
    "qwen2-yarn-spelled-out": (
        "qwen2",
        scaled(
            "yarn",
            original_max_position_embeddings=128,
            beta_fast=32,
            beta_slow=1.0,
            attn_factor=0.88,
            partial_rotary_factor=1.0,
        ),
    ),
    "qwen3": ("qwen3", {"head_dim": 128}),
}


def load(ops, *folders):
    return [load_weights(ops, checkpoint.cached(folder)) for folder in folders]


@pytest.mark.parametrize(("backend", "dtype", "bound"), BACKENDS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_match_transformers(tmp_path, architecture, backend, dtype, bound):
    family, overrides = ARCHITECTURES[architecture]
    reference, ops = models.build(family, **overrides), backend(dtype)
    (weights,) = load(ops, models.save(reference, tmp_path, max_shard_size="100KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    texts = models.random_texts([40, 4] if backend is ShimOps else [300, 4, 41])
    for text, logits in zip(texts, models.engine_logits(ops, weights, texts, 3), strict=True):
        assert error(logits, models.reference_logits(reference, text)[-3:]) < bound


@pytest.mark.parametrize(("backend", "bound"), [(CpuOps, 1e-4), pytest.param(CudaOps, 4e-3, marks=gpu)])
def test_long_contexts_match_transformers(tmp_path, backend, bound):
    reference, ops = models.build(max_position_embeddings=4096), backend("float16")
    (weights,) = load(ops, models.save(reference, tmp_path))
    texts = models.random_texts([4 * SEGMENT + 1, 7, SEGMENT, SEGMENT + 4])
    for text, logits in zip(texts, models.engine_logits(ops, weights, texts, 5), strict=True):
        assert error(logits, models.reference_logits(reference, text)[-5:]) < bound


def test_a_tokens_logits_do_not_depend_on_the_batch_or_the_depth(pair):
    ops, texts = CpuOps("bfloat16"), models.random_texts([SEGMENT + 2, 70, 2 * SEGMENT])
    (weights,) = load(ops, pair[0])
    for rows in (5, 60):
        for text, logits in zip(texts, models.engine_logits(ops, weights, texts, rows), strict=True):
            for back in (0, 3):
                assert (
                    logits[-1 - back] == models.engine_logits(ops, weights, [text[: len(text) - back]], 1)
                ).all()


@pytest.mark.hub
def test_smollm2_logits_match_transformers():
    name, ops = "HuggingFaceTB/SmolLM2-135M-Instruct", CpuOps("bfloat16")
    weights = load_weights(ops, checkpoint.fetch(name, weights=True))
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(name).encode(
        "The tide goes out twice a day, because " * 5
    )
    (logits,) = models.engine_logits(ops, weights, [text], 8)
    assert error(logits, models.reference_logits(reference, text)[-8:]) < 1e-4


@pytest.fixture(scope="module")
def greedy(pair):
    """Eight ragged prompts, and how transformers continues each."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(pair[0])
    prompts = models.random_texts([9, 2, 30, 17, 5, 64, 33, 12])
    texts = [list(prompt) for prompt in prompts]
    for text in texts:
        for _ in range(40):
            text.append(int(models.reference_logits(reference, text)[-1].argmax()))
    return prompts, [text[-40:] for text in texts]


@pytest.mark.parametrize("drafter", ["model", "ngram"])
@pytest.mark.parametrize("depth", range(5))
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_speculative_output_is_greedy_output(pair, greedy, width, depth, drafter):
    ops, (prompts, wanted) = CpuOps("bfloat16"), greedy
    target, draft = load(ops, *pair)
    decoder = Decoder(ops, target, draft if drafter == "model" else "ngram", prompts[:width], depth, 200)
    steps = models.decode(decoder, 40)
    assert [list(chain(*own))[:40] for own in steps] == wanted[:width]
    if drafter == "model" and width > 1:
        assert {len(step) for step in chain(*steps)} == set(range(1, depth + 2))


CUDA_CELLS = [pytest.param(CudaOps, n, k, 40, marks=gpu) for n in (1, 3, 8) for k in range(5)]


@pytest.mark.parametrize("drafter", ["model", "ngram"])
@pytest.mark.parametrize(
    ("backend", "width", "depth", "tokens"), [pytest.param(ShimOps, 2, 2, 8, marks=shim), *CUDA_CELLS]
)
def test_cuda_output_is_greedy_but_for_ties(pair, greedy, backend, width, depth, tokens, drafter):
    """In 16 bits, two logits within rounding of each other may come out in either order."""
    ops, prompts = backend("float16"), greedy[0][:width]
    reference = transformers.AutoModelForCausalLM.from_pretrained(pair[0])
    target, draft = load(ops, *pair)
    decoder = Decoder(ops, target, draft if drafter == "model" else "ngram", prompts, depth, 200)
    steps = models.decode(decoder, tokens)
    for prompt, own in zip(prompts, steps, strict=True):
        text = list(chain(*own))
        logits = models.reference_logits(reference, prompt + text)[len(prompt) - 1 : -1]
        assert (logits.max(1) - logits[np.arange(len(text)), text]).max() < 0.01
    if drafter == "model":
        assert max(map(len, chain(*steps))) == depth + 1


@pytest.mark.parametrize("backend", DEVICES)
def test_a_held_decoder_repeats_the_first_step_of_a_growing_one(pair, backend):
    ops = backend("float16")
    target, draft = load(ops, *pair)
    prefix, *tails = models.random_texts([50, 2, 2, 2, 2, 2])
    prompts = [prefix + tail for tail in tails]
    held = Decoder(ops, target, draft, prompts, 3, growth=0)
    alone = [models.decode(Decoder(ops, target, draft, [prompt], 3, 9), 1)[0] for prompt in prompts]
    for _ in range(3):
        assert models.decode(held, 1) == alone
    assert ops.download(held.batch.lengths).tolist() == [52] * 5


@pytest.mark.parametrize("backend", [*DEVICES, pytest.param(ShimOps, marks=shim)])
def test_a_saved_opening_and_a_plain_twin_change_no_token(pair, backend):
    ops = backend("bfloat16")
    target, draft = load(ops, *pair)
    (opening,) = models.random_texts([21])
    prompts, openings = [[*opening, ending, 7] for ending in (1, 2, 3)], (Opening(), Opening())
    Decoder(ops, target, draft, prompts[:1], 1, 40, openings)
    restored = Decoder(ops, target, draft, prompts, 3, 0, openings)
    plain = restored.plain()
    for ours, depth in ((restored, 3), (plain, 0), (restored, 3)):
        assert ours.step().tolist() == Decoder(ops, target, draft, prompts, depth, 0).step().tolist()


@pytest.mark.parametrize("backend", [CpuOps, pytest.param(CudaOps, marks=gpu)])
def test_an_opening_spares_the_longest_common_prefix(pair, backend, monkeypatch):
    ops, opening, chunks, read = backend("float16"), Opening(), [], Model.read
    (target,) = load(ops, pair[0])
    padding, tail = models.random_texts([700, 40])
    monkeypatch.setattr(Model, "read", lambda *given: (chunks.append(given[2].rows), read(*given)))
    monkeypatch.setattr(ops, "record", lambda work: work)  # or a capture's passes would count as prefill

    def prefill(prompt):
        """The shared tokens that were read, and the calls of `progress` for them."""
        chunks.clear()
        calls = []
        ours = Decoder(ops, target, None, [prompt], 0, 0, (opening, None), None, lambda: calls.append(1))
        counts = sum(chunks) - 1, len(calls) - 1
        fresh = Decoder(ops, target, None, [prompt], 0, 0)
        ours.step(), fresh.step()
        found, wanted = (ops.download(each.target.logits) for each in (ours, fresh))
        assert error(found, wanted) <= (0 if backend is CpuOps else 4e-3)
        return counts

    assert opening.nbytes == 0
    assert prefill(padding[:101]) == (99, 1)
    small = opening.nbytes
    assert prefill([*padding, 1, *tail]) == (640, 3)
    assert opening.nbytes > 5 * small > 0
    assert prefill([*padding, 2, *tail]) == (39, 1)
    assert prefill(padding[:333]) == (0, 0)
    assert prefill([*padding, 2, *tail]) == (0, 0)
    assert prefill(tail) == (38, 1)
    assert opening.nbytes < small


@pytest.mark.parametrize("backend", DEVICES)
def test_phases_switched_off_record_no_events(pair, backend, monkeypatch):
    ops, timings = backend("float16"), StageTimings()
    decoder = Decoder(ops, *load(ops, *pair), models.random_texts([9]), 2, growth=0)
    decoder.step(timings)
    assert list(timings.totals_ms()) == ["accept", "commit", "draft", "prepare", "verify"]
    monkeypatch.setattr(ops, "mark", lambda slot: pytest.fail("an event was recorded"))
    decoder.step()


def test_a_dropped_decoder_frees_its_caches_at_once(pair):
    ops = CpuOps("float16")
    decoder = Decoder(ops, *load(ops, *pair), [[1, 2, 3]], 2, 0, (Opening(), Opening()))
    decoder.plain().step()
    model = weakref.ref(decoder.target)
    del decoder
    assert model() is None


@pytest.mark.parametrize("padded", [0, 1])
def test_vocabularies_may_differ_by_padding(tmp_path, padded):
    ops, prompts = CpuOps("float32"), models.random_texts([8, 8])
    sizes = [{"vocab_size": 400} if index == padded else {} for index in range(2)]
    target, draft = load(ops, *(models.save(models.build(**size), tmp_path / str(size)) for size in sizes))
    plain, drafted = (models.decode(Decoder(ops, target, draft, prompts, k, 99), 20) for k in (0, 3))
    assert [list(chain(*own))[:20] for own in plain] == [list(chain(*own))[:20] for own in drafted]


@pytest.mark.parametrize("backend", [*DEVICES, pytest.param(ShimOps, marks=shim)])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_refused(tmp_path, backend, temperature):
    model, ops = models.build(), backend("float16")
    model.model.norm.weight.data[3] = float("nan")
    (weights,) = load(ops, models.save(model, tmp_path))
    with pytest.raises(Refusal, match="not finite"):
        Decoder(ops, weights, None, [[1, 2, 3]], 0, 0, draws=[Draw(temperature, 0.9, 5)]).step()


@pytest.mark.parametrize("backend", [*DEVICES, pytest.param(ShimOps, marks=shim)])
def test_random_weights_are_normal_seeded_and_give_finite_logits(pair, backend):
    ops, shape = backend("bfloat16"), checkpoint.cached(pair[0]).shape
    first, again, other = (ops.download(ops.random_matrix(128, 512, 0.02, seed)) for seed in (1, 1, 2))
    values = first.view("bfloat16").astype(float)
    assert (values.mean(), values.std()) == pytest.approx((0, 0.02), abs=3e-4)
    assert np.mean(abs(values) < 0.02) == pytest.approx(0.683, abs=0.01)
    assert (first == again).all() and (first != other).mean() > 0.99
    assert np.isfinite(models.engine_logits(ops, random_weights(ops, shape, 0), [[5, 6, 7]], 1)).all()
