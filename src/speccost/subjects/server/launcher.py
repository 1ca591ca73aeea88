"""How a command is started, reached and stopped. This one runs a process, and container.py has the other."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from speccost.config.command import ASSIGNMENT
from speccost.subjects.server.flavor import LOOPBACK

VISIBLE, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
MODULES = r"vllm\.entrypoints\.[\w.]+|sglang\.launch_server"


class Leased(NamedTuple):
    """The cards that a server is to run on."""

    uuids: Sequence[str] = ()
    indices: Sequence[str] = ()  # in the order of the bus; a MIG slice has none, and goes by its UUID
    takes_uuids: bool = True

    @property
    def variables(self) -> dict[str, str]:
        return {ORDER: "PCI_BUS_ID", VISIBLE: ",".join(self.uuids if self.takes_uuids else self.indices)}


class Command(NamedTuple):
    words: list[str]
    variables: Mapping[str, str]
    removal: Sequence[str] = ()  # stops a server that is no descendant of the command
    pid_query: Sequence[str] = ()  # prints the process id of such a server


def end_of_program(words: Sequence[str]) -> int | None:
    """Returns where the arguments of vLLM's or SGLang's own program begin, or None if neither is named."""
    for at, word in enumerate(words):
        if re.fullmatch(MODULES, word):
            return at + 1
        if at and word == "serve" and Path(words[at - 1]).name in ("vllm", "sglang"):
            return at + 1
    return None


def variables_in(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for word in words if (found := re.fullmatch(ASSIGNMENT, word))}


def with_values(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Returns the words with these values, wherever they set one of the variables."""
    parts = (word.partition("=") for word in words)
    return [name + equals + (variables.get(name, value) if equals else "") for name, equals, value in parts]


def card_names(listed: str) -> list[str]:
    names = (name.strip() for name in listed.split(","))
    return list(dict.fromkeys(name for name in names if name not in ("", "-1", "none", "void")))


@dataclass(frozen=True)
class Launcher:
    head: Sequence[str]  # all that comes before the server's own arguments
    arguments: Sequence[str]
    is_direct: bool  # it runs vLLM or SGLang itself, and no script that could add arguments

    @property
    def variables(self) -> dict[str, str]:
        """Those that the command sets for the server."""
        return variables_in([*self.head, *self.arguments])

    @property
    def cards(self) -> list[str] | None:
        """The cards to which the command confines the server, or None if it sees them all."""
        return card_names(self.variables[VISIBLE]) if VISIBLE in self.variables else None

    @property
    def asks_for_cards(self) -> bool:
        return bool(self.cards)

    @property
    def host(self) -> str:
        """Where the server must listen, to be reached on this machine's loopback."""
        return LOOPBACK

    def local_path(self, name: str) -> Path | None:
        """Returns where a file that the server would open is on this machine, or None if that is not known."""
        return Path(name)

    def setting(self, environment: Sequence[str]) -> list[str]:
        """Returns the command's words with more variables for the server, which are given as `env NAME=VALUE`."""
        return [*environment, *self.head, *self.arguments]

    def showing(self, path: str) -> list[str]:
        """Returns the command's words, changed so that the server can read this absolute path of this machine."""
        return [*self.head, *self.arguments]

    def command(self, arguments: Sequence[str], port: int, leased: Leased, passed: Sequence[str]) -> Command:
        """Returns what to run while measuring. The server must inherit the variables that `passed` names."""
        return Command(with_values([*self.head, *arguments], leased.variables), leased.variables)
