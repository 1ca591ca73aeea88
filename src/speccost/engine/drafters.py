"""What proposes tokens: n-gram lookup, a small model, or an EAGLE-3 head."""

from abc import ABC, abstractmethod
from typing import Literal, Protocol

import numpy as np

from speccost.engine.batch import Batch, Opening, Progress
from speccost.engine.model import EVERY_SEQUENCE, Model, Saved, Taps
from speccost.engine.ops import Array, Ops, Span
from speccost.engine.weights import Weights
from speccost.models.eagle import EagleShape

Draft = Weights | Literal["ngram"] | None
Openings = tuple[Opening | None, Opening | None]  # the target's and the drafter's


class Drafter(Protocol):
    def prefill(self, batch: Batch, target: Model, openings: Openings, progress: Progress) -> None:
        """Of itself and the target, whose hidden states it may want."""

    def propose(self, tokens: Array, lengths: Array, depth: int) -> None:
        """Write `depth` drafts past each length. Since the last call, a length grew by at most depth + 1."""


class TokenDrafter(ABC):
    """One whose drafts follow from the tokens alone."""

    @abstractmethod
    def prefill_alone(self, batch: Batch, opening: Opening | None, progress: Progress) -> None: ...

    @abstractmethod
    def predict(self, tokens: Array, span: Span, keep: int, out: Array) -> None:
        """As `Model.predict`."""

    def prefill(self, batch: Batch, target: Model, openings: Openings, progress: Progress) -> None:
        batch.prefill(target, openings[0], progress)
        self.prefill_alone(batch, openings[1], progress)

    def propose(self, tokens: Array, lengths: Array, depth: int) -> None:
        # After a step that kept every draft, it has not yet seen the last two tokens.
        self.predict(tokens, Span(lengths, -2, 2), 1, tokens)
        for offset in range(depth - 1):
            self.predict(tokens, Span(lengths, offset, 1), 1, tokens)


class Lookup(TokenDrafter):
    """Predicts what followed the same tokens earlier in the sequence. It keeps no state."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops

    def prefill_alone(self, batch: Batch, opening: Opening | None, progress: Progress) -> None:
        pass

    def predict(self, tokens: Array, span: Span, keep: int, out: Array) -> None:
        self.ops.look_up(tokens, span.last(keep), out)


class SmallModel(TokenDrafter):
    def __init__(self, model: Model, vocab: int) -> None:
        self.model = model
        model.vocab = min(model.vocab, vocab)  # never propose padding that the target lacks

    def prefill_alone(self, batch: Batch, opening: Opening | None, progress: Progress) -> None:
        batch.prefill(self.model, opening, progress)

    def predict(self, tokens: Array, span: Span, keep: int, out: Array) -> None:
        self.model.predict(tokens, span, keep, out)


class Eagle:
    """An EAGLE-3 head. Its row at position p joins token p + 1 with a hidden state of position p.

    That state is the target's taps, reduced to one, wherever the target has been. Past there it is the head's
    own last output. So, as in vLLM, the first pass of a step takes k + 1 rows, to replace those that the last
    step drafted. The target leaves its taps in a ring by position, which keeps rollback free.

    As a reader it stands for itself and the target together, since the ring holds only one chunk of a prefill.
    """

    def __init__(
        self, ops: Ops, weights: Weights, target: Model, width: int, capacity: int, depth: int
    ) -> None:
        assert weights.intake and isinstance(weights.shape, EagleShape)
        self.ops, self.target, self.shape, self.intake = ops, target, weights.shape, weights.intake
        self.chunk = target.chunk
        self.margin = depth + 1  # so that the ring has the taps of the first step
        self.model = model = Model(ops, weights, width, capacity, depth + 1, logits=1, chunk=target.chunk)
        tapped, most, hidden = (
            len(self.shape.taps) * self.shape.target_hidden,
            model.most_rows,
            self.shape.hidden,
        )
        self.ring = ops.zeros((width, min(capacity, target.chunk + 3 * self.margin), tapped), ops.activation)
        target.taps = Taps(self.shape.taps, self.ring)
        self.tapped, self.joined = (
            ops.zeros((most, columns), ops.activation) for columns in (tapped, 2 * hidden)
        )
        self.embedded, self.spare = (ops.zeros((most, hidden), np.float32) for _ in range(2))

    def _from_target(self, tokens: Array, span: Span, sequences: slice) -> Array:
        """Run the layers over a span of tokens whose predecessors the target has read."""
        ops, shape, own = self.ops, self.shape, span.of(sequences)
        tapped, reduced = self.tapped[: own.total], self.spare[: own.total]
        ops.recall(
            self.ring[sequences], self.intake.tap_norm, shape.tap_norms, shape.eps, own.shifted(-1), tapped
        )
        ops.linear(tapped, self.intake.reduce, reduced)
        self._run(tokens[sequences], own, sequences, self.spare, span.rows, self.model.residual)
        return self.model.residual

    def _run(self, tokens: Array, span: Span, sequences: slice, states: Array, rows: int, x: Array) -> None:
        """`states` has `rows` for each sequence, of which the last go with the span."""
        ops, weights = self.ops, self.model.weights
        x, embedded, joined = (each[: span.total] for each in (x, self.embedded, self.joined))
        ops.embed(weights.embedding, 1.0, tokens, span, embedded)
        gains = weights.layers[0].attention_norm, self.intake.hidden_norm
        ops.join(
            embedded, states, gains, self.shape.eps, rows, span.rows, self.shape.norms_residual, x, joined
        )
        self.model.run_layers(x, span.shifted(-1), sequences, joined)

    def chain(self, tokens: Array, span: Span, depth: int, out: Array) -> None:
        """Take in the span, and write `depth` drafts past it to `out`. Each builds on `tokens` before it."""
        x, other = self._from_target(tokens, span, EVERY_SEQUENCE), self.spare
        self.model.pick(x, span, 1, out)
        for _ in range(depth - 1):
            rows, span = span.rows, span.last(1).shifted(1)
            if self.shape.norms_output:
                self._final_norm(x, rows, other[: span.total])
                x, other, rows = other, x, 1
            self._run(tokens, span, EVERY_SEQUENCE, x, rows, other)
            x, other = other, x
            self.model.pick(x, span, 1, out)

    def _final_norm(self, x: Array, rows: int, out: Array) -> None:
        """In float32, which only `join` gives."""
        gain, total = self.model.weights.norm, len(out)
        self.ops.join(
            self.embedded[:total], x, (gain, gain), self.shape.eps, rows, 1, True, out, self.joined[:total]
        )

    def propose(self, tokens: Array, lengths: Array, depth: int) -> None:
        self.chain(tokens, Span(lengths, -depth - 1, depth + 1), depth, tokens)

    def prefill(self, batch: Batch, target: Model, openings: Openings, progress: Progress) -> None:
        batch.prefill(self, openings[1], progress)

    def read(self, tokens: Array, span: Span, sequences: slice) -> None:
        self.target.read(tokens, span, sequences)
        self._from_target(tokens, span.shifted(1), sequences)

    def spread(self) -> None:
        self.target.spread()
        self.model.spread()

    def save(self, tokens: int) -> Saved:
        return self.model.save(tokens) + self.target.save(tokens)

    def restore(self, saved: Saved, tokens: int) -> None:
        own = len(self.model.opening(tokens))
        self.model.restore(saved[:own], tokens)
        self.target.restore(saved[own:], tokens)


def is_head(draft: Draft) -> bool:
    return isinstance(draft, Weights) and draft.intake is not None


def least_prompt(has_head: bool, depth: int) -> int:
    """The tokens that a step looks back on."""
    return depth + 2 if has_head else 2


def token_drafter(
    ops: Ops, draft: Draft, vocab: int, width: int, capacity: int, rows: int, chunk: int = 0
) -> TokenDrafter:
    return (
        SmallModel(Model(ops, draft, width, capacity, rows, chunk=chunk), vocab)
        if isinstance(draft, Weights)
        else Lookup(ops)
    )


def make_drafter(
    ops: Ops, draft: Draft, target: Model, width: int, capacity: int, depth: int, chunk: int = 0
) -> Drafter:
    """A small model takes `chunk` as `Model` does. A head always takes its target's."""
    if isinstance(draft, Weights) and is_head(draft):
        return Eagle(ops, draft, target, width, capacity, depth)
    return token_drafter(ops, draft, target.vocab, width, capacity, 2, chunk)
