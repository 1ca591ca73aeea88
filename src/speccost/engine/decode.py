"""The speculative decode loop.

Sequence s has committed tokens[s, :lengths[s]]. The target has cached all but the last of them.
A step writes k drafts past the length, has the target predict after the
last token and after each draft, and commits the drafts that it predicted plus its own next token.
Rollback is free: whatever lies past the length is overwritten before it is read again.

Drafts are always greedy. Under sampling the target's prediction is its draw for that position, so the text
is the one that plain decoding would write from the same seeds.
"""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from speccost.core.errors import Refusal
from speccost.engine.batch import Batch, Progress, Prompts
from speccost.engine.drafters import Draft, Openings, is_head, least_prompt, make_drafter
from speccost.engine.model import Model
from speccost.engine.ops import COLDEST, Array, Draw, Ops
from speccost.engine.weights import Weights
from speccost.timing.stages import StageTimings


class Decoder:
    """Decodes prompts of at least `least_prompt` tokens, with room for each to grow by `growth` tokens.

    With no growth the decoder holds still: every step is rolled back after it has run, so that each
    starts from the same context. `draws` has one for each prompt, and `progress` is called after each chunk
    of the prefill.
    """

    def __init__(
        self,
        ops: Ops,
        target: Weights,
        draft: Draft,
        prompts: Prompts,
        depth: int,
        growth: int,
        openings: Openings = (None, None),
        draws: Sequence[Draw] | None = None,
        progress: Progress = lambda: None,
    ) -> None:
        self.ops, self.depth, self.growth, self.advance = ops, depth, growth, growth > 0
        width, lengths = len(prompts), [len(prompt) for prompt in prompts]
        if min(lengths) < (least := least_prompt(is_head(draft), depth)):
            raise ValueError(f"a prompt needs at least {least} tokens")
        self.capacity = max(lengths) + growth + depth + 1
        self.batch = Batch(ops, prompts, lengths, self.capacity)
        self.target = Model(ops, target, width, self.capacity, depth + 1)
        if draws is not None and len(draws) != width:
            raise ValueError(f"{width} prompts need as many draws, not {len(draws)}")
        if draws and any(draw.temperature >= COLDEST for draw in draws):
            self.target.draws = ops.upload(np.array(draws, np.float64))
        self.drafter = make_drafter(ops, draft, self.target, width, self.capacity, depth) if depth else None
        if self.drafter:
            self.drafter.prefill(self.batch, self.target, openings, progress)
        else:
            self.batch.prefill(self.target, openings[0], progress)
        self._record(self.batch.tokens)

    def _record(self, text: Array) -> None:
        """Prepare the stages of a step, which commits its tokens to `text`."""
        # No stage refers to the decoder: in a cycle, its caches would outlive it until the next collection.
        ops, batch, rows = self.ops, self.batch, self.depth + 1
        self.emitted = ops.mailbox((len(batch.tokens), rows + 1))
        self.stages: dict[str, Callable[[], None]] = {}
        if self.drafter:
            self.stages["draft"] = ops.record(
                partial(self.drafter.propose, batch.tokens, batch.lengths, self.depth)
            )
        self.stages["verify"] = ops.record(
            partial(self.target.predict, batch.tokens, batch.span(-1, rows), rows, batch.predicted)
        )
        self.stages["accept"] = partial(
            ops.accept, text, batch.predicted, batch.lengths, self.advance, self.emitted
        )
        self.steps, self._touched_before = 0, int(ops.download(self.target.touched)[0])

    def experts_touched(self) -> float | None:
        """In a layer of the target, as the mean of the steps so far."""
        shape, touched = self.target.weights.shape, int(self.ops.download(self.target.touched)[0])
        return (touched - self._touched_before) / (self.steps * shape.layers) if shape.routing else None

    @property
    def mean_context(self) -> float:
        return float(self.batch.host_lengths.mean())

    def plain(self) -> Self:
        """A decoder at depth 0 over this one's prompts, caches and buffers. It needs no more memory.

        It reads the text that this one has committed and never writes it, since in 16 bits the two can choose
        different tokens. So it must not run ahead of this one.
        """
        plain = copy.copy(self)
        plain.depth, plain.drafter, plain.batch, plain.target = (
            0,
            None,
            self.batch.rewound(),
            copy.copy(self.target),
        )
        plain.target.taps, plain.target.touched = None, self.ops.zeros((1,), np.int32)
        plain._record(self.batch.predicted)
        return plain

    def step(self, timings: StageTimings | None = None) -> NDArray[Any]:
        """Run one step, with one synchronization. Each row is a count of tokens, then those tokens."""
        ops, began = self.ops, time.perf_counter()
        if self.advance and self.batch.host_lengths.max() + self.depth >= self.capacity:
            raise IndexError("the sequences have no room for another step")
        if timings:
            ops.mark(0)
        prepared = time.perf_counter()
        for slot, stage in enumerate(self.stages.values(), 1):
            stage()
            if timings:
                ops.mark(slot)
        ops.synchronize()
        finished = time.perf_counter()
        emitted = self.emitted.copy()
        if emitted.min() < 0:
            raise Refusal(f"the model's logits are not finite in {ops.dtype}; try `dtype: bfloat16`")
        self.steps += 1
        if self.advance:
            self.batch.host_lengths += emitted[:, 0]
        if timings:
            timings.push("commit", (time.perf_counter() - finished) * 1e3)
            timings.push("prepare", (prepared - began) * 1e3)
            for slot, name in enumerate(self.stages):
                timings.push(name, ops.elapsed_ms(slot, slot + 1))
        return emitted

    def draft_alone(self) -> None:
        self.stages["draft"]()
        self.ops.synchronize()
