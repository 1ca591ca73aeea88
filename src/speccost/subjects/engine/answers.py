"""The engine's own answers to the prompts: where a drafter would have proposed them, and how fast they come."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from speccost.config.sampling import Sampling
from speccost.engine.batch import Opening
from speccost.engine.decode import Decoder
from speccost.engine.ops import Draw
from speccost.engine.session import Session
from speccost.engine.trace import accepted_runs, write
from speccost.subjects.trials import Trial
from speccost.traffic.fit import Fitted
from speccost.traffic.loops import loop_start

TRACE = pa.schema(
    {
        "prompt": pa.int32(),
        "row": pa.int64(),
        "category": pa.string(),
        "share": pa.float64(),
        "position": pa.int32(),
        "token": pa.int32(),
        "matched": pa.bool_(),
        "in_loop": pa.bool_(),
        "run": pa.int32(),
        "reach": pa.int32(),
    }
)
WIDEST_BATCH, BATCH_TOKENS = 32, 16_384


def draw_of(sampling: Sampling | None, seed: int, index: int) -> Draw:
    if not sampling or sampling.is_greedy:
        return Draw()
    top_k = max(sampling.top_k or 0, 0)
    return Draw(sampling.temperature or 1, sampling.top_p or 1, top_k, (seed * 1_000_003 + index) % 2**31)


class EncodedPrompt(NamedTuple):
    fitted: Fitted
    tokens: list[int]
    draw: Draw

    @property
    def size(self) -> int:
        return len(self.tokens) + self.fitted.budget


def batches(requests: Sequence[EncodedPrompt]) -> Iterator[list[EncodedPrompt]]:
    """Yields batches of like lengths, narrower where they are long, since those take more cache."""
    left = sorted(requests, key=lambda each: -each.size)
    while left:
        width = max(min(WIDEST_BATCH, BATCH_TOKENS // left[0].size), 1)
        yield left[:width]
        left = left[width:]


@dataclass
class Answerer:
    session: Session
    ends: set[int]
    progress: Callable[[], None]

    def _decoder(self, batch: Sequence[EncodedPrompt], depth: int, opening: Opening | None = None) -> Decoder:
        growth, draws = max(each.fitted.budget for each in batch) * (depth + 1), [each.draw for each in batch]
        prompts = [each.tokens for each in batch]
        return Decoder(*self.session, prompts, depth, growth, (opening, None), draws, progress=self.progress)

    def texts(self, batch: Sequence[EncodedPrompt], opening: Opening) -> list[list[int]]:
        budgets = [each.fitted.budget for each in batch]
        return write(self._decoder(batch, 0, opening), budgets, self.ends, self.progress)

    def runs(
        self, batch: Sequence[EncodedPrompt], texts: list[list[int]], depth: int, opening: Opening
    ) -> list[list[int]]:
        return accepted_runs(
            self.session, [each.tokens for each in batch], texts, depth, opening, self.progress
        )

    def trials(self, batch: Sequence[EncodedPrompt], depth: int) -> list[Trial]:
        """Returns each sequence's time to the end of its text. Finished ones decode on, to keep the width."""
        decoder = self._decoder(batch, depth)
        began, lengths, progress = time.perf_counter(), decoder.batch.host_lengths, []
        starts = lengths.copy()

        def note() -> None:
            progress.append(((time.perf_counter() - began) * 1e3, (lengths - starts).tolist()))
            self.progress()

        texts = write(decoder, [each.fitted.budget for each in batch], self.ends, note)
        return [
            next(Trial(ms, grown[sequence]) for ms, grown in progress if grown[sequence] >= end)
            for sequence, end in enumerate(map(loop_start, texts))
        ]


def trace_table(
    answers: Sequence[tuple[EncodedPrompt, list[int], list[int]]],
    shares: dict[str | None, float],
    reach: int | None,
    keep_text: bool,
) -> pa.Table:
    """Returns a row for each token of each answer. The runs hold to the depth `reach`, or to any.

    The tokens' ids decode to the answers, which quote the prompts, so they are null without `keep_text`.
    """
    rows = []
    for index, (request, text, runs) in enumerate(
        sorted(answers, key=lambda each: each[0].fitted.prompt.row)
    ):
        prompt, start = request.fitted.prompt, loop_start(text)
        own = index, prompt.row, prompt.category, shares[prompt.category]
        rows += [
            (*own, at, token if keep_text else None, runs[at] > 0, at >= start, runs[at], reach)
            for at, token in enumerate(text)
        ]
    return pa.table(list(map(list, zip(*rows, strict=True))), schema=TRACE)
