"""Measures a step function in this process, alternating it with the same step at k=0, its reference.

Drift then slows both alike, so their ratio holds. On a CPU a turn is a step or a few. On a GPU it
is a slice with a warm-up of its own, long enough for the clocks, the power cap and the energy counter.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from statistics import median
from typing import NamedTuple

from speccost.config.settings import Measure
from speccost.core.errors import IN_REFERENCE, OutOfMemory, Refusal, Vacuous
from speccost.core.record import REFERENCE, Reading, Result, Samples, Telemetry, Visit
from speccost.devices.device import Device
from speccost.devices.memory import is_out_of_memory, release_memory
from speccost.devices.meter import add_readings, open_meter, run_metered
from speccost.subjects.kind import ProcessStart
from speccost.subjects.local import add_joules
from speccost.timing.interval import Pairs, block_sums, mean_margin, paired_margin, ratio_margin
from speccost.timing.stages import StageTimings, synchronize_gpu
from speccost.timing.watchdog import Watchdog
from speccost.timing.window import StoppingRule

CPU_TURN_S = 0.02  # so that the other side's mark on the caches is a small part of a turn
GPU_TURN_S = 0.1  # where no meter asks for more
LEAST_TURNS = 4  # to judge the scatter between turns
STALLED = 1.1  # times the median turn
FIRST_START = ProcessStart(1, 1)
clock = time.perf_counter


@dataclass(frozen=True)
class PreparedStep:
    """A step function that is set up at one width and depth, and what the measurement needs to know of it."""

    step: Callable[[StageTimings], int]
    plain: Callable[[], "PreparedStep"] | None = None  # the reference, where it can share this one's memory
    draft_alone: Callable[[], None] | None = None
    observe: Callable[[Telemetry], None] = lambda _: None  # adds what only the subject can see
    synchronizes: bool = False  # the step returns only when the device is done
    is_uniform: bool = False  # every step after the first does the very same work
    spare_mib: float = 0  # that the process holds for other cells


@contextmanager
def noticing_memory(device: Device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        device.check_alone()  # memory that someone else holds says nothing about this cell
        raise OutOfMemory(f"out of memory: {error}".removesuffix(": ")) from None


@contextmanager
def _in_the_reference() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        error.add_note(IN_REFERENCE)
        raise


class _Turn(NamedTuple):
    taken: list[tuple[float, int, dict[str, float]]]  # each step's ms, tokens and stages
    ms: float
    readings: list[Reading]


@dataclass
class _Side:
    """One of the two step functions that alternate, the cell's or its reference's, with its turns so far."""

    steps: PreparedStep
    depth: int
    peak_mib: float | None = None
    drafted: bool = False  # its first step had a draft stage
    turns: list[_Turn] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(len(turn.taken) for turn in self.turns)

    @property
    def ms(self) -> float:
        return sum(turn.ms for turn in self.turns)

    def blocks(self) -> Pairs:
        steps = [len(turn.taken) for turn in self.turns]
        return block_sums([turn.ms for turn in self.turns]), block_sums(steps)

    def margin_ms(self) -> float | None:
        if len(self.turns) >= LEAST_TURNS:
            return ratio_margin(*self.blocks())
        return mean_margin([ms for turn in self.turns for ms, _, _ in turn.taken])

    def stalled(self) -> set[int]:
        each = [turn.ms / len(turn.taken) for turn in self.turns]
        most = STALLED * median(each or [0])
        return {index for index, ms in enumerate(each) if ms > most}


def _margin(sides: list[_Side]) -> float | None:
    """Return the relative margin of the cost ratio, or of the step's time if there is no reference."""
    if len(sides) == 2 and len(sides[0].turns) >= LEAST_TURNS:
        return paired_margin(sides[0].blocks(), sides[1].blocks())
    shares = [(margin := side.margin_ms()) and margin * side.count / side.ms for side in sides]
    return None if None in shares else math.hypot(*filter(None, shares))


def _without_stalls(sides: list[_Side]) -> list[_Side]:
    """Drop the slow turns from both sides. If every step does the same work, another program caused them."""
    stalled = set().union(*(side.stalled() for side in sides))
    if 2 * len(stalled) > len(sides[0].turns):
        return sides  # that is the machine's usual pace
    return [
        replace(side, turns=[turn for at, turn in enumerate(side.turns) if at not in stalled])
        for side in sides
    ]


@dataclass
class Visitor:
    """Measures cells of one width, each together with its k=0 reference."""

    make: Callable[[int], PreparedStep]  # at a depth
    width: int
    device: Device
    settings: Measure
    rule: StoppingRule
    start: ProcessStart = FIRST_START

    def visit(self, depth: int) -> tuple[Visit, Samples]:
        self._stages = StageTimings()
        try:
            with Watchdog(self.settings.timeout_seconds) as self._watchdog:
                return (depth and self._in_turns(depth)) or self._one_after_the_other(depth)
        finally:
            release_memory()

    def feed(self) -> None:
        """Reset the timeout, during a set-up that is long but has not hung."""
        self._watchdog.feed()

    def _in_turns(self, depth: int) -> tuple[Visit, Samples] | None:
        """Measure the cell in turns with its reference. Return None if it fits in memory only by itself."""
        device, empty_mib = self.device, self.device.memory_mib() or 0
        with noticing_memory(device):
            own = self._set_up(lambda: self.make(depth), depth)
        own_mib = device.memory_mib() or 0
        if not (own.steps.plain or device.has_room((own.peak_mib or 0) - empty_mib)):
            return None
        with suppress(OutOfMemory), noticing_memory(device):
            with _in_the_reference():
                reference = self._set_up(own.steps.plain or (lambda: self.make(0)), 0)
            reference_mib = max((device.memory_mib() or 0) - own_mib, 0)
            return self._window(own, reference, reference_mib)
        return None

    def _one_after_the_other(self, depth: int) -> tuple[Visit, Samples]:
        def alone(depth: int) -> tuple[Visit, Samples]:
            release_memory()
            with noticing_memory(self.device):
                return self._window(self._set_up(lambda: self.make(depth), depth))

        visit, samples = alone(depth)
        if depth:
            with suppress(OutOfMemory), _in_the_reference():
                plain, more = alone(0)
                visit.reference = plain.result
                samples.add_reference(more)
        return visit, samples

    def _set_up(self, make: Callable[[], PreparedStep], depth: int) -> _Side:
        with self.device.peak_memory(is_timed=False) as peak:
            side = _Side(make(), depth)
            side.drafted = "draft" in self._step(side)[1]  # compiles
        side.peak_mib = peak.mib
        return side

    def _step(self, side: _Side) -> tuple[int, dict[str, float]]:
        tokens = side.steps.step(self._stages)
        if self.device.is_cuda and not side.steps.synchronizes and not synchronize_gpu():
            raise Refusal("the step did not use the GPU. If it is meant to run on the CPU, set `device: cpu`")
        self._watchdog.feed()
        if not isinstance(tokens, Integral):
            raise Refusal(f"step must return the number of tokens that it emitted, not {tokens!r}")
        if tokens < self.width:
            raise Vacuous(
                f"a stream ended: a step of {self.width} sequences emitted {tokens} tokens. "
                "Every sequence must emit at least one token in every step"
            )
        if tokens > (most := self.width * (side.depth + 1)):
            raise Refusal(f"step returned {tokens} tokens, but the most is n * (k + 1) = {most}")
        totals = self._stages.take_totals_ms()
        if "step" in totals or REFERENCE in totals or ("draft" in totals and not side.depth):
            raise Refusal('no stage may be named "step", and at depth 0 none may be named "draft". Rename it')
        return int(tokens), totals

    def _turn(self, side: _Side) -> None:
        device, rule = self.device, self.rule
        is_cold = device.is_cuda or not (side.turns or side.steps.is_uniform)
        seconds, least = min(CPU_TURN_S, rule.max_seconds / 2), 1
        if device.is_cuda:
            # A ticking meter runs on to the end of its tick.
            tick_s = max((sensor.tick_s for sensor in device.sensors), default=0)
            seconds = min(max(rule.min_seconds, GPU_TURN_S), rule.max_seconds) - tick_s / 2
            least = rule.min_steps
        with open_meter(device.sensors, self.settings.warmup_seconds if is_cold else 0) as meter:
            while not meter.is_open():
                self._step(side)
            began = last = clock()
            taken: list[tuple[float, int, dict[str, float]]] = []
            while not meter.is_closed():
                outcome = self._step(side)
                taken.append((((now := clock()) - last) * 1e3, *outcome))
                last = now
                if len(taken) >= least and now - began >= seconds:
                    meter.close()
        side.turns.append(_Turn(taken, (last - began) * 1e3, meter.readings()))

    def _window(
        self, own: _Side, reference: _Side | None = None, reference_mib: float = 0
    ) -> tuple[Visit, Samples]:
        device, peaks = self.device, [own.peak_mib]
        kept = sides = [replace(side, turns=[]) for side in (own, reference) if side]

        def margin() -> float | None:
            return _margin(kept) if device.is_cuda or len(kept[0].turns) >= LEAST_TURNS else None

        release_memory(caches=False)  # or a collection of the set-up's objects could land in the window
        with device.guard() as telemetry:
            while not self.rule.is_met(kept[0].count, sum(side.ms for side in sides) / 1e3, margin):
                # A GPU's window may be a single pair of turns, so who goes first also changes between visits.
                parity = len(sides[0].turns) + self.start.visit + self.start.repeat + own.depth
                for side in sides[:: -1 if parity % 2 else 1]:
                    # Both sides are watched, so that the watching slows neither alone.
                    with (
                        nullcontext() if side is sides[0] else _in_the_reference(),
                        device.peak_memory(is_timed=True) as peak,
                    ):
                        self._turn(side)
                    if side is sides[0]:
                        peaks.append(peak.mib and peak.mib - reference_mib)
                kept = _without_stalls(sides) if own.steps.is_uniform and not device.is_cuda else sides
            drafting = self._meter_drafting(own)

        own.steps.observe(telemetry)
        telemetry.stalled_share = 1 - len(kept[0].turns) / len(sides[0].turns)
        if most := max(filter(None, peaks), default=None):
            telemetry.peak_memory_mib = most - own.steps.spare_mib
        result, samples = self._summary(kept[0], drafting, telemetry)
        if own.drafted and result.draft_ms is None:
            raise Refusal(
                "the step stopped drafting once its k=0 reference was made. Two steps are alive at once, so "
                "keep the depth in the step function and not in a global"
            )
        visit = Visit(result=result)
        if reference:
            visit.reference, more = self._summary(kept[1], [], Telemetry())
            visit.took_turns, visit.ratio_margin = True, _margin(kept)
            samples.add_reference(more)
        return visit, samples

    def _summary(self, side: _Side, drafting: list[Reading], telemetry: Telemetry) -> tuple[Result, Samples]:
        samples, steps, taken = Samples(), side.count, [step for turn in side.turns for step in turn.taken]
        for index, (ms, tokens, totals) in enumerate(taken):
            samples.add(index, "step", ms, tokens=tokens)
            for name, stage_ms in totals.items():
                samples.add(index, name, stage_ms)
        drafted = [totals["draft"] for _, _, totals in taken if "draft" in totals]
        each = [tokens / self.width for _, tokens, _ in taken]
        result = Result(
            steps=steps,
            wall_ms=side.ms / steps,
            wall_ms_margin=side.margin_ms(),
            draft_ms=sum(drafted) / steps if drafted or not side.depth else None,
            tokens_per_step=sum(each) / steps,
            tokens_per_step_margin=mean_margin(each),
            samples_are="steps",
            telemetry=telemetry,
        )
        add_joules(result, add_readings([turn.readings for turn in side.turns]), drafting, side.depth)
        return result, samples

    def _meter_drafting(self, own: _Side) -> list[Reading]:
        if not (self.start.visit == 1 and (draft_alone := own.steps.draft_alone) and self.device.sensors):
            return []

        def draft() -> None:
            draft_alone()
            self._watchdog.feed()

        seconds = min(self.rule.min_seconds, self.rule.max_seconds)
        return run_metered(draft, self.device.sensors, self.settings.warmup_seconds, seconds)[1]
