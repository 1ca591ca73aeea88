"""Measures a block of a subject's cells on one device, so that each start of the subject serves them all.

A cell that fails gets its reason in place of a record, and the others go on in a fresh process.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from speccost.core.errors import Refusal
from speccost.core.record import Visit
from speccost.devices.device import Lease
from speccost.devices.leases import GpuNeed
from speccost.measuring.ledger import Ledger
from speccost.measuring.order import PlannedVisit, starts
from speccost.measuring.progress import Progress
from speccost.measuring.sweep import Sweep
from speccost.measuring.worker import Reply, Worker, explain
from speccost.subjects.kind import ProcessStart


def _summary(visit: Visit) -> str:
    result, reference = visit.result, visit.reference
    if result.status != "measured" or not result.wall_ms:
        return f"{result.status}: {result.reason}"
    joules = "".join(f", {value:.4g} J" for value in list(result.step_j.values())[:1])
    ratio = f", {result.wall_ms / reference.wall_ms:.3f} times k=0" if reference and reference.wall_ms else ""
    return f"{result.wall_ms:.4g} ms{joules}{ratio}"


class BlockRunner:
    def __init__(self, ledgers: Sequence[Ledger], gpus: GpuNeed | None, measure_all: str) -> None:
        """Takes a ledger for each variant. `measure_all` is the command that measures every cell again."""
        self._ledgers = {ledger.sweep: ledger for ledger in ledgers}
        self._gpus, self._measure_all = gpus, measure_all
        self._lease: Lease | None = None
        self._worker: Worker | None = None
        self._started: set[ProcessStart] = set()
        self._since = time.monotonic()
        self._progress = Progress()
        self._stops: list[tuple[ProcessStart, PlannedVisit]] = []

    def measure(self) -> None:
        """Measures until every cell of every ledger has an outcome."""
        progress = self._progress
        with ExitStack() as self._held:
            while cells := [(sweep, key) for sweep, own in self._ledgers.items() for key in own.unsettled()]:
                planned = list(starts(cells))
                self._stops = [(start, stop) for start, stops in planned for stop in stops]
                progress.done, progress.total = 0, len(self._stops)
                if (kind := cells[0][0].kind).is_live:
                    count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
                    print(f"{kind.subject.name}: measuring {count}", flush=True)
                for start, stops in planned:
                    self._count_ahead(start)
                    with ExitStack() as self._running:
                        self._take(start, stops)
                        with progress.starts.timing(count=0):  # stopping is part of what a start costs
                            self._stop(gently=True)

    def _count_ahead(self, running: ProcessStart) -> None:
        progress = self._progress
        ahead = [start for start, stop in self._stops[progress.done :] if self._is_ahead(start, stop)]
        progress.visits.ahead, progress.starts.ahead = len(ahead), len(set(ahead) - {running})

    def _is_ahead(self, start: ProcessStart, stop: PlannedVisit) -> bool:
        # A ledger that is asked about a first visit decides there and then whether to skip the cell.
        return start.visit == 1 or any(
            self._ledgers[each].wants(stop.key, start.visit) for each in stop.sweeps
        )

    def _take(self, start: ProcessStart, stops: list[PlannedVisit]) -> None:
        served = list(dict.fromkeys(sweep for stop in stops for sweep in stop.sweeps))
        refusal = None  # of the start, which is not tried again for each cell
        for stop in stops:
            self._progress.done += 1
            self._progress.visits.ahead -= self._is_ahead(start, stop)
            ledgers = [self._ledgers[sweep] for sweep in stop.sweeps]
            if not (ledgers := [ledger for ledger in ledgers if ledger.wants(stop.key, start.visit)]):
                continue
            refusal = refusal or self._ensure_worker(start, served)
            reply = Reply(refusal) if refusal else self._visit(start, stop, served)
            began, self._since = self._since, time.monotonic()
            said = _summary(reply.visit) if reply.visit else str(reply.failure).partition("\n")[0]
            for ledger in ledgers:
                if reply.failure:
                    ledger.fail(stop.key, start.visit, reply.failure)
                else:
                    ledger.keep(stop.key, start.visit, reply, (self._since - began) / len(ledgers))
            if reply.failure and not refusal:
                self._count_ahead(start)
            print(self._progress.line(f"{stop.name} {stop.key}: {said}"), flush=True)

    def _visit(self, start: ProcessStart, stop: PlannedVisit, served: list[Sweep]) -> Reply:
        worker = self._worker
        assert worker
        with self._progress.visits.timing():
            reply = worker.visit(stop.key, stop.sweeps[0].kind.context)
        if reply.failure or reply.is_spent:
            self._stop(gently=not reply.failure)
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
        with self._progress.starts.timing():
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
