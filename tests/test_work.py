"""The work that the engine does on CUDA, counted from what its kernels launch and load."""

from dataclasses import replace

import numpy as np
import pytest
from support import models
from support.cuda_reads import CountingOps
from support.cuda_shim import ShimOps

from speccost.config.settings import Measure
from speccost.engine.cpu.ops import CpuOps
from speccost.engine.ops import Cache, Span
from speccost.engine.session import Session
from speccost.models import checkpoint
from speccost.models.eagle import usual_for
from speccost.models.routing import Routing
from speccost.subjects.engine import prefill

shim = pytest.mark.shim
CONTEXT = 200


class PassLog(ShimOps):
    """Runs no kernel. Every pass of a model begins with one launch of `embed`, with a block for each row."""

    def __init__(self):
        super().__init__("bfloat16")
        self.passes, self.unrecorded, self._is_replaying = [], 0, False

    def launch(self, source, name, grid, threads, arguments):
        self.passes += [grid[0]] * (name == "embed")
        self.unrecorded += not self._is_replaying

    def record(self, work):
        def replay():
            self._is_replaying = True
            work()
            self._is_replaying = False

        return replay

    def linear(self, x, weight, out, add=False):
        pass


@pytest.fixture
def timed_once(monkeypatch):
    monkeypatch.setattr(prefill, "repeated", lambda once, *_: ([once()], []))
    return lambda session, prompt: prefill.time_prefill(session, prompt, None, Measure())


@pytest.mark.parametrize(
    ("tokens", "drafter", "passes"),
    [
        (64, None, [64]),
        (512, None, [512]),
        (5000, None, [2048, 2048, 904]),
        (512, "model", [512, 512]),
        (64, "head", [64, 64]),
        (3000, "head", [2048, 2048, 952, 952]),
    ],
)
def test_a_timed_prefill_has_no_spare_pass_and_runs_as_graphs(tmp_path, timed_once, tokens, drafter, passes):
    models.build(num_hidden_layers=7, max_position_embeddings=8192).config.save_pretrained(tmp_path)
    ops, target = PassLog(), checkpoint.cached(str(tmp_path))
    session = Session.load(ops, target, {None: None, "model": target, "head": usual_for(target)}[drafter], 0)
    ops.unrecorded = 0
    timed_once(session, [1] * tokens)
    assert ops.passes == passes and ops.unrecorded == 0


@pytest.mark.parametrize("tokens", [5, 256, 300])
def test_a_timed_prefill_ends_in_the_first_token(tmp_path, timed_once, monkeypatch, tokens):
    reference, ops, (prompt,) = models.build(), CpuOps("bfloat16"), models.random_texts([tokens])
    chosen = []
    monkeypatch.setattr(ops, "choose", lambda logits, *_: chosen.append(logits.copy()))
    timed_once(Session.load(ops, checkpoint.cached(models.save(reference, tmp_path)), None, None), prompt)
    assert models.error(np.concatenate(chosen), models.reference_logits(reference, prompt)[-1:]) < 1e-5


def cache_loads(name, start, rows):
    """How often attention loads each position's key and value, with one key head of the named model."""
    shape, ops = checkpoint.cached(name).shape, CountingOps("bfloat16")
    shape = replace(shape, heads=shape.heads // shape.kv_heads, kv_heads=1)
    both = ops.zeros((2, 1, 1, start + rows + 40, shape.head_dim), np.uint16)
    qkv, out = (ops.zeros((rows, size), np.uint16) for size in (shape.qkv, shape.heads * shape.head_dim))
    loads = ops.watch(both).loads
    ops.attend(qkv, shape, Span(np.array([start], np.int32), 0, rows), Cache(*both), out)
    return loads[:, 0, 0]


@shim
@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("depth", range(8))
def test_verifying_loads_each_key_and_value_once_at_any_depth(name, depth):
    """The last position is left out, since it also fills up the last tile."""
    loads, last = cache_loads(name, CONTEXT, depth + 1), CONTEXT + depth
    assert (loads[:, :last] == 1).all() and not loads[:, last + 1 :].any()


@shim
def test_a_prefill_loads_earlier_keys_once_for_128_queries():
    assert (cache_loads("llama-3.1-8b", 32, 64)[:, :32] == 64 * 4 / 128).all()


def expert_reads(rows):
    """The reads of both products' weights, by expert. Every row chooses the first expert and none the last."""
    ops, experts, hidden, inner = CountingOps("bfloat16"), 6, 192, 96
    shape = checkpoint.cached("qwen3-30b-a3b").shape
    shape = replace(shape, hidden=hidden, inner=inner, routing=Routing(experts, 2))
    scores = np.random.default_rng(0).random((rows, experts), np.float32)
    scores[:, 0], scores[:, -1] = 2, -1
    routes, gated = ops.routes(shape, rows), ops.zeros((2 * rows, inner), np.uint16)
    ops.route(scores, shape, Span(np.zeros(rows, np.int32), 0, 1), routes)
    gate_up, down = (
        ops.zeros((experts, *size), np.uint16) for size in ((2 * inner, hidden), (hidden, inner))
    )
    found = [ops.watch(gate_up)]
    ops.expand(ops.zeros((rows, hidden), np.uint16), gate_up, routes, gated)
    found.append(ops.watch(down))
    ops.contract(gated, down, routes, ops.zeros((1,), np.int32), ops.zeros((rows, hidden), np.float32))
    return found, np.isin(np.arange(experts), routes.choices)[:, None, None]


@shim
@pytest.mark.parametrize("rows", [1, 32, 33, 128])
def test_each_chosen_experts_weights_are_loaded_once_and_no_others(rows):
    products, is_chosen = expert_reads(rows)
    assert all((reads.loads == is_chosen).all() for reads in products)


@shim
def test_past_128_rows_an_experts_weights_are_loaded_again_only_by_the_next_block():
    products, is_chosen = expert_reads(300)
    for reads in products:
        assert (reads.loads[0] == 3).all() and (reads.loads[1:] == is_chosen[1:]).all()
        assert (reads.trips[1:] == is_chosen[1:]).all() and (reads.trips[0] == 1).all()
