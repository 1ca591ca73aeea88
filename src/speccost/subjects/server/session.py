"""Connects to a server, launched or already running, and holds what a measurement needs of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from speccost.config.sampling import Sampling
from speccost.config.settings import Settings
from speccost.core.errors import Refusal
from speccost.devices.device import Device, Lease
from speccost.devices.gpu import use_gpus
from speccost.subjects.local import metered, use
from speccost.subjects.server.arguments import words_of
from speccost.subjects.server.client import Client
from speccost.subjects.server.flavor import Flavor, ServerInfo
from speccost.subjects.server.keys import ServerSubject
from speccost.subjects.server.launch import launched
from speccost.subjects.server.line import read_line
from speccost.subjects.server.workload import Workload
from speccost.traffic.prompts import Prompt

OWN_COUNTER = "the server's own energy counter"


@dataclass(frozen=True)
class Server:
    device: Device
    described: ServerInfo
    workload: Workload
    output_tokens: int

    @cached_property
    def budget(self) -> int:
        """A stream that is being timed may write this many tokens."""
        context, slot = self.workload.context, self.described.slot_tokens
        # A tenth is kept free, since the texts' lengths in tokens differ.
        if slot and (room := slot - round(1.1 * context) - 8) < 16:
            raise Refusal(f"context {context} leaves no room to decode: the server allows {slot} tokens")
        return min(self.output_tokens, room) if slot else self.output_tokens

    def at(self, context: int) -> "Server":
        return replace(self, workload=replace(self.workload, context=context))


def _at_url(client: Client, flavor: Flavor, lease: Lease) -> Device:
    """Return the device behind a `url`. Only GPUs listed in `gpus` are metered, as the server may be remote."""
    device = use_gpus(lease, is_shared=True) if lease.gpus else Device({})
    if not device.sensors and flavor.read(client.metrics(), [], 0).totals.joules is not None:
        device.meter = OWN_COUNTER
    return device


@contextmanager
def serving(
    subject: ServerSubject,
    settings: Settings,
    flavor: Flavor,
    command: Sequence[str],
    lease: Lease,
    log: Path,
    prompts: list[Prompt],
    context: int,
    sampling: Sampling,
) -> Iterator[Server]:
    """Launch the server or connect to it, and yield it once it answers."""
    key_variable, timeout_s = subject.api_key_env, settings.measure.timeout_seconds
    line = read_line(command, subject.flavor)
    with ExitStack() as held:
        if subject.launch:
            device = use(settings, lease)
            client = held.enter_context(launched(line, flavor, key_variable, log, lease, settings))
        else:
            client = Client(str(subject.url), key_variable, timeout_s, settings.keep_text)
            device = metered(settings, _at_url(client, flavor, lease))
            device.setup.setdefault("device", f"the server at {subject.url}")
        try:
            described = flavor.describe(client)
        except (LookupError, TypeError, AttributeError):
            raise Refusal(f"the server at {client.url} does not answer like {subject.flavor}") from None
        device.setup |= {"server": subject.flavor, **described.setup}
        device.run |= {
            "max_width": described.slots or flavor.max_width(words_of(line.arguments))
        } | described.limits
        model = described.setup["model"]
        workload = Workload(client, flavor, model, prompts, context, sampling, settings.seed)
        server = Server(device, described, workload, subject.output_tokens)
        _ = server.budget  # refuses a context that is too long
        yield server
