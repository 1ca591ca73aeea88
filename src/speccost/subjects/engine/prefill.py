"""The engine's prefill of one prompt."""

import time
from collections.abc import Sequence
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
    """Time one prompt's prefill. The first token's pass is no part of `stall_ms`: a batch runs it as a step."""
    ops, capacity = session.ops, len(prompt) + 1
    batch, target = Batch(ops, [prompt], [len(prompt)], capacity), Model(ops, session.target, 1, capacity, 1)
    drafter = make_drafter(ops, session.draft, target, 1, capacity, 1)

    def once() -> tuple[float, float]:
        began = time.perf_counter()
        drafter.prefill(batch, target, (None, None), watchdog.feed)
        ops.synchronize()
        read = time.perf_counter()
        target.predict(batch.tokens, batch.span(-1, 1), 1, batch.predicted)
        ops.synchronize()
        return (read - began) * 1e3, (time.perf_counter() - began) * 1e3

    with Watchdog(settings.timeout_seconds) as watchdog:
        times, readings = repeated(once, device, settings)
    stall_ms, ms = map(median, zip(*times, strict=True))
    return PrefillTiming(
        length=len(prompt), tokens=len(prompt), ms=ms, stall_ms=stall_ms, joules=joules_over(readings, ms)
    )
