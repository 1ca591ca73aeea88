"""The engine's prefill of one prompt."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import median

from speccost.config.settings import Measure
from speccost.core.record import PrefillTiming
from speccost.devices.device import Device
from speccost.devices.meter import joules_over
from speccost.engine.batch import Batch
from speccost.engine.drafters import make_drafter
from speccost.engine.model import Model
from speccost.engine.session import Session
from speccost.subjects.prefill import repeated
from speccost.timing.watchdog import Watchdog


def time_prefill(session: Session, prompt: Sequence[int], device: Device, settings: Measure) -> PrefillTiming:
    """Time one prompt's prefill as a server runs it: in large chunks, with the first token from the last of them.

    Choosing that token is no part of `stall_ms`, since a batch does it within a step.
    """
    ops, capacity = session.ops, len(prompt) + 1
    chunk = min(ops.prefill_rows, len(prompt))
    # A batch leaves its last token for the first step, so the prompt is followed by one that is never read.
    batch = Batch(ops, [prompt], [capacity], capacity)
    target = Model(ops, session.target, 1, capacity, 1, chunk=chunk)
    drafter = make_drafter(ops, session.draft, target, 1, capacity, 1, chunk)
    last_rows = (len(prompt) - 1) % chunk + 1
    last_chunk = batch.span(-1 - last_rows, last_rows)

    def once() -> tuple[float, float]:
        began = time.perf_counter()
        read()
        ops.synchronize()
        stalled = time.perf_counter()
        choose()
        ops.synchronize()
        watchdog.feed()
        return (stalled - began) * 1e3, (time.perf_counter() - began) * 1e3

    with Watchdog(settings.timeout_seconds) as watchdog:
        # Recorded, because a GPU can run a short prompt's kernels faster than Python launches them.
        read = ops.record(partial(drafter.prefill, batch, target, (None, None), watchdog.feed))
        choose = ops.record(partial(target.pick, target.residual, last_chunk, 1, batch.predicted))
        times, readings = repeated(once, device, settings)
    stall_ms, ms = map(median, zip(*times, strict=True))
    return PrefillTiming(
        length=len(prompt), tokens=len(prompt), ms=ms, stall_ms=stall_ms, joules=joules_over(readings, ms)
    )
