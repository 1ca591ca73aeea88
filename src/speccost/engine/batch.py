"""The tokens of a batch, and their prefill."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from speccost.engine.model import Reader, Saved
from speccost.engine.ops import Ops, Span

Prompts = Sequence[Sequence[int]]
Progress = Callable[[], None]


def _alike(texts: NDArray[Any]) -> int:
    """How many tokens at the start are the same in every row."""
    return int((texts == texts[0]).all(axis=0).cumprod().sum())


class Opening:
    """A prefix cache with one entry, for one reader: some tokens, and its cache of them on the host."""

    def __init__(self) -> None:
        self._tokens: NDArray[Any] = np.empty(0, np.int32)
        self._count = 0  # of those that are cached
        self._saved: Saved = []

    @property
    def nbytes(self) -> int:
        return self._tokens.nbytes + sum(piece.nbytes for piece in self._saved)

    def restore(self, reader: Reader, tokens: NDArray[Any]) -> int:
        """Give the reader as much of the start of `tokens` as is held, and say how much that was."""
        both = min(len(tokens), len(self._tokens))
        alike = _alike(np.stack([tokens[:both], self._tokens[:both]]))
        if known := min(max(alike - reader.margin, 0), self._count):
            reader.restore(self._saved, known)
        return known

    def replace(self, reader: Reader, tokens: NDArray[Any], count: int) -> None:
        # Emptied first, so that two long openings are never held at once.
        self._count, self._saved = 0, []
        self._tokens, self._count, self._saved = tokens, count, reader.save(count)


class Batch:
    """The tokens of `width` sequences, on the device."""

    def __init__(self, ops: Ops, texts: Prompts, lengths: Sequence[int], capacity: int) -> None:
        host = np.zeros((len(texts), capacity), np.int32)
        for row, text in zip(host, texts, strict=True):
            row[: len(text)] = text
        self.ops, self.starts = ops, np.array(lengths, np.int32)
        self.tokens, self._starts = ops.upload(host), ops.upload(self.starts)
        self.host_lengths, self.lengths = self.starts.copy(), ops.upload(self.starts)
        self.predicted = ops.zeros(host.shape, np.int32)
        self._shared = host[0, : _alike(host[:, : max(min(lengths) - 2, 0)])].copy()

    def span(self, offset: int, rows: int) -> Span:
        return Span(self.lengths, offset, rows)

    def rewind(self) -> None:
        self.host_lengths[:] = self.starts
        self.ops.copy(self._starts, self.lengths)

    def rewound(self) -> Self:
        """The same tokens, with lengths of its own."""
        other = copy.copy(self)
        other.host_lengths, other.lengths = self.starts.copy(), self.ops.upload(self.starts)
        return other

    def prefill(
        self, reader: Reader, opening: Opening | None = None, progress: Progress = lambda: None
    ) -> None:
        """Have the reader take in all but each sequence's last token. What they share is read once.

        Of that, what the `opening` holds is not read at all. If there was more, it takes the opening's place.
        """
        lengths = self.host_lengths.tolist()

        def read(sequence: int, count: int, first: int, last: int) -> None:
            for start in range(first, last, reader.chunk):
                span = self.span(start - lengths[sequence], min(reader.chunk, last - start))
                reader.read(self.tokens, span, slice(sequence, sequence + count))
                progress()

        # With nobody to share it, an opening read apart would only cost one more pass.
        shared = max(len(self._shared) - reader.margin, 0) if opening or len(lengths) > 1 else 0
        known = opening.restore(reader, self._shared) if opening else 0
        read(0, 1, known, shared)
        if opening and known < shared:
            opening.replace(reader, self._shared, shared)
        reader.spread()
        together = max(reader.chunk // (lengths[0] - 1 - shared), 1) if len(set(lengths)) == 1 else 1
        for sequence in range(0, len(lengths), together):
            read(sequence, together, shared, lengths[sequence] - 1)
