"""A command, as a list of words or as one line of a shell."""

import os
import re
import shlex
from typing import Any

from speccost.config.numbers import refuse_split_numbers

NO_SHELL = "is run without a shell"
QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def _refuse_shell_syntax(line: str) -> None:
    """Refuse what only a shell would understand. No message repeats the line, which may hold a secret."""
    bare = re.sub(QUOTED, "_", line)
    in_double_quotes = [re.sub(r"\\.", "", part) for part in re.findall(QUOTED, line) if part[0] == '"']
    if re.search("[$`]", "".join([bare, *in_double_quotes])):
        raise ValueError(f"{NO_SHELL}, so $ and ` are not expanded. Write the value, or launch a script")
    if found := re.search(r"[|&;<>()]+|(?<!\S)#", bare):
        raise ValueError(f"{NO_SHELL}, so {found[0]} has no effect. Remove or quote it, or launch a script")
    if found := re.match(r"\s*(\w+)=", bare):
        raise ValueError(f"{NO_SHELL}. To set {found[1]}, export it or start the command with `env`")


def words(given: Any) -> Any:
    if isinstance(given, list):
        refuse_split_numbers(given)
    if not isinstance(given, str):
        return given
    # YAML may have folded the line break after a backslash into a space.
    line = re.sub(r"\\\n|(?<=\s)\\ ", "", given)
    try:
        split = shlex.split(line)
    except ValueError:
        raise ValueError("has a quote that is not closed, or ends in a backslash") from None
    _refuse_shell_syntax(line)
    return [os.path.expanduser(word) for word in split]  # noqa: PTH111 (Path would also tidy the slashes)
