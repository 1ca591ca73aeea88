"""Makes a block's visits on one device, so that each start of the subject serves many cells.

A visit that was disturbed goes to the back of its round. A cell that fails gets its reason in place of a record, and
the others go on in a fresh process.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from speccost.core.errors import Refusal
from speccost.core.record import Visit
from speccost.devices.cpu import await_quiet
from speccost.devices.device import Lease
from speccost.devices.leases import GpuNeed
from speccost.measuring.ledger import Ledger
from speccost.measuring.order import PlannedStart, PlannedVisit
from speccost.measuring.progress import Progress, duration
from speccost.measuring.sweep import Sweep
from speccost.measuring.worker import Reply, Worker, explain
from speccost.subjects.kind import ProcessStart

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 1, 30


def _summary(visit: Visit) -> str:
    result, reference = visit.result, visit.reference
    if result.status != "measured" or not result.wall_ms:
        return f"{result.status}: {result.reason}"
    joules = "".join(f", {value:.4g} J" for value in list(result.step_j.values())[:1])
    ratio = f", {result.wall_ms / reference.wall_ms:.3f} times k=0" if reference and reference.wall_ms else ""
    return f"{result.wall_ms:.4g} ms{joules}{ratio}"


class Rounds:
    def __init__(
        self,
        ledgers: Sequence[Ledger],
        gpus: GpuNeed | None,
        measure_all: str,
        spare_s: Callable[[float], float],
    ) -> None:
        """`spare_s` says how long further rounds may go on, after planned work that takes so many seconds."""
        self._ledgers = {ledger.sweep: ledger for ledger in ledgers}
        self._gpus, self._measure_all, self._spare_s = gpus, measure_all, spare_s
        self._measure = ledgers[0].sweep.settings.measure
        self._held, self._running = ExitStack(), ExitStack()
        self._lease: Lease | None = None
        self._worker: Worker | None = None
        self._started: set[ProcessStart] = set()
        self._since = time.monotonic()
        self._progress = Progress()
        if stored := sorted(seconds for ledger in ledgers for seconds in ledger.stored_s):
            self._progress.starts_s, self._progress.visits_s = stored[-1:], [stored[len(stored) // 2]]
        self._disturbed: list[float] = []  # the times of the attempts since the last one that was not

    def close(self) -> None:
        with self._held:
            self._stop(gently=False)

    def expected_s(self, planned: Sequence[PlannedStart]) -> float:
        return self._progress.expected_s(len(planned), sum(len(stops) for _, stops in planned))

    def run(self, planned: Sequence[PlannedStart], deadline: float = math.inf) -> None:
        """A disturbed visit is not tried again after the deadline."""
        self._progress.total += sum(len(stops) for _, stops in planned)
        for index, (start, stops) in enumerate(planned):
            self._take(start, list(stops), planned[index + 1 :], deadline)
            self._stop(gently=True)

    def _wanting(self, start: ProcessStart, stop: PlannedVisit) -> list[Ledger]:
        ledgers = (self._ledgers[sweep] for sweep in stop.sweeps)
        return [ledger for ledger in ledgers if ledger.wants(stop.key, start.visit)]

    def _count(self, start: ProcessStart, stops: Sequence[PlannedVisit]) -> int:
        # A ledger that is asked about a first visit decides there and then whether to skip the cell.
        return sum(start.visit == 1 or bool(self._wanting(start, stop)) for stop in stops)

    def _count_ahead(self, running: PlannedStart, later: Sequence[PlannedStart]) -> None:
        counts, progress = [self._count(*each) for each in later], self._progress
        progress.visits_ahead, progress.starts_ahead = (
            self._count(*running) + sum(counts),
            sum(map(bool, counts)),
        )

    def _take(
        self, start: ProcessStart, queue: list[PlannedVisit], later: Sequence[PlannedStart], deadline: float
    ) -> None:
        served = list(dict.fromkeys(sweep for stop in queue for sweep in stop.sweeps))
        progress, refusal = self._progress, None  # of the start, which is not tried again for each cell
        self._count_ahead((start, queue), later)
        while queue:
            stop = queue.pop(0)
            if not (ledgers := self._wanting(start, stop)):
                progress.advance(self._count(start, [stop]))
                continue
            is_start = not self._worker
            refusal = refusal or self._ensure_worker(start, served)
            reply = Reply(refusal, is_of_start=True) if refusal else self._visit(start, stop, served)
            began, self._since = self._since, time.monotonic()
            if not refusal:
                (progress.starts_s if is_start else progress.visits_s).append(self._since - began)
            if reply.is_disturbed and self._waits(stop, reply, deadline):
                queue = sorted([*queue, stop], key=lambda each: each.rank)
                continue
            for ledger in ledgers:
                ledger.note(stop.key, start.visit, reply, (self._since - began) / len(ledgers))
            progress.advance(1)
            if reply.is_disturbed or (refusal and start.visit <= stop.sweeps[0].kind.visits):
                continue  # one message covers all such cells
            self._disturbed.clear()
            if reply.failure and not refusal:
                self._count_ahead((start, queue), later)
            said = _summary(reply.visit) if reply.visit else str(reply.failure).partition("\n")[0]
            print(progress.line(f"{stop.name} {stop.key}: {said}", self._spare_s), flush=True)

    def _waits(self, stop: PlannedVisit, reply: Reply, deadline: float) -> bool:
        """Waits for a quiet moment, for longer each time. Returns False once the machine has stayed busy too long."""
        self._disturbed.append(now := time.monotonic())
        busy_s = now - self._disturbed[0]
        if (left_s := min(self._measure.patience_seconds - busy_s, deadline - now)) <= 0:
            return False
        if len(self._disturbed) == 1:
            print(
                f"{stop.name} {stop.key} will be tried again: {str(reply.failure).split('. ')[0]}", flush=True
            )
        elif len(self._disturbed) == 2:
            print(f"{stop.name}: waiting up to {duration(left_s)} for a quiet moment", flush=True)
        pause_s = min(max(busy_s, SHORTEST_PAUSE_S), LONGEST_PAUSE_S, left_s)
        if self._lease and self._lease.gpus:
            time.sleep(pause_s)
        else:
            await_quiet(pause_s, self._measure.max_contention)
        self._since = time.monotonic()
        return True

    def _visit(self, start: ProcessStart, stop: PlannedVisit, served: list[Sweep]) -> Reply:
        worker = self._worker
        assert worker
        reply = worker.visit(stop.key, stop.sweeps[0].kind.context)
        has_ended = bool(reply.failure) and not reply.is_disturbed
        if has_ended or reply.is_spent:
            self._stop(gently=not has_ended)
        if reply.is_out_of_memory and worker.visits > 1:
            refusal = self._ensure_worker(start, served)
            return Reply(refusal) if refusal else self._visit(start, stop, served)
        return reply

    def _ensure_worker(self, start: ProcessStart, served: list[Sweep]) -> str | None:
        """Starts the measuring process if none runs, and returns why that failed."""
        if self._worker:
            return None
        # A subject that cannot hold the longest context says so once, as it starts.
        longest = max(served, key=lambda sweep: sweep.kind.context or 0)
        try:
            if not self._lease:
                self._lease = self._held.enter_context(longest.kind.lease(self._gpus))
                self._since = time.monotonic()  # the wait for a device is no cell's time
        except Refusal as error:
            return explain(error)
        started = start._replace(visit=0)
        start = start._replace(is_again=started in self._started)
        self._started.add(started)
        worker = self._running.enter_context(closing(Worker(longest.kind, start, self._lease, longest.logs)))
        reply = worker.open()
        for sweep in served if reply.setup and longest.kind.is_live else ():
            reply.failure = reply.failure or self._ledgers[sweep].objection(reply.setup, self._measure_all)
        self._worker = None if reply.failure else worker
        return reply.failure

    def _stop(self, gently: bool) -> None:
        if self._worker and gently:
            self._worker.finish()
        self._worker = None
        self._running.close()
