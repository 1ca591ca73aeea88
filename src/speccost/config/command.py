"""A command, as a list of words or as one line of a shell."""

import os
import re
import shlex
from itertools import takewhile
from typing import Any

from speccost.config.numbers import refuse_split_numbers

NO_SHELL = "is run without a shell"
PASSED_ON = r"""(?<!\S)((?:-e|--env)[\s=]+)("?)(\w+)=("?)\$(?:\3|\{\3\})\4\2(?!\S)"""
ASSIGNMENT = r"([A-Za-z_]\w*)=((?s:.*))"
QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def _refuse_shell_syntax(line: str) -> None:
    """Refuse what only a shell would understand. No message repeats the line, which may hold a secret."""
    bare = re.sub(QUOTED, "_", line)
    in_double_quotes = [re.sub(r"\\.", "", part) for part in re.findall(QUOTED, line) if part[0] == '"']
    if re.search("[$`]", "".join([bare, *in_double_quotes])):
        raise ValueError(f"{NO_SHELL}, so $ and ` are not expanded. Write the value, or launch a script")
    if found := re.search(r"[|&;<>()]+|(?<!\S)#", bare):
        raise ValueError(f"{NO_SHELL}, so {found[0]} has no effect. Remove or quote it, or launch a script")


def _with_env(split: list[str]) -> list[str]:
    """Return the words with `env` before the variables that a shell would set, or export, for the command."""
    lead = list(takewhile(lambda word: word in ("export", "env") or re.fullmatch(ASSIGNMENT, word), split))
    if not lead or lead[0] == "env":
        return split
    if len(lead) == len(split):
        raise ValueError("sets variables, but has no command after them")
    assignments = (word.partition("=") for word in lead if "=" in word)
    return ["env", *(f"{name}={_at_home(value)}" for name, _, value in assignments), *split[len(lead) :]]


def _at_home(word: str) -> str:
    return os.path.expanduser(word)  # noqa: PTH111 (Path would also tidy the slashes)


def words(given: Any) -> Any:
    if isinstance(given, list):
        refuse_split_numbers(given)
        return ["env", *given] if given and re.fullmatch(ASSIGNMENT, str(given[0])) else given
    if not isinstance(given, str):
        return given
    # YAML may have folded the line break after a backslash into a space.
    line = re.sub(r"\\[ \t]*\r?\n|(?<=\s)\\ |\\(?= -)", "", given)
    # A container's engine takes `-e NAME` from its own environment, which is what a shell would do here.
    line = re.sub(PASSED_ON, r"\1\3", line)
    try:
        split = shlex.split(line)
    except ValueError:
        raise ValueError("has a quote that is not closed, or ends in a backslash") from None
    _refuse_shell_syntax(line)
    return _with_env(list(map(_at_home, split)))
