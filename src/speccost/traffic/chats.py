"""Turns the messages of any export into OpenAI chat messages."""

import json
from functools import lru_cache
from typing import Any

from speccost.core.files import TOO_DEEP, is_too_deep

Messages = list[dict[str, Any]]
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
MEDIA = ("image", "images", "image_url", "audio", "video", "videos")
NO_TEXT, HAS_MEDIA, NOT_JSON = "with no text", "with an image or audio", "not valid JSON"
BAD_MESSAGE = "with a message that is not a known role and text"


class Unusable(Exception):
    """A row that gives no prompt. The message is the cause, worded to follow a count."""


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return "_".join(name.lower().split())


def fields(value: Any) -> dict[str, Any]:
    """Return an object with its keys in lower case and without its nulls, or {} for any other value."""
    if not isinstance(value, dict):
        return {}
    return {plain_name(key): item for key, item in value.items() if item is not None}


def parsed(text: str) -> Any:
    """Return the value of JSON text, or the Unusable that says why it has none."""
    try:
        return Unusable(TOO_DEEP) if is_too_deep(text) else json.loads(text)
    except ValueError:
        return Unusable(NOT_JSON)


def decoded(value: Any) -> Any:
    """Return the list or object that a table's cell holds as JSON text. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parsed(value)
    if isinstance(value, Unusable):
        raise value
    return value


def role_of(turn: dict[str, Any]) -> str | None:
    return ROLES.get(plain_name(str(turn.get("role") or turn.get("from"))))


def is_message(value: Any) -> bool:
    turn = fields(value)
    return role_of(turn) is not None and ("content" in turn or "value" in turn)


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for given in content if isinstance(content, list) else [content]:
        part = {"text": given} if isinstance(given, str) else fields(given)
        kind = str(part.get("type", "")).lower()
        if isinstance(part.get("text"), str) and kind in ("", "text", "input_text", "output_text"):
            texts.append(part["text"])
        elif any(word in kind for word in MEDIA):
            raise Unusable(HAS_MEDIA)
        elif "thinking" not in kind:
            raise Unusable("with content that is not text")
    return "\n".join(texts)  # as vLLM joins them


def chat(turns: list[Any]) -> Messages:
    """Return the conversation up to the last turn that the model answers."""
    messages: Messages = []
    for turn in map(fields, turns):
        if turn.get("type") == "reasoning":
            continue
        message = _message(turn)
        if turn.get("type") == "function_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        elif message["role"] != "system" or message["content"].strip():
            messages.append(message)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"].strip()):
        raise Unusable(NO_TEXT)
    if messages[-1]["role"] == "system":
        raise Unusable("ending on a system message")
    return messages


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    # The Responses API gives a call and its result as items without a role.
    if turn.get("type") == "function_call":
        turn = {"role": "assistant", "tool_calls": [{"id": turn.get("call_id"), "function": turn}]}
    elif turn.get("type") == "function_call_output":
        turn = {"role": "tool", "tool_call_id": turn.get("call_id"), "content": turn.get("output", "")}
    if not (role := role_of(turn)):
        raise Unusable(BAD_MESSAGE)
    if turn.get("images"):
        raise Unusable(HAS_MEDIA)
    content = turn.get("content", turn.get("value", turn.get("text")))
    message: dict[str, Any] = {"role": role, "content": "" if content is None else text_of(content)}
    if role == "assistant" and (calls := decoded(turn.get("tool_calls"))):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
        if content is None:
            message["content"] = None
    for key in ("tool_call_id", "name"):
        if turn.get(key):
            message[key] = str(turn[key])
    return message


def _call(given: Any) -> dict[str, Any]:
    call = fields(given)
    function = fields(call.get("function", call))
    if not isinstance(function.get("name"), str):
        raise Unusable(BAD_MESSAGE)
    arguments = function.get("arguments", "{}")
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    identity = {"id": str(call["id"])} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
