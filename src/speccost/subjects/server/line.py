"""A `launch` line with its --config file: what it asks of the server, and what of that cannot be measured."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from speccost.core.errors import Refusal
from speccost.core.files import read_text
from speccost.subjects.server.arguments import Argument, arguments_of, file_arguments, in_full, words_of
from speccost.subjects.server.container import launcher_of
from speccost.subjects.server.credentials import first_secret
from speccost.subjects.server.launcher import VISIBLE, Launcher

TAKE_FILES = ("vllm", "sglang")


def _file_name(arguments: Sequence[Argument], flavor: str) -> str | None:
    """Both servers ignore a file that is given as --config=FILE."""
    names = (each.value or "" for each in arguments if each.words[0] == "--config" and flavor in TAKE_FILES)
    return next((name for name in names if name.lower().endswith((".yaml", ".yml"))), None)


@dataclass(frozen=True)
class Line:
    flavor: str
    launcher: Launcher
    filed: Sequence[Argument] | None = ()  # what its --config file sets, or None if that file is not here

    @property
    def file(self) -> Path | None:
        """Where its --config file is on this machine, if it has one and that is known."""
        name = _file_name(self.written, self.flavor)
        return self.launcher.local_path(name) if name else None

    @property
    def written(self) -> list[Argument]:
        return arguments_of(self.launcher.arguments)

    @property
    def arguments(self) -> list[Argument]:
        """A later one overrides an earlier one, as in the server."""
        return [*(self.filed or ()), *self.written]

    @property
    def _address_flags(self) -> list[str]:
        return ["--host", "--port", *["--bind"] * (self.flavor == "metrale")]

    @property
    def without_address(self) -> list[str]:
        return words_of(each for each in self.written if each.name not in self._address_flags)

    def size(self, spellings: Collection[str]) -> int | None:
        """Returns the number that the line gives a flag, or None if it has no such flag."""
        given = [each for each in self.arguments if in_full(each.name, spellings) in spellings]
        if given and not re.fullmatch("[0-9]{1,4}", given[-1].value or ""):
            raise Refusal(f"{given[-1].name} in `launch` needs a whole number")
        return int(given[-1].value or 0) if given else None

    def with_file_written_out(self) -> list[Argument]:
        """Returns arguments that mean the same to the server, and need no --config file."""
        written = [each for each in self.written if each.name != "--config"]
        # Before a script, a flag of one letter is most likely its interpreter's.
        shortest = 1 if self.launcher.is_direct else 3
        first = next((at for at, each in enumerate(self.written) if len(each.name) >= shortest), 0)
        names_model = any(each.name == "--model" for each in written) or (first and self.launcher.is_direct)
        filed = [each for each in self.filed or () if not (names_model and each.name == "--model")]
        return [*written[:first], *filed, *written[first:]]

    @property
    def as_served(self) -> list[str]:
        """The words in which to look for the model. An image runs `serve` itself, and a file may name the model."""
        head = ["serve"] if self.launcher.is_direct else self.launcher.head
        return [*head, *words_of(self.with_file_written_out())]

    def check(self, reserved: tuple[str, ...]) -> None:
        """Refuses what would spoil a start. `reserved` has the prefixes of the flags that speccost adds."""
        name, words = _file_name(self.written, self.flavor), [*self.launcher.head, *self.launcher.arguments]
        if self.filed is None:
            mend = (
                f"there is no {self.file}"
                if self.file
                else "it is in no mount. Mount it with -v, and give its full path"
            )
            raise Refusal(f"speccost must read the --config file {name}, but {mend}")
        if secret := next(filter(None, (first_secret(each.words) for each in self.filed)), None):
            raise Refusal(
                f"{name} holds {secret}, which could reach the logs. Export it as a variable instead"
            )
        for each in self.arguments:
            if each.name.startswith(reserved) and each.name not in (
                *self._address_flags,
                "--api-server-count",
            ):
                raise Refusal(
                    f"leave {each.name} out of launch: speccost sets it. Name the drafter in `draft`"
                )
        for shell, flag, script in zip(words, words[1:], words[2:], strict=False):
            if re.fullmatch(r"(.*/)?(ba|da|z)?sh -[a-z]*c", f"{shell} {flag}") and "$" not in script:
                raise Refusal(
                    'the script in `launch` must end with "$@", to pass on the flags that speccost adds'
                )
        if any(re.search(rf"(^|\s){VISIBLE}=\S*\s+\D", word) for word in words):
            raise Refusal(
                f"move {VISIBLE} out of the script, to the front of `launch`, where speccost can set it"
            )


def read_line(words: Sequence[str], flavor: str) -> Line:
    launcher = launcher_of(words)
    if not (name := _file_name(arguments_of(launcher.arguments), flavor)):
        return Line(flavor, launcher)
    # Path.is_file would raise on a word that is too long for a name.
    if not ((path := launcher.local_path(name)) and os.path.isfile(path)):  # noqa: PTH113
        return Line(flavor, launcher, None)
    try:
        settings = yaml.safe_load(read_text(path)) or {}
        if isinstance(settings, dict):
            return Line(flavor, launcher, file_arguments(settings, launcher.head[-1].startswith("vllm.")))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        pass  # the error would quote the file, which may hold a secret
    raise Refusal(f"the --config file {path} must be valid YAML, with keys and their values")
