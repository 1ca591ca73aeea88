"""The requests that a recommendation is for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from speccost.config.load import Load
from speccost.core.errors import Refusal
from speccost.core.provenance import Conditions
from speccost.core.words import counted, listed
from speccost.planning.surface import neighbours


def shares_of(contexts: Sequence[int], lengths: Sequence[float]) -> dict[int, float]:
    """Splits each length between the contexts around it, which prices it exactly if cost is linear in length."""
    shares = dict.fromkeys(contexts, 0.0)
    for length, count in Counter(lengths).items():
        for context, weight in neighbours(contexts, length).items():
            shares[context] += weight * count / len(lengths)
    return shares


@dataclass(frozen=True)
class Traffic:
    """With no load, it is each measured width in turn."""

    lengths: Sequence[float]  # of sequences halfway through their answers; empty where nothing tells
    shares: dict[int, float]  # by the tables' contexts, of which one that is not known is 0
    contexts: dict[float, float]  # at which steps are priced, each with its share
    load: Load | None = None
    input_tokens: Sequence[int] = ()
    output_tokens: int = 0

    @classmethod
    def of(cls, load: Load | None, tables: Sequence[Conditions], is_predicted: bool = False) -> Self:
        """Takes the conditions of one drafter's tables, from the shortest context to the longest."""
        contexts = [each.context or 0 for each in tables]
        lengths = next((each.lengths for each in tables if each.lengths), [])
        shares = shares_of(contexts, lengths or contexts)
        if not load:
            return cls(lengths, shares, {context: share for context, share in shares.items() if share})
        own = next((each.prompt_tokens for each in tables if each.prompt_tokens), [])
        if not (inputs := [load.input_tokens] if load.input_tokens else own):
            raise Refusal("give load.input_tokens, since there are no prompts. Nothing is measured again")
        answers = [
            (each.answer_tokens, share) for each, share in zip(tables, shares.values(), strict=True) if share
        ]
        if not load.output_tokens and not all(tokens for tokens, _ in answers):
            raise Refusal(
                "give load.output_tokens, since no answers were measured to their end. Nothing is measured again"
            )
        output = load.output_tokens or max(round(sum((tokens or 0) * share for tokens, share in answers)), 2)
        mean = fmean(inputs) + output / 2
        priced_at = mean if is_predicted else min(max(mean, contexts[0]), contexts[-1] or mean)
        return cls([mean], shares_of(contexts, [mean]), {priced_at: 1.0}, load, inputs, output)

    @property
    def mean_context(self) -> int:
        return (
            round(sum(context * share for context, share in self.contexts.items())) if any(self.shares) else 0
        )

    def describe_load(self) -> list[str]:
        if not (load := self.load):
            return []
        rate, limit = load.requests_per_second, load.ms_per_token
        arrivals = (
            f"{rate:g} request{'s' * (rate != 1)}/s"
            if rate
            else counted(load.concurrency or 0, "concurrent request")
        )
        inputs = f"{fmean(self.input_tokens):,.0f} tokens in{'' if load.input_tokens else ' on average'}"
        outputs = (
            f"{self.output_tokens:,} out{'' if load.output_tokens else ', as the measured answers were'}"
        )
        return [
            f"Load: {arrivals}, {inputs} and {outputs}"
            + (f", p95 TPOT under {limit:g} ms." if limit else ".")
        ]

    def describe_contexts(self) -> str:
        if len(self.contexts) == 1:
            used = [f"{context:,}" for context, share in self.shares.items() if share]
            return f"{self.mean_context:,} tokens" + (
                f", between {' and '.join(used)}" if len(used) > 1 else ""
            )
        parts = listed(f"{context:,.0f} tokens ({share:.0%})" for context, share in self.contexts.items())
        return parts if self.lengths else f"{parts}, in equal shares since there are no prompts of yours"
