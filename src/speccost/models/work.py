"""The bytes and arithmetic of one pass, on one of the GPUs that share a model.

A pass reads each matrix once and does two operations a weight for each row. Of the experts it reads those
that its rows touch. It reads each sequence's cache once, up to the window, and does two operations for each
head, row, cached token and dimension of key and value. A recurrent state is read once and written for each
row, so that a rejected draft can be undone.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from speccost.models.description import PLAIN, Attention, Description, Format, Matrix
from speccost.models.routing import Routing

STATE_OPERATIONS = 6  # on each value for each row: decay, read, update and output


class Pass(NamedTuple):
    sequences: float
    rows: float  # of each sequence
    logits: float  # how many of those go through the output head
    context: float
    is_prefill: bool = False
    touched: float | None = None  # experts of a layer, where that was measured


class Work(NamedTuple):
    kind: str  # dense, experts or attention
    bytes: float
    operations: float
    format: Format = PLAIN


class Shard:
    """The part of a model that one GPU holds under tensor parallelism."""

    def __init__(self, model: Description, gpus: int = 1, cache_bytes: float = 2) -> None:
        self.model, self.gpus, self.cache_bytes = model, gpus, cache_bytes
        blocks = model.blocks
        self._attention = Counter(each for block in blocks for each in block.attention)
        self._state_values = sum(block.state.values for block in blocks if block.state) / gpus
        self.state_bytes = sum(block.state.bytes for block in blocks if block.state) / gpus
        self._weights: dict[tuple[Format, Routing | None], float] = defaultdict(float)
        self.weight_bytes = (self._stored(model.head) if model.head else 0) + 2 * model.embedding / gpus
        for block in blocks:
            for matrix in block.matrices:
                self._weights[matrix.format, block.routing if matrix.is_routed else None] += self._own(matrix)
                self.weight_bytes += self._stored(matrix) * block.copies(matrix)

    def _own(self, matrix: Matrix) -> float:
        return matrix.size / min(self.gpus, matrix.split)

    def _stored(self, matrix: Matrix) -> float:
        return 0 if matrix.is_borrowed else self._own(matrix) * matrix.format.bytes

    def _token_bytes(self, attention: Attention) -> float:
        size = 1 if attention.is_indexer else self.cache_bytes
        return max(attention.kv_heads / self.gpus, 1) * attention.cached * size

    def sequence_bytes(self, context: float, drafts: int = 0) -> float:
        """Return the bytes of one sequence's KV cache and recurrent state. Each draft needs a copy of the state."""
        cache = sum(
            count * self._token_bytes(each) * min(context, each.window)
            for each, count in self._attention.items()
        )
        return cache + (1 + drafts) * self.state_bytes

    def work(self, run: Pass) -> list[Work]:
        rows, work = run.sequences * run.rows, []
        for (format, routing), weights in self._weights.items():
            read = (run.touched or routing.touched(run.sequences, run.rows)) if routing else 1
            used = routing.chosen if routing else 1
            kind = "experts" if routing else "dense"
            work.append(Work(kind, read * weights * format.bytes, 2 * rows * used * weights, format))
        if (head := self.model.head) and run.logits:
            weights, logits = self._own(head), run.sequences * run.logits
            work.append(Work("dense", weights * head.format.bytes, 2 * logits * weights, head.format))
        work += [self._attend(attention, count, run) for attention, count in self._attention.items()]
        if self.state_bytes:
            moved = run.sequences * self.state_bytes * (1 if run.is_prefill else 1 + run.rows)
            work.append(Work("attention", moved, STATE_OPERATIONS * rows * self._state_values))
        return work

    def _attend(self, attention: Attention, layers: int, run: Pass) -> Work:
        held = min(run.context, attention.window)
        seen, width = min(held, attention.picked), attention.width
        read = min(held, run.rows * seen)
        if run.is_prefill:
            # The mean over positions, of which the early ones see less.
            seen, width = seen - seen**2 / (2 * run.context), attention.prefill_width
        heads = attention.heads / (1 if attention.is_indexer else self.gpus)
        each = layers * run.sequences
        return Work(
            "attention",
            each * read * self._token_bytes(attention),
            each * 2 * run.rows * heads * seen * width,
        )
