"""The acceptance trace: the target's greedy text, and where the drafter would have proposed each token."""

from collections.abc import Callable

from speccost.engine.decode import Batch, Decoder, Draft, Prompts, make_drafter
from speccost.engine.ops import Ops
from speccost.engine.weights import Weights

ROWS = 8  # positions that the drafter is asked about in one pass


def write(decoder: Decoder, budget: int, ends: set[int], progress: Callable[[], None]) -> list[list[int]]:
    """Decode until each sequence has reached an end token, which is kept, or the budget."""
    texts: list[list[int]] = [[] for _ in decoder.emitted]

    def is_done(text: list[int]) -> bool:
        return len(text) >= budget or bool(text and text[-1] in ends)

    while not all(map(is_done, texts)):
        for text, (count, *tokens) in zip(texts, decoder.step().tolist(), strict=True):
            for token in tokens[:count]:
                if not is_done(text):
                    text.append(token)
        progress()
    return texts


def trace(
    ops: Ops,
    target: Weights,
    draft: Draft,
    prompts: Prompts,
    budget: int,
    ends: set[int],
    progress: Callable[[], None],
) -> list[tuple[list[int], list[bool]]]:
    """For each prompt, the text and whether the drafter matched each of its tokens."""
    texts = write(Decoder(ops, target, None, prompts, 0, budget), budget, ends, progress)
    starts, longest = [len(prompt) for prompt in prompts], max(map(len, texts))
    capacity = max(starts) + longest + 1
    batch = Batch(
        ops, [[*prompt, *text] for prompt, text in zip(prompts, texts, strict=True)], starts, capacity
    )
    drafter = make_drafter(ops, draft, target.shape.vocab, len(prompts), capacity, ROWS)
    batch.prefill(drafter)
    for done in range(0, longest, ROWS):
        rows = min(ROWS, longest - done)
        drafter.predict(batch.tokens, batch.span(done - 1, rows), rows, batch.predicted)
        progress()
    return [
        (text, (proposed[start : start + len(text)] == text).tolist())
        for text, start, proposed in zip(texts, starts, ops.download(batch.predicted), strict=True)
    ]
