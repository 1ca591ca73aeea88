"""A Llama-family model, dense or with experts.

Its residual stream is kept divided by `scales.residual`, which the norms do not notice, so that every block
simply adds to it.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from speccost.engine.ops import ROW_MULTIPLE, Array, Cache, Ops, Span
from speccost.engine.weights import Layer, Weights

PREFILL_ROWS = 256
EVERY_SEQUENCE = slice(None)
ASSUMED_POSITIONS, LAYER_SHIFT = 127, 9  # each layer reads another part of one table of assumed scores
Saved = list[NDArray[Any]]


class Reader(Protocol):
    """Whatever takes in a prompt."""

    chunk: int  # the most rows that it reads at once
    margin: int  # tokens at the end of a common opening that each sequence must read for itself

    def read(self, tokens: Array, span: Span, sequences: slice) -> None:
        """Take in a span of some sequences without predicting from it."""

    def spread(self) -> None:
        """Give every sequence its own copy of what the first has taken in."""

    def save(self, tokens: int) -> Saved:
        """What the first sequence has taken in of its first tokens, on the host."""

    def restore(self, saved: Saved, tokens: int) -> None:
        """Put that, or a beginning of it, back in the first sequence."""


class Taps(NamedTuple):
    """Where a drafter wants the inputs of some layers."""

    layers: tuple[int, ...]
    ring: Array  # as for `Ops.stash`


def _with_room(rows: int) -> int:
    return rows if rows <= PREFILL_ROWS else -(-rows // ROW_MULTIPLE) * ROW_MULTIPLE


class Model:
    """Weights, with the caches and buffers for `width` sequences and up to `rows` tokens each.

    Of those, it predicts after `logits`, or all. A prefill takes `chunk` rows in a pass. By default they are few, so
    that their buffers add little to a cell's memory, unless there are experts, each of which sees few of the rows.
    """

    margin = 0

    def __init__(
        self,
        ops: Ops,
        weights: Weights,
        width: int,
        capacity: int,
        rows: int,
        logits: int | None = None,
        chunk: int = 0,
    ) -> None:
        self.ops, self.weights, shape = ops, weights, weights.shape
        self.vocab = shape.vocab  # predictions stay below this
        self.token_ids = weights.intake.token_ids if weights.intake else ops.zeros((0,), np.int32)
        self.draws: Array | None = None  # for `Ops.sample`, unless every sequence is greedy
        self.taps: Taps | None = None
        self.caches = [ops.cache(shape, width, capacity) for _ in weights.layers]
        # Queries and keys are both turned by it.
        self.rope = ops.upload(shape.rope.table(shape.head_dim, capacity) * shape.scales.attention**0.5)
        self.eps = shape.eps / shape.scales.residual**2
        predicted = width * (rows if logits is None else logits)
        self.logits = ops.zeros((_with_room(predicted), shape.vocab), np.float32)[:predicted]
        self.chunk = chunk or (min(ops.prefill_rows, width * capacity) if shape.routing else PREFILL_ROWS)
        self.most_rows = most = _with_room(max(width * rows, self.chunk))
        self.residual = ops.zeros((most, shape.hidden), np.float32)
        self.normed, self.qkv, self.attended = (
            ops.zeros((most, columns), ops.activation)
            for columns in (shape.hidden, shape.qkv, shape.heads * shape.head_dim)
        )
        self.touched = ops.zeros((1,), np.int32)  # experts, summed over the layers of every pass
        if routing := shape.routing:
            self.scores, self.routes = ops.zeros((most, routing.experts), np.float32), ops.routes(shape, most)
            self.gated = ops.zeros((most * routing.chosen, shape.inner), ops.activation)
            # Random routers would send nearly every token to the same experts.
            self.assumed = (
                None
                if weights.seed is None
                else ops.upload(routing.scores(width, ASSUMED_POSITIONS, weights.seed))
            )
        else:
            self.gate_up, self.gated = (ops.zeros((most, n * shape.inner), ops.activation) for n in (2, 1))

    def read(self, tokens: Array, span: Span, sequences: slice = EVERY_SEQUENCE) -> None:
        span, scales = span.of(sequences), self.weights.shape.scales
        x = self.residual[: span.total]
        self.ops.embed(self.weights.embedding, scales.embedding / scales.residual, tokens[sequences], span, x)
        self.run_layers(x, span, sequences)

    def predict(self, tokens: Array, span: Span, keep: int, out: Array) -> None:
        """Take in the span, and write the successor of its last `keep` rows to `out`."""
        self.read(tokens, span)
        self.pick(self.residual, span, keep, out)

    def run_layers(self, x: Array, span: Span, sequences: slice, first_input: Array | None = None) -> None:
        """`first_input` takes the place of the first layer's norm."""
        ops, shape, rows = self.ops, self.weights.shape, span.rows
        normed, qkv, attended = (buffer[: len(x)] for buffer in (self.normed, self.qkv, self.attended))
        for index, (layer, (keys, values)) in enumerate(zip(self.weights.layers, self.caches, strict=True)):
            cache = Cache(keys[sequences], values[sequences])
            self._tap(index, x, span, sequences)
            if index or first_input is None:
                ops.norm(x, layer.attention_norm, self.eps, rows, rows, normed)
                ops.linear(normed, layer.qkv, qkv)
            else:
                ops.linear(first_input, layer.qkv, qkv)
            ops.rotate(qkv, layer.head, self.rope, shape, span, cache)
            ops.attend(qkv, shape, span, cache, attended)
            ops.linear(attended, layer.output, x, add=True)
            ops.norm(x, layer.mlp_norm, self.eps, rows, rows, normed)
            if shape.routing:
                self._add_experts(layer, normed, span.shifted(LAYER_SHIFT * index), sequences, x)
            else:
                self._add_feed_forward(layer, normed, x)
        self._tap(shape.layers, x, span, sequences)

    def _tap(self, layer: int, x: Array, span: Span, sequences: slice) -> None:
        if (taps := self.taps) and layer in taps.layers:
            scale = self.weights.shape.scales.residual
            self.ops.stash(x, scale, taps.layers.index(layer), span, taps.ring[sequences])

    def _add_feed_forward(self, layer: Layer, normed: Array, x: Array) -> None:
        gate_up, gated = self.gate_up[: len(x)], self.gated[: len(x)]
        self.ops.linear(normed, layer.gate_up, gate_up)
        self.ops.gate(gate_up, gated)
        self.ops.linear(gated, layer.down, x, add=True)

    def _add_experts(self, layer: Layer, normed: Array, span: Span, sequences: slice, x: Array) -> None:
        ops, shape, scores = self.ops, self.weights.shape, self.scores[: len(x)]
        ops.linear(normed, layer.router, scores)
        ops.route(scores if self.assumed is None else self.assumed[sequences], shape, span, self.routes)
        ops.expand(normed, layer.gate_up, self.routes, self.gated)
        ops.contract(self.gated, layer.down, self.routes, self.touched, x)

    def pick(self, x: Array, span: Span, keep: int, out: Array) -> None:
        kept = len(span.lengths) * keep
        normed, logits = self.normed[:kept], self.logits[:kept]
        self.ops.norm(x, self.weights.norm, self.eps, span.rows, keep, normed)
        self.ops.linear(normed, self.weights.unembedding, logits)
        if self.draws is None:
            self.ops.choose(logits, self.vocab, self.token_ids, span.last(keep), out)
        else:
            self.ops.sample(logits, self.vocab, self.draws, span.last(keep), out)

    def spread(self) -> None:
        for cache in self.caches:
            for array in cache:
                done = 1
                while more := min(done, len(array) - done):
                    self.ops.copy(array[:more], array[done : done + more])
                    done += more

    def opening(self, tokens: int) -> list[Array]:
        return [piece for cache in self.caches for piece in self.ops.opening(cache, tokens)]

    def save(self, tokens: int) -> Saved:
        return [self.ops.download(piece) for piece in self.opening(tokens)]

    def restore(self, saved: Saved, tokens: int) -> None:
        for piece, host in zip(self.opening(tokens), saved, strict=True):
            self.ops.copy(self.ops.upload(host[: len(piece)]), piece)
