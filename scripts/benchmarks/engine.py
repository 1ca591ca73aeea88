"""The engine's step against transformers, in one process with the same threads.

    python scripts/benchmarks/engine.py [CONFIG]

It takes the first subject's shapes, context and grid. On a CPU the peer runs in float32.
"""

import sys
from functools import cached_property
from itertools import product
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

import psutil
import pynvml
import yaml
from common import ROOT, median_ms

from speccost import StageTimings
from speccost.core.files import read_text
from speccost.devices.cards import CARDS
from speccost.devices.discovery import ask, gpus_wanted, visible_gpus
from speccost.engine.decode import Decoder
from speccost.engine.ops import Draw
from speccost.engine.session import Session, make_ops, pick_dtype
from speccost.models.checkpoint import fetch_config
from speccost.models.eagle import as_drafter
from speccost.subjects.config import parse_config

GREEDY, SAMPLED = Draw(), Draw(temperature=0.7, top_p=0.9, top_k=50)
SPARE_BYTES = 1.6e9  # for the context, cuBLAS, the graphs and the buffers of a prefill


def card_here():
    return next((name for name, card in CARDS.items() if card.reported_as == visible_gpus()[0].name), None)


def free_bytes():
    """Asks NVML, so that this process does not yet hold the card. A GB10 shares the host's memory."""
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, visible_gpus()[0].handle)
    return memory.free if memory else psutil.virtual_memory().available


class Contest:
    def __init__(self, config):
        self.config = parse_config(config)
        self.subject = subject = self.config.subjects[0]
        self.on_cuda = bool(gpus_wanted(subject.device))
        target = fetch_config(subject.target)
        draft = "ngram" if subject.draft == "ngram" else as_drafter(fetch_config(subject.draft), target)
        self.models = [target] if draft == "ngram" else [target, draft]
        self.dtype = pick_dtype(subject.dtype, self.models[0], self.on_cuda)
        self.shapes, self._draft = [model.shape for model in self.models], draft
        self._free = self.on_cuda and free_bytes()
        self.grid = list(product(*subject.grid(self.config)))
        self.configs = [model.config for model in self.models]
        self.card = card_here() if self.on_cuda else None
        self.peak_gb_s = self.card and CARDS[self.card].bandwidth_gb_s

    def shortfall(self, n=1, context=None, ngram=False):
        """Why one side's weights and the caches of this batch do not fit on the card, or None if they do."""
        tokens, cached = n * (context or self.subject.context), self.shapes[: 1 if ngram else None]
        values = sum(shape.stored_weights for shape in self.shapes)
        needed = SPARE_BYTES + 2 * (values + tokens * sum(shape.cached_per_token for shape in cached))
        if self.on_cuda and needed > self._free:
            return f"it needs {needed / 1e9:.1f} GB, and the card has {self._free / 1e9:.1f} free"
        return None

    @cached_property
    def session(self):
        return Session.load(make_ops(self.dtype, self.on_cuda), self.models[0], self._draft, seed=0)

    @cached_property
    def peers(self):
        import peer

        where = ("cuda", self.dtype) if self.on_cuda else ("cpu", "float32")
        return [peer.build(config, *where) for config in self.configs]

    def prompts(self, n, context):
        rng, tokens = Random(0), range(min(model.shape.vocab for model in self.models))
        opening = rng.choices(tokens, k=context - 2)
        return [opening + rng.choices(tokens, k=2) for _ in range(n)]

    def ours(self, n, k, context=None, ngram=False, draw=GREEDY, openings=(None, None)):
        ops, target, draft = self.session
        prompts = self.prompts(n, context or self.subject.context)
        draws = [draw._replace(seed=seed) for seed in range(n)]
        return Decoder(ops, target, "ngram" if ngram else draft, prompts, k, 0, openings, draws)

    def theirs(self, n, k, context=None, ngram=False, draw=GREEDY, compiled=False):
        import peer

        target, draft, *_ = *self.peers, None
        step = peer.make_step(
            target, None if ngram else draft, n, k, context or self.subject.context, compiled, draw
        )
        for _ in range(2 if compiled else 0):
            step()  # the first compiles and the second records the graphs
        return step

    def modes(self, n, k, compiled):
        """Puts the peer in each of its ways to run experts in turn."""
        import peer

        if not (routing := self.models[0].shape.routing):
            yield ""
            return
        peer.assume_routing(self.peers[0], routing, n, k + 1, self.subject.context)
        for mode in peer.expert_modes(routing, n * (k + 1), compiled):
            self.peers[0].set_experts_implementation(mode)
            yield f", experts by {mode}"

    def fastest_peer(self, n, k, compiled, seconds):
        """Its milliseconds, and its mode."""
        return min(
            (
                median_ms(self.theirs(n, k, compiled=compiled), seconds),
                ("torch.compile" if compiled else "eager") + mode,
            )
            for mode in self.modes(n, k, compiled)
        )

    def bytes_touched(self, decoder):
        """By the target's pass, in its steps so far."""
        shape, size = self.models[0].shape, 4 if self.dtype == "float32" else 2
        weights = shape.streamed_weights + (decoder.experts_touched() or 0) * shape.expert_weights
        return size * weights + (2 if self.on_cuda else 4) * shape.cached_per_token * sum(
            decoder.batch.starts.tolist()
        )

    def ratio(self, cells):
        """The geometric mean of their step time over ours."""
        ratios, seconds = [], 0.15 if self.on_cuda else 1
        for n, k in cells:
            ours = median_ms(self.ours(n, k).step, seconds)
            theirs, peer = self.fastest_peer(n, k, False, seconds)
            ratios.append(theirs / ours)
            print(
                f"n={n:<3} k={k}  ours {ours:8.2f} ms  {peer} {theirs:8.2f} ms  {ratios[-1]:.2f}x", flush=True
            )
        return geometric_mean(ratios)

    def plain_step(self):
        """The milliseconds of n=1 k=0, and the GB/s at which it reads weights and cache."""
        ms = median_ms((decoder := self.ours(1, 0)).step, 1)
        return ms, self.bytes_touched(decoder) / ms / 1e6

    def phase_overhead(self):
        """What timing the phases adds to the shortest speculative step, as a share of it."""
        decoder, stages = self.ours(1, 1), StageTimings()

        def timed():
            decoder.step(stages)
            stages.take_totals_ms()

        return median(median_ms(timed, 0.1) / median_ms(decoder.step, 0.1) for _ in range(7)) - 1


if __name__ == "__main__":
    contest = Contest(
        yaml.safe_load(read_text(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "config/config.yaml"))
    )
    print(f"geometric mean against transformers: {contest.ratio(contest.grid):.2f}x")
    print("n=1 k=0: {:.2f} ms, reading at {:.0f} GB/s".format(*contest.plain_step()))
    print(f"phase timing adds {contest.phase_overhead():.2%}")
