"""Finds the prompt and its settings in one row of a prompt file."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from pydantic import ValidationError

from speccost.config.sampling import Sampling
from speccost.core.files import digest
from speccost.traffic.chats import (
    HAS_MEDIA,
    MEDIA,
    NO_TEXT,
    Messages,
    Unusable,
    chat,
    decoded,
    fields,
    is_message,
    role_of,
    text_of,
)

LARGEST_ROW_BYTES = 8 << 20
TOO_LONG = "too long"

# In each of these, the first key that a row has is taken.
ENVELOPES = ("request", "body", "request_body", "payload", "params")
CHATS = ("messages", "conversations", "conversation", "turns")
TEXTS = (
    "prompt",
    "prompts",
    "instruction",
    "question",
    "problem",
    "query",
    "input",
    "inputs",
    "text",
    "content",
)
SYSTEMS = ("system", "system_prompt", "instructions")
LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens")

PROMPT_KEYS = frozenset(ENVELOPES + CHATS + TEXTS)
NESTED_SETTINGS = ("extra_body", "sampling_params", "parameters", "params", "options")
SAMPLING_KEYS = ("temperature", "top_p", "top_k")
# Settings that can change the text and are not passed on, each with the values at which it does nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "typical_p", "n", "best_of"), (1,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids", "logit_bias", "bad_words"), ()),
    **dict.fromkeys(("reasoning_effort", "reasoning", "thinking", "functions", "previous_response_id"), ()),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "grammar"), ()),
}
KNOWN_KEYS = PROMPT_KEYS.union(
    SYSTEMS,
    LIMITS,
    SAMPLING_KEYS,
    NEUTRAL,
    MEDIA,
    ("category", "context", "role", "url", "tools", "tool_choice", "chat_template_kwargs"),
    NESTED_SETTINGS,
)


@dataclass(frozen=True)
class Prompt:
    """One request. `row` is the line of the user's file on which it starts, or its item, counted from 1."""

    messages: Messages
    row: int = 0
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = None
    sampling: Sampling | None = None

    @cached_property
    def size(self) -> int:
        """This counts the UTF-8 bytes of the contents, tool calls and tools."""
        size = _json_size(self.tools)
        for message in self.messages:
            size += len((message["content"] or "").encode()) + _json_size(message.get("tool_calls"))
        return size

    @cached_property
    def identity(self) -> str:
        """This digest names the request without quoting it, wherever it stands and whatever its category."""
        settings = self.chat_template_kwargs, self.max_tokens, self.sampling and self.sampling.model_dump()
        return digest([self.messages, self.tools, self.tool_choice, *settings])


def _json_size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode()) if value else 0


def request_of(row: Any) -> dict[str, Any]:
    """Return a row's keys, merged with those of the request inside it if a log or a batch file wraps one."""
    if isinstance(row, Unusable):
        raise row
    request = fields(row) if isinstance(row, dict) else {"prompt": row}
    for key in (*ENVELOPES, "input"):
        if key in request:
            inner = fields(decoded(request[key]) if key in ENVELOPES else _chat_or_text(request[key]))
            if not PROMPT_KEYS.isdisjoint(inner):
                outer = {name: value for name, value in request.items() if name not in PROMPT_KEYS}
                return request_of(outer | inner)
    for key in NESTED_SETTINGS:
        if key in request:
            with suppress(Unusable):
                request = fields(decoded(request[key])) | request
    return request


def prompt_of(request: dict[str, Any], row: int) -> Prompt:
    if any(request.get(key) for key in MEDIA):
        raise Unusable(HAS_MEDIA)
    if str(request.get("url")).endswith(("/embeddings", "/moderations")):
        raise Unusable("not asking for text")
    turns = _turns(request)
    system = _first(request, SYSTEMS)
    if system and role_of(fields(turns[0])) != "system":
        turns = [{"role": "system", "content": text_of(system)}, *turns]
    tools = _setting(request, "tools", list)
    prompt = Prompt(
        chat(turns),
        row,
        " ".join(str(request.get("category", "")).lower().split()) or None,
        tools and list(map(_tool, tools)),
        _tool_choice(decoded(request.get("tool_choice"))),
        _setting(request, "chat_template_kwargs", dict),
        _limit(_first(request, LIMITS)),
        _sampling(*(str(request.get(key, "")) for key in SAMPLING_KEYS)),
    )
    settings_size = _json_size(prompt.chat_template_kwargs) + _json_size(prompt.tool_choice)
    if prompt.size + settings_size > LARGEST_ROW_BYTES:
        raise Unusable(TOO_LONG)
    return prompt


def ignored_settings(request: dict[str, Any]) -> set[str]:
    names = set()
    for name in NEUTRAL.keys() & request.keys():
        value = request[name]
        with suppress(ValueError, AttributeError, RecursionError):
            value = json.loads(value.lower())  # a table's cell
        if value not in (None, "", [], {}, *NEUTRAL[name]):
            names.add(name)
    return names


def _first(request: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(request.get, keys)), None)


def _chat_or_text(value: Any) -> Any:
    """Return the messages that JSON text holds, or else the value itself, since a prompt may be JSON too."""
    with suppress(Unusable):
        inner = decoded(value)
        if "messages" in fields(inner) or (isinstance(inner, list) and inner and is_message(inner[0])):
            return inner
    return value


def _turns(request: dict[str, Any]) -> list[Any]:
    for key in CHATS + TEXTS:
        if not (value := request.get(key)):
            continue
        value = decoded(value) if key in CHATS else _chat_or_text(value)
        if isinstance(value, list) and value:
            # Later turns follow answers that the file does not hold.
            return [{"role": "user", "content": value[0]}] if isinstance(value[0], str) else value
        # A trace may keep counts of tokens in a column named prompt or input.
        if isinstance(value, str) and key in TEXTS and not value.isdigit():
            material = request.get("input") if key == "instruction" else None
            if not material and key in ("instruction", "question", "input"):
                material = request.get("context")
            text = f"{value}\n\n{material}" if isinstance(material, str) and material.strip() else value
            role = role_of(request) if key in ("text", "content") else None
            return [{"role": role or "user", "content": text}]
    raise Unusable(NO_TEXT)


def _setting(request: dict[str, Any], key: str, kind: type) -> Any:
    value = decoded(request.get(key)) or None
    if not (value is None or isinstance(value, kind)):
        raise Unusable(f"with an invalid value for {key}")
    return value


def _tool(given: Any) -> dict[str, Any]:
    """Return a tool in the chat API's form. The Responses and Anthropic APIs have no `function` level."""
    tool = fields(given)
    function = fields(tool.get("function", tool))
    if "name" not in function:
        raise Unusable("with a tool that is not a function")
    function.pop("type", None)
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    return {"type": "function", "function": function}


def _tool_choice(given: Any) -> Any:
    choice = fields(given)
    if "name" in choice:
        return {"type": "function", "function": {"name": choice["name"]}}
    if list(choice) == ["type"]:
        return "required" if choice["type"] == "any" else choice["type"]
    return choice or given or None


def _limit(given: Any) -> int | None:
    if given is None:
        return None
    # Not float(), which would read a spreadsheet's 1.000 as one token.
    if not (whole := re.fullmatch(r"(-?\d{1,18})(\.0)?", str(given).strip())):
        raise Unusable("with an invalid value for max_tokens")
    return max(int(whole[1]), 0) or None  # llama.cpp takes -1 for no limit


@lru_cache(maxsize=256)
def _sampling(*values: str) -> Sampling | None:
    given = {key: value.replace(",", ".") for key, value in zip(SAMPLING_KEYS, values, strict=True) if value}
    try:
        return Sampling.model_validate(given) if given else None
    except ValidationError as error:
        raise Unusable(f"with an invalid value for {error.errors()[0]['loc'][0]}") from None
