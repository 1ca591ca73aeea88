"""A checkpoint's tokenizer, chat template and end tokens."""

import json
import re
from copy import deepcopy
from datetime import date
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from tokenizers import Tokenizer

from speccost.core.errors import Refusal
from speccost.core.files import read_text
from speccost.models.checkpoint import Checkpoint
from speccost.traffic.prompts import WITHHELD, Messages, Prompt

MOST_PADDING = 256
TEMPLATE_DEFAULTS = {"documents": None, "add_generation_prompt": True}  # as transformers sets them
TEMPLATE_DATE = date(2025, 1, 1)  # some templates print today's, which would change the tokens daily


class Text:
    """A checkpoint's tokenizer. Its refusals quote a prompt only with `keep_text`."""

    def __init__(self, checkpoint: Checkpoint, keep_text: bool = False) -> None:
        self._keep_text = keep_text
        self._checkpoint, file = checkpoint, checkpoint.folder / "tokenizer.json"
        try:
            self.tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # tokenizers raises nothing narrower
            raise Refusal(f"{checkpoint.name}: cannot read tokenizer.json: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._config = checkpoint.optional_json("tokenizer_config.json")
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @cached_property
    def _templates(self) -> dict[str, str]:
        """These are the chat templates by name. Files override those in tokenizer_config.json."""
        folder = self._checkpoint.folder
        files = {"default": folder / "chat_template.jinja"}
        files["tool_use"] = folder / "additional_chat_templates/tool_use.jinja"
        if sources := {name: read_text(file) for name, file in files.items() if file.exists()}:
            return sources
        given = self._config.get("chat_template")
        if isinstance(given, list):
            return {entry["name"]: entry["template"] for entry in given}
        return given if isinstance(given, dict) else {"default": given or ""}

    def encode(self, prompt: Prompt) -> list[int]:
        """Return the tokens of the chat-templated prompt. A model with no template gets the bare text."""
        name = "tool_use" if prompt.tools and "tool_use" in self._templates else "default"
        if source := self._templates.get(name):
            variables: dict[str, Any] = dict(TEMPLATE_DEFAULTS, tools=prompt.tools)
            variables |= self._special | (prompt.chat_template_kwargs or {})
            try:
                text = _compiled(source).render(variables | {"messages": _for_template(prompt.messages)})
            except Exception as error:  # a template is a program, and can raise anything
                # A message that stands in the template word for word holds nothing of the prompt.
                is_shown = self._keep_text or str(error) in source
                cause = error if is_shown else f"{type(error).__name__} (its message {WITHHELD})"
                raise Refusal(
                    f"{self._checkpoint.name}: the chat template refused a prompt: {cause}"
                ) from None
        else:
            text = "\n\n".join(message["content"] for message in prompt.messages if message["content"])
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=not source).ids
        return tokens

    @cached_property
    def end_tokens(self) -> set[int]:
        ends = {self.tokenizer.token_to_id(self._special.get("eos_token", ""))}
        for config in (self._checkpoint.config, self._checkpoint.optional_json("generation_config.json")):
            given = config.get("eos_token_id")
            ends |= set(given) if isinstance(given, list) else {given}
        return {token for token in ends if token is not None}


@lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _reject, "strftime_now": TEMPLATE_DATE.strftime}
    # These tags only mark the assistant's text for training. A block that always runs keeps their whitespace rules.
    source = re.sub(
        r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source
    )
    return jinja.from_string(source)


def _for_template(messages: Messages) -> Messages:
    """Return the messages as templates take them: tool arguments as objects, and no content of None."""
    messages = deepcopy(messages)
    for message in messages:
        if message["content"] is None:
            del message["content"]
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return messages


def _reject(message: str) -> NoReturn:
    from jinja2 import TemplateError

    raise TemplateError(message)


def check_same_tokenizer(target: Checkpoint, draft: Checkpoint, has_text: bool) -> None:
    """Refuse a drafter whose token ids differ from the target's. Added tokens may, as in base and chat models."""
    if has_text:
        tokenizers = [Text(each).tokenizer for each in (target, draft)]
        added = {token for each in tokenizers for token in each.get_added_tokens_decoder()}
        ours, theirs = (each.get_vocab().items() for each in tokenizers)
        same = all(token in added for _, token in ours ^ theirs)
    else:
        same = abs(target.shape.vocab - draft.shape.vocab) <= MOST_PADDING
    if not same:
        raise Refusal(
            f"the drafter {draft.name} has another tokenizer than the target {target.name}. "
            "Pick a drafter of the target's family, or `draft: ngram`"
        )
