"""A server's arguments as its own parser groups them, and a --config file as the arguments that it stands for."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

FLAG = r"(--?[A-Za-z][\w.+-]*)(?:=(.*))?"
# Every other switch of vLLM has an opposite that starts with --no-.
WITHOUT_OPPOSITE = r"no-.*|disable-log-stats|aggregate-engine-logging|headless|grpc"


class Argument(NamedTuple):
    name: str  # a flag, with dashes for underscores; empty for a word that belongs to no flag
    value: str | None
    words: Sequence[str]  # as they were written


def arguments_of(words: Sequence[str]) -> list[Argument]:
    """Gives each flag the word after it, unless that is a flag too."""
    found: list[Argument] = []
    for word in words:
        if flag := re.fullmatch(FLAG, word, re.S):
            found.append(Argument(flag[1].replace("_", "-"), flag[2], [word]))
        elif found and found[-1].value is None:
            found[-1] = Argument(found[-1].name, word, [*found[-1].words, word])
        else:
            found.append(Argument("", word, [word]))
    return found


def words_of(arguments: Iterable[Argument]) -> list[str]:
    return [word for argument in arguments for word in argument.words]


def in_full(name: str, known: Collection[str]) -> str:
    """Returns the known flag that this one abbreviates, as --tp does --tp-size, or else the name as it is."""
    fitting = [each for each in known if each.startswith(name)] if name.startswith("--") else []
    return name if name in known or not fitting else fitting[0]


def file_arguments(settings: Mapping[Any, Any], has_opposites: bool) -> list[Argument]:
    """Returns the arguments that vLLM or SGLang makes of the settings in a --config file.

    Only vLLM's modules turn a switch off for `false`. `vllm serve` and SGLang pass over it.
    """
    found = []
    for key, value in settings.items():
        name = str(key).replace("_", "-")
        if value is False and has_opposites and not re.fullmatch(WITHOUT_OPPOSITE, name):
            name, value = f"no-{name}", True
        if value is False or value == []:
            continue
        items = [json.dumps(value, default=str)] if isinstance(value, dict) else value
        values = [] if items is True else list(map(str, items)) if isinstance(items, list) else [str(items)]
        found.append(Argument(f"--{name}", values[0] if values else None, [f"--{name}", *values]))
    return found
