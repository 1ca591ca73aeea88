"""A server under `docker run` or `podman run`. While it is measured, speccost chooses its name, ports and cards."""

import posixpath
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

from speccost.config.command import ASSIGNMENT
from speccost.core.errors import Refusal
from speccost.subjects.server.arguments import Argument, words_of
from speccost.subjects.server.flavor import LOOPBACK
from speccost.subjects.server.launcher import (
    ORDER,
    VISIBLE,
    Command,
    Launcher,
    Leased,
    card_names,
    end_of_program,
    variables_in,
    with_values,
)

ENGINES = ("docker", "podman")
CDI, OFFERED, ANY_CARD = "nvidia.com/gpu=", "NVIDIA_VISIBLE_DEVICES", "any"
LETTERS = {"d": "detach", "i": "interactive", "t": "tty", "P": "publish-all", "q": "quiet"}
LETTERS |= {"e": "env", "p": "publish", "v": "volume", "w": "workdir"}
# The options of either engine that take no value. The first word that belongs to no option is the image.
SWITCHES = (
    r"--(detach|interactive|tty|publish-all|quiet|rmi?|init|privileged|read-only(-tmpfs)?|no-healthcheck|help"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket|replace|env-host|http-proxy|no-hosts"
    r"|no-hostname|passwd|rootfs|tls-verify|unsetenv-all)"
)
REPLACED = r"--(detach|interactive|tty|publish(-all)?|rmi?|name|replace|restart|cidfile|sig-proxy|gpus)"


def _options(words: Sequence[str]) -> tuple[list[Argument], int]:
    """Returns the options of `run` under their long names, and how many words they take."""
    left, found = list(words), []
    while left and re.match(r"--?\w", left[0]):
        word = left.pop(0)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
        else:
            name, equals, value = (
                f"--{LETTERS[word[1]]}" if word[1] in LETTERS else word[:2],
                word[2:],
                word[2:],
            )
            if re.fullmatch(SWITCHES, name) and value[:1].isalpha():  # as in -itd
                left.insert(0, f"-{value}")
                equals = ""
            value = value.removeprefix("=")
        if re.fullmatch(SWITCHES, name):
            found.append(Argument(name, value if equals else "true", [f"{name}={value}" if equals else name]))
        elif equals or left:
            value = value if equals else left.pop(0)
            found.append(Argument("--network" if name == "--net" else name, value, [name, value]))
    if not left:
        raise Refusal("`launch` names no image to run")
    return found, len(words) - len(left)


@dataclass(frozen=True)
class Container(Launcher):
    engine: Sequence[str]  # the program, with any variables before it
    options: Sequence[Argument]
    image_at: int  # in `head`

    def _given(self, name: str) -> list[str]:
        return [each.value or "" for each in self.options if each.name == name]

    @property
    def variables(self) -> dict[str, str]:
        return variables_in([*self._given("--env"), *self.head[self.image_at :], *self.arguments])

    @property
    def _devices(self) -> list[str]:
        return [each.removeprefix(CDI) for each in self._given("--device") if each.startswith(CDI)]

    @property
    def _offered(self) -> list[str]:
        """The cards that the engine puts into the container, which may be just "all"."""
        if not (requests := self._given("--gpus")):
            has_runtime = "nvidia" in self._given("--runtime") or OFFERED in self.variables
            return self._devices or card_names(self.variables.get(OFFERED, "all") if has_runtime else "")
        request = re.sub("[\"']", "", ",".join(requests))
        if named := re.findall(r"device=([^=]*?)(?=,\w+=|$)", request):
            return card_names(",".join(named))
        count = re.search(r"(?:^|count=)([0-9]{1,4})(?:,|$)", request)
        return [ANY_CARD] * int(count[1]) if count else ["all"]

    @property
    def cards(self) -> list[str] | None:
        offered, inside = self._offered, super().cards
        if "all" in offered:
            return inside
        if inside is None:
            return offered
        by_index = {str(index): name for index, name in enumerate(offered)}
        return [by_index.get(name, name) for name in inside if name in by_index or not name.isdigit()]

    @property
    def asks_for_cards(self) -> bool:
        return self.cards != []

    @property
    def host(self) -> str:
        """A published port leads to the container's own interface, and not to its loopback."""
        return LOOPBACK if "host" in self._given("--network") else "0.0.0.0"

    def _mounts(self) -> Iterator[tuple[str, str]]:
        """Yields each mount's path in the container, and its path on this machine."""
        for volume in self._given("--volume"):
            source, _, rest = volume.partition(":")
            if rest and source.startswith(("/", ".")):
                yield rest.partition(":")[0], source
        for mount in self._given("--mount"):
            target = re.search(r"(?:^|,)(?:target|dst|destination)=([^,]+)", mount)
            if (
                target
                and "type=bind" in mount
                and (found := re.search(r"(?:^|,)(?:source|src)=([^,]+)", mount))
            ):
                yield target[1], found[1]

    def local_path(self, name: str) -> Path | None:
        inside = PurePosixPath(posixpath.normpath(posixpath.join("", *self._given("--workdir")[-1:], name)))
        for target, source in sorted(self._mounts(), reverse=True):  # the deepest first
            if inside.is_relative_to(target):
                return Path(source, inside.relative_to(target))
        return None

    def _with_options(self, *options: str) -> list[str]:
        return [*self.head[: self.image_at], *options, *self.head[self.image_at :], *self.arguments]

    def setting(self, environment: Sequence[str]) -> list[str]:
        return self._with_options(
            *(f"--env={name}={value}" for name, value in variables_in(environment).items())
        )

    def showing(self, path: str) -> list[str]:
        return self._with_options("--volume", f"{path}:{path}:ro")

    @property
    def _is_podman(self) -> bool:
        return Path(self.engine[-1]).name == "podman"

    def _card_options(self, leased: Leased) -> list[str]:
        """Asks for the leased cards in the way in which the command asks for its own."""
        uuids = ",".join(leased.uuids)
        if not uuids:
            return []
        if self._devices or (self._is_podman and self._given("--gpus")):
            return [f"--device={CDI}{index}" for index in leased.indices]
        # The value of --gpus is read as CSV.
        return ["--gpus", f'"device={uuids}"'] if self._given("--gpus") else [f"--env={OFFERED}={uuids}"]

    def command(self, arguments: Sequence[str], port: int, leased: Leased, passed: Sequence[str]) -> Command:
        name, variables = f"speccost-{secrets.token_hex(6)}", leased.variables
        if "true" not in self._given("--privileged"):  # which would show it every card of the machine
            variables |= {VISIBLE: ",".join(map(str, range(len(leased.uuids))))}
        kept = [
            each
            for each in self.options
            if not re.fullmatch(REPLACED, each.name)
            and not (each.name == "--device" and str(each.value).startswith(CDI))
            and not (each.name == "--env" and str(each.value).partition("=")[0] in (VISIBLE, ORDER, OFFERED))
        ]
        options = ["--rm", "--name", name, *words_of(kept), *self._card_options(leased)]
        options += [] if self.host == LOOPBACK else ["--publish", f"{LOOPBACK}:{port}:{port}"]
        options += [f"--env={variable}={value}" for variable, value in variables.items()]
        # Given only a name, the engine takes the value from its own environment.
        options += [f"--env={variable}" for variable in passed]
        return Command(
            [
                *self.engine,
                "run",
                *options,
                *with_values([*self.head[self.image_at :], *arguments], variables),
            ],
            {},
            [*self.engine, "rm", "--force", "--volumes", *["--time=0"] * self._is_podman, name],
            [*self.engine, "inspect", "--format", "{{.State.Pid}}", name],
        )


def _container(words: Sequence[str], engine_at: int) -> Container:
    engine, run_at = words[: engine_at + 1], words.index("run", engine_at)
    others = [word for word in engine[:-1] if Path(word).name != "env" and not re.fullmatch(ASSIGNMENT, word)]
    if others := others + [word for word in words[engine_at + 1 : run_at] if word != "container"]:
        raise Refusal(
            f"leave {others[0]} out of `launch`. Only variables may come before `{Path(engine[-1]).name} run`, "
            "since speccost must be able to reach the container and to remove it"
        )
    options, taken = _options(words[run_at + 1 :])
    for each in options:
        if each.name == "--pod" or (
            each.name == "--network" and re.match("none$|container:", each.value or "")
        ):
            raise Refusal(
                f"leave {each.name} {each.value} out of `launch`: speccost could not reach the server"
            )
    image_at = run_at + 1 + taken
    end = end_of_program(words[image_at + 1 :])
    is_official = "vllm-openai" in words[image_at] and all(each.name != "--entrypoint" for each in options)
    at = image_at + 1 + (end or 0)
    return Container(words[:at], words[at:], bool(end) or is_official, engine, options, image_at)


def launcher_of(words: Sequence[str]) -> Launcher:
    for at, (word, following) in enumerate(pairwise(words)):
        is_engine = Path(word).name in ENGINES and re.match("run$|container$|-", following)
        if is_engine and "run" in words[at:]:
            return _container(words, at)
    end = end_of_program(words)
    return Launcher(words[: end or 1], words[end or 1 :], bool(end))
