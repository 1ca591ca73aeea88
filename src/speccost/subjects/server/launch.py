"""Starts the user's server on loopback, and stops it whatever happens."""

import os
import re
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil

from speccost.config.settings import Settings
from speccost.core.children import drop_output, start_kept
from speccost.core.errors import Refusal
from speccost.core.keeper import remove
from speccost.devices.cpu import adopting
from speccost.devices.device import Lease
from speccost.devices.discovery import bus_index
from speccost.subjects.server.client import Client, Unreachable
from speccost.subjects.server.flavor import LOOPBACK, Flavor
from speccost.subjects.server.key_file import OPEN, UNREAD, with_key_file
from speccost.subjects.server.launcher import Command, Leased
from speccost.subjects.server.line import Line
from speccost.traffic.prompts import WITHHELD

LOG_LINES = 15
DROPPED = f"speccost: the server is up. Its further output is dropped, as it {WITHHELD}.\n"
# An exception's own message, about the depth or memory. What follows "[type=" merely echoes the whole config.
CANNOT = re.compile(
    r"(\w+Error:|Value error,)((?!\[type=).)*"
    r"(?i:num.speculative.tokens|num.draft.tokens|out of memory|no available memory|available KV cache memory)"
    r"((?!\[type=).)*"
)


class Exited(Refusal):
    """The server ended before it was up."""

    cause: str | None = None  # its own words, if they say that it cannot run at this depth


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def measuring_command(line: Line, flavor: Flavor, port: int, lease: Lease) -> Command:
    # vLLM up to 0.22 reads CUDA_VISIBLE_DEVICES as numbers.
    leased = Leased(lease.gpus, list(map(bus_index, lease.gpus)), takes_uuids=line.flavor != "vllm")
    address = [line.launcher.host if word == LOOPBACK else word for word in flavor.address(port)]
    arguments = [*line.without_address, *flavor.measuring_flags(line.launcher.arguments), *address]
    passed = [flavor.key_variable] if flavor.key_variable and flavor.key_variable in os.environ else []
    return line.launcher.command(arguments, port, leased, passed)


def _outside_process(command: Command) -> psutil.Process:
    """Returns a container's first process. Without it, its work would pass for another program's."""
    with suppress(OSError, ValueError, subprocess.SubprocessError, psutil.Error):
        process = psutil.Process(int(subprocess.check_output(command.pid_query, timeout=60)))
        if process.create_time() >= psutil.Process().create_time():  # else the id is of another namespace
            return process
    raise Refusal(
        "speccost cannot see the container's processes. Run it on the container's host, or use `url`"
    )


@contextmanager
def launched(
    line: Line, flavor: Flavor, key_variable: str, log: Path, lease: Lease, settings: Settings
) -> Iterator[Client]:
    if flavor.key_variable and not os.environ.get(key_variable):
        # Loopback is open to every user of the machine. A process's environment is not.
        key_variable = flavor.key_variable
        os.environ[key_variable] = os.environ.get(key_variable) or secrets.token_hex(16)
    start = partial(
        _started, flavor=flavor, key_variable=key_variable, log=log, lease=lease, settings=settings
    )
    with ExitStack() as held:
        keyed = (
            with_key_file(line, os.environ[key_variable].strip())
            if flavor.takes_key_in_file
            else nullcontext(line)
        )
        try:
            client = held.enter_context(start(held.enter_context(keyed)))
        except Exited as error:
            if not (flavor.takes_key_in_file and UNREAD.search(str(error))):
                raise
            print(OPEN, flush=True)
            client = held.enter_context(start(line))
        yield client


@contextmanager
def _started(
    line: Line, flavor: Flavor, key_variable: str, log: Path, lease: Lease, settings: Settings
) -> Iterator[Client]:
    port, timeout_s = _free_port(), settings.measure.timeout_seconds
    log.parent.mkdir(parents=True, exist_ok=True)
    earlier = log.stat().st_size if log.exists() else 0
    command = measuring_command(line, flavor, port, lease)
    with ExitStack() as held:
        held.callback(remove, command.removal)  # should the keeper have been killed
        output = held.enter_context(log.open("ab", buffering=0))
        keeper = held.enter_context(
            start_kept(
                command.words, lease.locks, None, output, key_variable, command.variables, command.removal
            )
        )
        url, deadline = f"http://{LOOPBACK}:{port}", time.monotonic() + timeout_s
        while not _is_up(Client(url, key_variable, min(timeout_s, 30), settings.keep_text)):
            if (has_exited := keeper.poll() is not None) or time.monotonic() > deadline:
                said = log.read_bytes()[earlier:].decode(errors="replace")
                tail = "\n  ".join([f"The end of {log}:", *said.splitlines()[-LOG_LINES:]])
                if not has_exited:
                    raise Refusal(f"the server was not up within measure.timeout_seconds. {tail}")
                error, found = Exited(f"the server exited. {tail}"), CANNOT.search(said)
                error.cause = found[0].strip()[:300] if found else None
                raise error
            time.sleep(0.05)
        if not settings.keep_text:
            drop_output(keeper)
            output.write(DROPPED.encode())
        if command.pid_query:
            held.enter_context(adopting(_outside_process(command)))
        yield Client(url, key_variable, timeout_s, settings.keep_text)


def _is_up(client: Client) -> bool:
    try:
        client.text("/health")
    except Unreachable:
        return False
    return True
