"""The prompts with which acceptance is measured at one context.

A prompt is about as long as a context if the middle of its answer falls near it. With too few such prompts, the
nearest by ratio stand in, as they do in the traffic's mix: real text is put before the shorter ones, and the
longer ones are cut.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Literal, NamedTuple

from speccost.core.errors import Refusal
from speccost.traffic.filler import filler
from speccost.traffic.prompts import Prompt

NEAR_SHARE, NEAR_TOKENS = 0.25, 48
USUAL_ANSWER = 256  # tokens; an answer's length is not known until it is written
LEAST_ANSWER = 16
ENOUGH = 16  # prompts
ALIKE = 2  # times as far from the context as the farthest of those
MOST_CATEGORIES, PROMPTS_A_CATEGORY = 16, 8
OTHER = "(all others)"
KEPT_CHARACTERS = 100  # of a message that is cut


class Fitted(NamedTuple):
    prompt: Prompt
    tokens: int
    budget: int  # of its answer
    source: Literal["own", "padded", "cut"] = "own"

    @property
    def has_own_budget(self) -> bool:
        """The budget is the request's own max_tokens, so an answer that reaches it was not cut short."""
        return self.budget == self.prompt.max_tokens


def padded(prompt: Prompt, characters: int) -> Prompt:
    """Return the prompt with filler as an earlier turn of the chat, so that the request itself is unchanged."""
    messages = prompt.messages
    at = next(at for at, message in enumerate(messages) if message["role"] not in ("system", "developer"))
    turn = [{"role": "user", "content": filler(characters)}, {"role": "assistant", "content": "Noted."}]
    return replace(prompt, messages=[*messages[:at], *turn, *messages[at:]])


def cut(prompt: Prompt, share: float) -> Prompt:
    """Return the prompt without the middle of each message, since the question is usually at one end."""

    def shorter(text: str | None) -> str | None:
        half = max(round(share * len(text or "")), KEPT_CHARACTERS) // 2
        return text and (f"{text[:half]} {text[-half:]}" if 2 * half < len(text) else text)

    messages = [each | {"content": shorter(each["content"])} for each in prompt.messages]
    return replace(prompt, messages=messages)


@dataclass
class Fitter:
    """Counts the tokens of a subject's prompts, and pads or cuts them to a context."""

    prompts: Sequence[Prompt]
    estimate: Callable[[Prompt], int]  # tokens, cheaply. It may refuse a prompt
    count: Callable[[Prompt], int]  # exactly
    limit: int | None  # of a prompt and its answer
    budget: int
    seed: int | None  # None keeps the prompts' order
    skipped: dict[str, list[int]] = field(default_factory=dict)  # rows, by cause

    def skip(self, prompt: Prompt, cause: str) -> None:
        self.skipped.setdefault(cause, []).append(prompt.row)

    def _fitted(self, prompt: Prompt, tokens: int) -> Fitted:
        room = self.limit - tokens if self.limit else self.budget
        return Fitted(prompt, tokens, min(self.budget, prompt.max_tokens or self.budget, room))

    @cached_property
    def usable(self) -> list[Fitted]:
        """These are the prompts that the model can take, unchanged and in a seeded order."""
        found = []
        for prompt in self.prompts:
            try:
                tokens = self.estimate(prompt)
            except Refusal as error:
                self.skip(prompt, str(error))
                continue
            if self.limit and tokens + LEAST_ANSWER > self.limit:
                self.skip(prompt, f"too long for the model's {self.limit} tokens")
            else:
                found.append(self._fitted(prompt, tokens))
        require_most(len(found), self.skipped)
        if self.seed is not None:
            Random(self.seed).shuffle(found)
        if len(categories := list(category_shares(found))) <= MOST_CATEGORIES:
            return found
        # The rare categories count as one, since a small sample would miss most of them and lose their share.
        for at, each in enumerate(found):
            if each.prompt.category not in categories[: MOST_CATEGORIES - 1]:
                found[at] = each._replace(prompt=replace(each.prompt, category=OTHER))
        return found

    @property
    def lengths(self) -> list[int]:
        """These are the traffic's contexts: each prompt with half of its answer."""
        return sorted(each.tokens + min(each.budget, USUAL_ANSWER) // 2 for each in self.usable)

    def at(self, context: int | None) -> list[Fitted]:
        """Return the prompts that stand for this context, or with None all of them unchanged."""
        if context is None:
            return self.usable

        def lack(each: Fitted) -> int:
            return context - min(each.budget, USUAL_ANSWER, context) // 2 - each.tokens

        near = max(NEAR_SHARE * context, NEAR_TOKENS)
        if len(own := [each for each in self.usable if abs(lack(each)) <= near]) >= ENOUGH:
            return own

        def distance(each: Fitted) -> float:
            return abs(math.log((context - lack(each)) / context))

        farthest = sorted(map(distance, self.usable))[:ENOUGH][-1] + math.log(ALIKE)
        found = [each for each in self.usable if distance(each) <= farthest]
        if (most := max(map(lack, found))) > near:
            pad = self._padding(most)
            found = [pad(each, lack(each)) if lack(each) > near else each for each in found]
        return [
            self._cut(each, each.tokens + lack(each)) if each.source == "own" and lack(each) < -near else each
            for each in found
        ]

    def _padding(self, most: int) -> Callable[[Fitted, int], Fitted]:
        probe = Prompt([{"role": "user", "content": "Hello."}])
        empty, per_token = self.count(padded(probe, 1)), 0.5  # short in any tokenizer, so that it fits
        turn = empty - self.count(probe)
        for share in (1, 0.8):
            characters = max(round(share * most * per_token), 32)
            per_token = characters / max(self.count(padded(probe, characters)) - empty, 1)

        def pad(each: Fitted, lack: int) -> Fitted:
            lack = min(lack, (self.limit or 2 * (each.tokens + lack)) - each.tokens - min(each.budget, lack))
            prompt = padded(each.prompt, max(round((lack - turn) * per_token), 1))
            return self._fitted(prompt, each.tokens + lack)._replace(source="padded")

        return pad

    def _cut(self, each: Fitted, tokens: int) -> Fitted:
        prompt = cut(each.prompt, tokens / each.tokens)
        if prompt == each.prompt:
            return each
        return self._fitted(prompt, self.estimate(prompt))._replace(source="cut")


def require_most(usable: int, skipped: dict[str, list[int]]) -> None:
    """Refuse if most prompts were skipped, since the rest would not represent the traffic."""
    if (count := sum(map(len, skipped.values()))) > usable:
        cause = max(skipped, key=lambda cause: len(skipped[cause]))
        raise Refusal(f"{count} of {count + usable} prompts cannot be used: {len(skipped[cause])} {cause}")


def category_shares(pool: Iterable[Fitted]) -> dict[str | None, float]:
    """Return each category's share of the prompts, the commonest first."""
    counts = Counter(each.prompt.category for each in pool)
    return {category: count / counts.total() for category, count in counts.most_common()}


def topping_up(pool: Sequence[Fitted], taken: Iterable[Fitted]) -> list[Fitted]:
    """Return the further prompts that each category needs, beyond `taken`, for a figure of its own."""
    taken, more = list(taken), []
    counts, seen = Counter(each.prompt.category for each in taken), set(map(id, taken))
    for category in category_shares(pool):
        unused = [each for each in pool if each.prompt.category == category and id(each) not in seen]
        more += unused[: max(PROMPTS_A_CATEGORY - counts[category], 0)]
    return more
