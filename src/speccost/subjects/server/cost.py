"""A step's cost on a server, at the configured context.

Streams grow while they are measured, faster at greater depths. So a window is made of passes: fresh streams
whose prompts are shorter by as much as they will have written in the middle of the pass. The first pass has
prompts of the full length. It counts if the streams grew little, and otherwise only shows how fast they grow.
"""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from speccost.config.settings import Measure
from speccost.core.errors import Vacuous
from speccost.core.record import Reading, Result, Samples, Telemetry
from speccost.devices.meter import LEAST_S, add_readings, open_meter
from speccost.subjects.local import add_joules
from speccost.subjects.server.batch import Edge, Preempted, StreamBatch, StreamsEnded, running
from speccost.subjects.server.flavor import Totals
from speccost.subjects.server.session import OWN_COUNTER, Server
from speccost.timing.window import StoppingRule, Window

OWN_COUNTER_S = 4  # its ticks cannot be aligned from outside, so a pass must dwarf them
SAMPLE_S = 0.05
SHORTEST_PASS_S = 0.1
FIRST_TOKENS = 1024  # asked of a stream until it is known how many it needs
BUDGET_SHARE = 0.75  # of a stream's tokens, by which a pass ends
MOST_CACHED = 0.5  # of the prompts; a chat template's opening is shared whatever the text
CONTEXT_TOKENS, CONTEXT_SHARE = 24, 0.02  # how far past the context the first pass may be
MOST_SHORTENINGS = 2
MOST_OVERHEAD = 3  # times max_seconds, with the time between passes


class _Aim(NamedTuple):
    prompt: int  # tokens in each stream's prompt
    middle: float  # the pass ends when the streams' mean growth in it reaches this
    tokens: int  # that a stream may write
    is_first: bool = False


@dataclass
class _Pass:
    rows: list[tuple[float, int, int]]  # each sample's seconds, steps and tokens
    grown: Totals
    real_s: float
    written: tuple[float, float, float]  # by a stream: when all decoded, and at the pass's two ends
    context: float
    readings: list[Reading]
    telemetry: Telemetry

    @property
    def seconds(self) -> float:
        return sum(seconds for seconds, _, _ in self.rows)

    @property
    def tokens_per_s(self) -> float:
        return (self.written[2] - self.written[1]) / self.seconds


def _window_of(rows: list[tuple[float, int, int]]) -> Window:
    window = Window(0)
    for seconds, steps, _ in rows:
        window.add(window.seconds + seconds, steps)
    return window


def _cache_tokens(idle: Edge, edges: list[Edge]) -> float | None:
    """Return how many tokens the whole KV cache holds in such sequences, from the share of it that they took."""
    if not all(shares := [each.scrape.cache_share or 0 for each in edges]):
        return None
    held = (each.since(idle) for each in edges)
    return sum((each.prefilled or 0) + each.tokens for each in held) / sum(shares)


@dataclass
class CostWindow:
    server: Server
    settings: Measure
    rule: StoppingRule
    width: int
    depth: int  # below 0 for none, with the drafter loaded
    least_drafts: float | None  # on average, of a drafter that may propose fewer tokens than its depth
    longest_span: float = math.inf  # of a pass, in tokens, that the KV cache has room for

    def measure(self) -> tuple[Result, Samples]:
        context, budget, rule = self.server.workload.context, self.server.budget, self.rule
        leeway = max(CONTEXT_TOKENS, CONTEXT_SHARE * context)
        aim = _Aim(context, leeway, min(FIRST_TOKENS, budget), is_first=True)
        kept, shortenings, began = list[_Pass](), 0, time.monotonic()
        while True:
            try:
                taken = self._take(aim)
            except StreamsEnded:
                if aim.tokens >= budget:
                    raise
                aim = aim._replace(tokens=min(2 * aim.tokens, budget))
                continue
            except Preempted as error:
                # It counts only at the context itself, and not where the streams had outgrown that.
                excess = aim.prompt + error.written - context
                if excess <= leeway or (shortenings := shortenings + 1) > MOST_SHORTENINGS:
                    raise
                self.longest_span = min(self.longest_span / 2, excess)
                shorter = max(context // 4, self.server.workload.shortest_prompt)
                aim = _Aim(shorter, leeway, aim.tokens, is_first=True)
                continue
            if not aim.is_first or abs(taken.context - context) <= 1.5 * leeway:
                kept.append(taken)
            window = _window_of([row for each in kept for row in each.rows])
            is_long_enough = window.steps >= rule.min_steps and window.seconds >= self._least_s
            is_late = time.monotonic() - began > MOST_OVERHEAD * rule.max_seconds
            if is_long_enough and (is_late or rule.closes(window)):
                return self._summary(kept, window)
            aim = self._aim(taken, window)

    @property
    def _least_s(self) -> float:
        """The energy meter needs the whole window to last this many seconds."""
        least_s = OWN_COUNTER_S if self.server.device.meter == OWN_COUNTER else self.rule.min_seconds
        return min(least_s, self.rule.max_seconds)

    @property
    def _least_pass_s(self) -> float:
        device = self.server.device
        if device.meter == OWN_COUNTER:
            return self._least_s
        return max((max(LEAST_S, each.least_s) for each in device.sensors if each.tick_s), default=0)

    def _aim(self, last: _Pass, window: Window) -> _Aim:
        workload, rule, rate = self.server.workload, self.rule, last.tokens_per_s
        step_s = last.seconds / last.grown.steps
        start = last.written[1 if self.server.device.sensors else 0]
        needed_s = max(self._least_s - window.seconds, (rule.min_steps - window.steps + 1) * step_s)
        wanted_s = max(needed_s, min(max(window.seconds, 0.5), rule.max_seconds - window.seconds))
        room = 2 * (workload.context - workload.shortest_prompt - start)
        least_s = max(min(SHORTEST_PASS_S, rule.max_seconds), self._least_pass_s, 2 * step_s)
        span = min(
            max(min(rate * wanted_s, room, self.longest_span), rate * least_s),
            BUDGET_SHARE * self.server.budget - start,
        )
        middle = start + max(span, 0) / 2
        tokens = min(round(3 * middle + rate * SAMPLE_S * 4) + 64, self.server.budget)
        return _Aim(max(round(workload.context - middle), workload.shortest_prompt), middle, tokens)

    def _take(self, aim: _Aim) -> _Pass:
        server, width = self.server, self.width
        device, workload = server.device, server.workload
        bodies = workload.padded(width, aim.prompt, aim.tokens)
        with running(workload, workload.cost_path, max(self.depth, 0), bodies) as (batch, idle):
            batch.await_decoding(trust_gauges=True)
            batch.require_alive()
            ready = first = batch.next_step()
            warmup_s = self.settings.warmup_seconds
            with (
                device.guard() as telemetry,
                device.peak_memory(is_timed=True) as peak,
                open_meter(device.sensors, warmup_s if device.sensors else 0) as meter,
            ):
                # Without a meter, only the first pass warms up, and not for so long that it cannot count.
                while not meter.is_open() or (
                    aim.is_first and first.at < ready.at + warmup_s and batch.written(first) < aim.middle / 2
                ):
                    time.sleep(SAMPLE_S / 5)
                    first = batch.next_step()
                    batch.require_steady(ready, first)
                rows: list[tuple[float, int, int]] = []
                last, pause_s, edges = first, 0.0, [first]
                while not meter.is_closed():
                    time.sleep(pause_s)
                    before, last = last, batch.next_step()
                    batch.require_steady(first, last)
                    edges.append(last)
                    grown = last.since(before)
                    rows.append((batch.seconds(before, last), round(grown.steps), round(grown.tokens)))
                    left_s = self._left_s(aim, batch, first, last, _window_of(rows))
                    sample_s = min(max(SAMPLE_S, (last.at - first.at) / 20), 0.5)
                    pause_s = min(sample_s, max(left_s / 2, SAMPLE_S / 5))
                    if left_s <= 0 and len(rows) > 1:
                        meter.close()
            batch.require_depth(first, last, self.least_drafts, may_have_drafter=self.depth != 0)

        grown, real_s = last.since(first), last.at - first.at
        prompt, hits = workload.tokens_of(aim.prompt), first.since(idle).cache_hits or 0
        if hits > MOST_CACHED * width * max(prompt, workload.context / 2):
            raise Vacuous(f"{hits:g} prompt tokens came from the prefix cache. Turn it off, or raise context")
        written = batch.written(ready), batch.written(first), batch.written(last)
        telemetry.peak_memory_mib, telemetry.cache_tokens = peak.mib, _cache_tokens(idle, edges)
        own = [Reading(seconds=real_s, counter_j=grown.joules or None, power_j=None)]
        readings = own if device.meter == OWN_COUNTER else meter.readings()
        taken = _Pass(rows, grown, real_s, written, prompt + sum(written[1:]) / 2, readings, telemetry)
        # The counters can trail the engine, which may then have finished while the meter still ran.
        behind_s = last.at - idle.at - (last.since(idle).sequence_s or 0) / width
        may_have_ended = written[2] + behind_s * taken.tokens_per_s >= aim.tokens
        if readings and real_s > 1.1 * taken.seconds and may_have_ended:
            raise StreamsEnded("the streams may have ended while energy was measured. Raise output_tokens")
        return taken

    def _left_s(self, aim: _Aim, batch: StreamBatch, first: Edge, last: Edge, window: Window) -> float:
        """Return the seconds until the pass has reached its aim, and is long enough for its energy meter."""
        if aim.is_first and window.seconds >= self._least_s and self.rule.closes(window):
            return 0
        start, end = batch.written(first), batch.written(last)
        rate = max(end - start, 1) / window.seconds
        own_counter_s = self._least_s if self.server.device.meter == OWN_COUNTER else 0
        return max((2 * aim.middle - start - end) / rate, own_counter_s - window.seconds)

    def _summary(self, passes: list[_Pass], window: Window) -> tuple[Result, Samples]:
        samples = Samples()
        for index, (seconds, steps, tokens) in enumerate(row for each in passes for row in each.rows):
            samples.add(index, "step", seconds * 1e3 / steps, steps, tokens)
        telemetry = Telemetry.of([each.telemetry for each in passes])
        telemetry.context_tokens = sum(each.context * each.grown.steps for each in passes) / window.steps
        if passes[0].grown.sequence_s:
            telemetry.api_lag = sum(each.real_s for each in passes) / window.seconds
        if passes[0].grown.eager_steps is not None:
            telemetry.eager_steps = round(sum(each.grown.eager_steps or 0 for each in passes))
        draft_s = sum(each.grown.draft_s or 0 for each in passes)
        result = Result(
            steps=window.steps,
            wall_ms=window.wall_ms,
            wall_ms_margin=window.margin_ms,
            draft_ms=0 if self.depth == 0 else draft_s * 1e3 / window.steps if draft_s else None,
            samples_are="means of steps",
            telemetry=telemetry,
        )
        add_joules(result, add_readings([each.readings for each in passes]), [], self.depth)
        return result, samples
