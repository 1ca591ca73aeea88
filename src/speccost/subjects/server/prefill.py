"""A server's prefill: how long the first token takes, and how long a decoding sequence is held up for it.

The two differ. The first includes HTTP and the tokenizer, which hold up nobody, and some servers decode in the
very step that prefills. So the second is measured too: prompts are sent beside one decoding stream, and what
that stream's steps took beyond their usual time is shared among the prompts.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import fmean, median

from speccost.config.settings import Measure
from speccost.core.errors import Infeasible
from speccost.core.record import PrefillTiming
from speccost.devices.meter import joules_over
from speccost.subjects.prefill import WINDOW_S, prompt_lengths, repeated
from speccost.subjects.server.batch import StreamsEnded, running
from speccost.subjects.server.session import Server

QUIET_STEPS = 8


def _ask(server: Server, length: int) -> tuple[float, int]:
    """Send a fresh prompt, and return the milliseconds to its first token, and its length in tokens."""
    workload = server.workload
    (body,) = workload.padded(1, length, 1)
    began = time.perf_counter()
    tokens = workload.prompt_tokens(workload.cost_path, body)
    return (time.perf_counter() - began) * 1e3, tokens


def _stall_ms(server: Server, length: int, depth: int, seconds: float) -> float:
    workload = server.workload
    bodies = workload.padded(1, workload.shortest_prompt, server.budget)
    with running(workload, workload.cost_path, depth, bodies) as (batch, _):

        def stretch(act: Callable[[], object], least_steps: int) -> tuple[float, float, int]:
            """Repeat `act` beside the stream, and return the seconds, the steps, and how often it ran."""
            first = last = batch.next_step()
            count = 0
            while last.at - first.at < seconds or last.since(first).steps < least_steps:
                act()
                count, last = count + 1, batch.next_step()
                batch.require_alive()
            return batch.seconds(first, last), last.since(first).steps, count

        batch.await_decoding(trust_gauges=False)
        before = stretch(pause := partial(time.sleep, seconds / 4), QUIET_STEPS)
        busy_s, steps, prompts = stretch(partial(_ask, server, length), 1)
        after = stretch(pause, QUIET_STEPS)
    step_s = fmean(quiet_s / quiet_steps for quiet_s, quiet_steps, _ in (before, after))
    return max(busy_s - steps * step_s, 0) / prompts * 1e3


def time_prefills(server: Server, depth: int, settings: Measure) -> list[PrefillTiming]:
    found, seconds = [], min(WINDOW_S, settings.max_seconds or WINDOW_S)
    for length in prompt_lengths(server.workload.context):
        answers, readings = repeated(partial(_ask, server, length), server.device, settings)
        ms, tokens = map(median, zip(*answers, strict=True))
        found.append(PrefillTiming(length=length, tokens=tokens, ms=ms, joules=joules_over(readings, ms)))
        if server.described.slots != 1:
            with suppress(StreamsEnded, Infeasible):  # no room for both
                found[-1].stall_ms = _stall_ms(server, length, depth, seconds)
    return found
