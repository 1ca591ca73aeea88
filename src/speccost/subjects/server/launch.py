"""Starts the user's server on loopback, and stops it whatever happens."""

import os
import re
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from speccost.config.settings import Settings
from speccost.core.children import drop_output, start_kept
from speccost.core.errors import Refusal
from speccost.devices.device import Lease
from speccost.subjects.server.client import Client, Unreachable
from speccost.subjects.server.flavor import LOOPBACK, Flavor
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


@contextmanager
def launched(
    command: Sequence[str], flavor: Flavor, key_variable: str, log: Path, lease: Lease, settings: Settings
) -> Iterator[Client]:
    port, timeout_s = _free_port(), settings.measure.timeout_seconds
    if flavor.key_variable and not os.environ.get(key_variable):
        # Loopback is open to every user of the machine. A process's environment is not.
        key_variable = flavor.key_variable
        os.environ[key_variable] = os.environ.get(key_variable) or secrets.token_hex(16)
    log.parent.mkdir(parents=True, exist_ok=True)
    earlier = log.stat().st_size if log.exists() else 0
    words = [*command, *flavor.measuring_flags(command), *flavor.address(port)]
    with (
        log.open("ab", buffering=0) as output,
        start_kept(words, lease.locks, output=output, secret_variable=key_variable) as keeper,
    ):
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
        yield Client(url, key_variable, timeout_s, settings.keep_text)


def _is_up(client: Client) -> bool:
    try:
        client.text("/health")
    except Unreachable:
        return False
    return True
