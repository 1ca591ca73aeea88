"""Builds request bodies: the user's prompts as they are, and text of a given length for timing steps."""

import secrets
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from speccost.config.sampling import GREEDY, SERVER_DEFAULT, Sampling
from speccost.core.errors import Refusal
from speccost.subjects.server.client import Client
from speccost.subjects.server.flavor import Flavor
from speccost.subjects.server.streams import CHAT
from speccost.traffic.prompts import Prompt

CALIBRATIONS = 4
LEAST_TEXT_TOKENS = 8


def fresh(text: str) -> str:
    """Return the text behind a random number, which not even a rerun shares, so that no prefix cache has it."""
    return f"{secrets.randbelow(900_000) + 100_000}. {text}"


class _Scale(NamedTuple):
    fixed: int  # the tokens of a request with next to no text, such as its chat template's
    characters_per_token: float


@dataclass(frozen=True)
class Workload:
    client: Client
    flavor: Flavor
    model: str
    prompts: list[Prompt]
    context: int
    sampling: Sampling  # of a cost window
    seed: int

    @cached_property
    def defaults(self) -> dict[str, float] | None:
        """The sampling settings that the server gives a chat which leaves them out, if they are known."""
        return self.flavor.default_sampling(self.client, self.model)

    @property
    def _needs_defaults(self) -> bool:
        return self.flavor.costs_lack_defaults and not self.sampling.is_greedy

    @property
    def cost_path(self) -> str:
        """Defaults that are not known cannot be passed on, so then only a chat samples as the traffic does."""
        return CHAT if self._needs_defaults and self.defaults is None else self.flavor.cost_path

    def remarks_on_defaults(self) -> list[str]:
        """Return a sentence on the server's own sampling, if any request leaves its temperature to the server."""
        settings = (each.sampling or SERVER_DEFAULT for each in self.prompts)
        if all(each.temperature is not None or each.is_greedy for each in settings):
            return []
        known = ", ".join(f"{name} {value:g}" for name, value in (self.defaults or {}).items())
        which = f"which include {known}" if known else "which it does not report"
        return [f"Requests with no temperature were sampled with the server's defaults, {which}."]

    def _body(self, tokens: int, sampling: Sampling | None, **keys: Any) -> dict[str, Any]:
        drawing = GREEDY if sampling and sampling.is_greedy else sampling or SERVER_DEFAULT
        body = {"model": self.model, "max_tokens": tokens, **drawing.model_dump(exclude_none=True)}
        body |= {"top_k": self.flavor.no_top_k} if body.get("top_k", 1) < 1 else {}
        given = {name: value for name, value in keys.items() if value is not None}
        return self.flavor.request(secrets.token_hex(16)) | body | given

    def natural(self, prompt: Prompt, tokens: int) -> dict[str, Any]:
        """Return the body of the user's request, which stops at the model's end token.

        Only these have a seed, so that an answer can be asked for again. It would slow a cost window's sampling.
        """
        return self._body(
            tokens,
            prompt.sampling,
            seed=(self.seed * 1_000_003 + prompt.row) % 2**31,
            messages=prompt.messages,
            tools=prompt.tools,
            tool_choice=prompt.tool_choice,
            chat_template_kwargs=prompt.chat_template_kwargs,
        )

    def prompt_tokens(self, path: str, body: dict[str, Any]) -> int:
        """Send a request, and return how many tokens the server counted in its prompt."""
        return int(self.client.json(path, body)["usage"]["prompt_tokens"])

    def count(self, prompt: Prompt) -> int:
        return self.prompt_tokens(CHAT, self.natural(prompt, 1))

    def text(self, stream: int, characters: int, piece: int | None = None) -> str:
        """Return seeded text drawn from the user's prompts, with at most `piece` characters of each."""
        rng, text = Random(f"{self.seed} {stream}"), ""
        while len(text) < characters:
            messages = rng.choice(self.prompts).messages
            said = [each["content"] or "" for each in messages if each["role"] != "system"]
            text += " ".join(said)[:piece] + " "
        return text[-characters:].strip()

    def padded(self, width: int, prompt_tokens: int, tokens: int) -> list[dict[str, Any]]:
        """Return `width` bodies for `cost_path`, which each write `tokens`, past any end token."""
        characters, forcing = self._characters(prompt_tokens), self.flavor.forcing(tokens, width)
        return [self._filled(stream, characters, tokens) | forcing for stream in range(width)]

    def _filled(self, stream: int, characters: int, tokens: int) -> dict[str, Any]:
        text = fresh(self.text(stream, characters))
        if self.cost_path == CHAT:
            return self._body(tokens, self.sampling, messages=[{"role": "user", "content": text}])
        defaults = self.defaults if self._needs_defaults else None
        return (defaults or {}) | self._body(tokens, self.sampling, prompt=text)

    def _characters(self, tokens: float) -> int:
        return max(round((tokens - self._scale.fixed) * self._scale.characters_per_token), 1)

    def tokens_of(self, wanted: int) -> float:
        """Return about how many tokens a prompt from `padded` has, when it was asked for this length."""
        return self._scale.fixed + self._characters(wanted) / self._scale.characters_per_token

    @property
    def shortest_prompt(self) -> int:
        return min(self._scale.fixed + LEAST_TEXT_TOKENS, self.context)

    @cached_property
    def _scale(self) -> _Scale:
        def tokens(characters: int) -> int:
            return self.prompt_tokens(self.cost_path, self._filled(0, characters, 1))

        fixed = tokens(1)
        if fixed > self.context:
            raise Refusal(f"context {self.context} is below the {fixed} tokens of an empty request; raise it")
        wanted = max(self.context - fixed, 1)
        characters = max(wanted // 2, 1)  # short in any script, so the server takes it
        for _ in range(CALIBRATIONS):
            found = max(tokens(characters) - fixed, 1)
            scale = _Scale(fixed, characters / found)
            if abs(found - wanted) <= max(2, self.context / 50):
                break
            characters = max(round(wanted * scale.characters_per_token), 1)
        return scale
