"""Locks the CPU or some GPUs for a measurement. A job that is still waiting locks none of them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from speccost.core.errors import Refusal
from speccost.devices.device import Lease
from speccost.devices.discovery import Gpu, visible_gpus
from speccost.devices.gpu import is_busy
from speccost.devices.holders import waiting_for
from speccost.devices.locks import hold, hold_cpu, hold_if_free, holders_of

GpuNeed = int | Sequence[int]  # a number of GPUs, or their indices; 0 means the CPU
PATIENCE_S = 15


def candidate_gpus(wanted: GpuNeed) -> tuple[list[Gpu], int]:
    visible = visible_gpus()
    needed = wanted if isinstance(wanted, int) else max(wanted) + 1
    if needed > len(visible):
        raise Refusal(
            f"the subject needs {needed} NVIDIA GPU(s), but {len(visible)} can be seen here. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        )
    gpus = list(visible) if isinstance(wanted, int) else [visible[index] for index in sorted(set(wanted))]
    if len(names := {gpu.name for gpu in gpus}) > 1:
        raise Refusal(
            f"the GPUs differ ({', '.join(sorted(names))}); pick one model with CUDA_VISIBLE_DEVICES"
        )
    return gpus, wanted if isinstance(wanted, int) else len(gpus)


def _take_free(
    gpus: list[Gpu], count: int, must_be_idle: bool, held: ExitStack
) -> tuple[dict[int, Gpu], int]:
    """Lock up to `count` GPUs. Return them by lock descriptor, and how many were skipped as busy."""
    taken: dict[int, Gpu] = {}
    busy = 0
    for gpu in gpus:
        with ExitStack() as one:
            if len(taken) == count or (lock := one.enter_context(hold_if_free(gpu.uuid))) is None:
                continue
            if must_be_idle and is_busy(gpu):
                busy += 1
                continue
            taken[lock] = gpu
            held.push(one.pop_all())
    return taken, busy


@contextmanager
def lease_gpus(wanted: GpuNeed, must_be_idle: bool = True) -> Iterator[Lease]:
    gpus, count = candidate_gpus(wanted)
    with ExitStack() as held:
        with waiting_for("a GPU", lambda: holders_of(*(gpu.uuid for gpu in gpus))):
            lease = held.enter_context(_lease_when_free(gpus, count, must_be_idle))
        yield lease


@contextmanager
def _lease_when_free(gpus: list[Gpu], count: int, must_be_idle: bool) -> Iterator[Lease]:
    """Wait for other speccost jobs without limit, but for other programs only up to PATIENCE_S."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with hold_cpu(alone=False), ExitStack() as held:
            with hold("gpu-gate", "a GPU"):
                taken, busy = _take_free(gpus, count, must_be_idle, held)
                if len(taken) < count:
                    held.close()
            if len(taken) == count:
                yield Lease(list(taken), [gpu.uuid for gpu in taken.values()])
                return
        if len(gpus) - busy >= count:
            deadline = time.monotonic() + PATIENCE_S
        elif time.monotonic() > deadline:
            raise Refusal(
                "another process is using the GPU; stop it, or pick a free one with CUDA_VISIBLE_DEVICES"
            )
        time.sleep(0.05)


@contextmanager
def lease_cpu(alone: bool = True) -> Iterator[Lease]:
    with hold_cpu(alone) as lock:
        yield Lease([lock])
