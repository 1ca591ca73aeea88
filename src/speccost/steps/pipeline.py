"""What the workflow's rules ask: which files are wanted, which are stale, and what each job needs."""

import subprocess
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from speccost.core.errors import naming
from speccost.core.record import Cell, Key
from speccost.core.store import carries
from speccost.core.words import counted
from speccost.devices.discovery import visible_gpus
from speccost.devices.locks import hold_cpu
from speccost.measuring.block import extra_seconds
from speccost.measuring.history import History, trace_copy
from speccost.measuring.order import starts
from speccost.measuring.progress import duration
from speccost.measuring.study import Study, studies_of
from speccost.measuring.sweep import Sweep
from speccost.steps.build import make_all, retire, summarise
from speccost.steps.request import Pending, Request
from speccost.steps.stages import Summary, all_tasks, confirmation, stale_tasks, tasks_of
from speccost.subjects.config import parse_config
from speccost.subjects.kind import LiveKind

MOST_NAMED = 16  # cells, in a dry run


@dataclass(frozen=True)
class Targets:
    """What the command line says of the measurements. Files go by their paths."""

    only: Collection[str] | None = None  # the cells that were named, if no table was
    forced: Collection[str] = ()
    all_cells_again: bool = False
    traces_again: bool = False

    @property
    def is_empty(self) -> bool:
        return self.only is not None and not self.only


def pending_work(history: History, asked: Targets) -> Pending:
    """Returns what a sweep has to do, from what is stored and what was asked. Its cells are in one block."""
    sweep, work, pending = history.sweep, Pending(history.generation), list[Key]()
    for key in sweep.keys:  # from shallow to deep at each width
        path, stored = str(sweep.cell_path(key)), history.current(key)
        if asked.only is not None and path not in asked.only:
            continue
        is_forced = path in asked.forced or asked.all_cells_again
        if not sweep.kind.can_measure(key) and (path in asked.forced or (asked.only and not stored)):
            failure = f"{sweep.name}: cell {key} needs the server at depth {key.k}, and `depth` to match"
            work.outcomes[key.stem] = {"failure": failure}
        elif sweep.kind.can_measure(key) and (
            is_forced
            or not (stored or history.is_unreadable(key))
            or (history.was_skipped(key) and not set(sweep.shallower(key)).isdisjoint(pending))
        ):
            pending.append(key)
            work.forced += [key.stem] if is_forced else []
        elif stored and not history.is_published(key):
            work.outcomes[key.stem] = {"record": str(stored.path)}
    trace, copy = sweep.path("acceptance"), trace_copy(sweep, sweep.trace_digest)
    if asked.only is None or str(trace) in asked.only or (sweep.is_pruned and pending):
        is_forced = asked.traces_again or str(trace) in asked.forced
        work.traces = sweep.trace_depths if is_forced else history.untraced(sweep.trace_depths)
    if copy.exists() and trace in history.unsettled():
        work.outcomes[trace.stem] = {"record": str(copy)}
    work.needs_subject = bool(work.traces) or not all(map(history.was_skipped, pending))
    work.blocks = [[key.stem for key in pending]]
    return work


class Pipeline:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.config = parse_config(given)
        self.studies = {study.name: study for study in studies_of(self.config.kinds())}
        self.sweeps = {sweep.place: sweep for study in self.studies.values() for sweep in study.sweeps}
        self.request = Request()
        self.stale: set[Path] = set()  # files to make, even if they are there
        self.blocks: dict[Path, int] = {}  # of the cells to measure
        # All the files of a full run. One that is not listed would not be made when it goes missing.
        self.wanted: list[Path] = []

    @property
    def complete(self) -> list[Study]:
        return [self.studies[name] for name in self.request.complete]

    def survey(self, request: Request, asked: Targets, cores: int = 0) -> None:
        """Compares what is on disk with what is wanted, and puts the work in the request.

        With `cores`, predictions that need nothing measured are made here, since a job for each is far slower.
        One that fails is left to its own job, which says why.
        """
        self.request, request.config = request, self.config.model_dump(mode="json", exclude_defaults=True)
        for study in self.studies.values():
            histories = list(map(History, study.sweeps))
            if asked.all_cells_again and asked.only is None:
                histories = [History(each.sweep, each.next_generation()) for each in histories]
            request.work |= {each.sweep.place: pending_work(each, asked) for each in histories}
            self._split(study.sweeps)
            for history in histories:
                self._note_stale(history)
            request.complete += [] if any(history.waiting() for history in histories) else [study.name]
        predictions = [tasks_of(each) for each in self.complete if cores and not each.sweeps]
        if alone := [own[-1].owner for own in predictions if not own[0].inputs and stale_tasks(own)]:
            with hold_cpu(alone=False):
                make_all(alone, request, cores)
        summary = Summary.of(list(self.studies.values()), request.complete)
        tasks = all_tasks(self.complete, summary) if self.complete else []
        self.stale.update(path for task in stale_tasks(tasks, self.stale) for path in task.outputs)
        self.wanted += [path for task in tasks for path in task.outputs]
        for study in self.complete:
            if study.path("plan") in self.stale or not confirmation(study):
                self.stale.add(study.path("confirm"))

    def _note_stale(self, history: History) -> None:
        sweep, work, waiting = history.sweep, self.request.work[history.sweep.place], set(history.waiting())
        named = [*work.outcomes, *(stem for block in work.blocks for stem in block)]
        self.stale |= history.unsettled() | {sweep.path(f"cells/{stem}") for stem in named}
        self.stale |= {sweep.path("acceptance")} if work.traces else set()
        if any(work.blocks) or work.traces or not carries(sweep.path("sweep"), sweep.digest):
            self.stale.add(sweep.path("sweep"))
        cells = (sweep.cell_path(key) for key in sweep.keys if key not in waiting)
        self.wanted += [sweep.path("sweep"), *cells, *self.trace(sweep)]

    def _split(self, sweeps: Sequence[Sweep]) -> None:
        """Divides the cells by whole widths: a block for each GPU, or on a cluster for each width.

        A server's cells are one block, so that k=0 and every depth run on the same cards.
        """
        pending = {sweep: list(map(Key.of, self.request.work[sweep.place].blocks[0])) for sweep in sweeps}
        widths, count = sorted({key.n for keys in pending.values() for key in keys}), 1
        if widths and sweeps[0].kind.is_live and not sweeps[0].kind.one_depth_a_start:
            count = (
                len(widths) if self.request.on_cluster else len(visible_gpus()) if self.gpus(sweeps[0]) else 1
            )
        count = min(max(count, 1), len(widths))
        blocks = {width: index % count + 1 for index, width in enumerate(widths)}
        for sweep, keys in pending.items():
            self.blocks |= {sweep.cell_path(key): blocks[key.n] for key in keys}
            self.request.work[sweep.place].blocks = [
                [key.stem for key in sorted(keys) if blocks[key.n] == block] for block in range(1, count + 1)
            ]

    def trace(self, sweep: Sweep) -> list[Path]:
        """Returns the trace, if there is one or this run can make it."""
        path, copy = sweep.path("acceptance"), trace_copy(sweep, sweep.trace_digest)
        is_there = carries(path, sweep.trace_digest) or copy.exists()
        return [path] if sweep.trace_file and (sweep.trace_depths or is_there) else []

    def gpus(self, sweep: Sweep, on_cluster: bool = False) -> int | None:
        """Returns how many GPUs a job needs: 0 for the whole CPU, and None for neither."""
        if on_cluster and sweep.kind.takes_any_device:
            return int(self._cluster_has_gpus)  # the submit host's own say nothing
        gpus = sweep.kind.gpus()
        return gpus if gpus is None or isinstance(gpus, int) else len(gpus)

    @cached_property
    def _cluster_has_gpus(self) -> bool:
        try:
            return "gpu" in subprocess.check_output(["sinfo", "-h", "-o", "%G"], text=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            return True  # asking for a GPU in vain fails loudly; measuring a CPU in its place would not

    def tidy(self, has_failed: bool = False) -> None:
        """Moves stale files aside when a run ends. The failure of one subject does not hide the others' answers."""
        with suppress(OSError):  # such as the full disk that made it fail
            studies = studies_of(self.config.kinds())  # afresh, since jobs have run
            unsettled = {
                path for study in studies for sweep in study.sweeps for path in History(sweep).unsettled()
            }
            retire(studies, Summary.of(studies, self.request.complete), unsettled)
            if has_failed and len(studies) > 1:
                summarise(studies, self.request)

    def estimate(self) -> str:
        """Returns what a dry run says, once the inputs of all that it would measure have passed."""
        lines = []
        for study in self.studies.values():
            for kind in [] if study.sweeps else study.kinds:
                with naming(kind.name):
                    kind.check_inputs(max(kind.depths))
                lines.append(f"{kind.name}: a prediction, with nothing to measure")
            for sweep in study.sweeps:
                work = self.request.work[sweep.place]
                if work.needs_subject:
                    with naming(sweep.name):
                        sweep.kind.check_inputs(sweep.max_depth)
                pending = [stem for block in work.blocks for stem in block]
                count = f"{len(pending)} of {len(sweep.keys)} cells"
                lines.append(f"{sweep.name}: {count} to measure{_duration(sweep, len(pending))}")
                more = [f"and {len(pending) - MOST_NAMED} more"] if len(pending) > MOST_NAMED else []
                lines += [f"  {' '.join([*pending[:MOST_NAMED], *more])}"] if pending else []
                lines += ["  Acceptance is to be measured."] if work.traces else []
                lines += [f"  {each}" for each in sweep.kind.remarks] if work.needs_subject else []
            lines += self._server_starts(study)
        return "\n".join(lines)

    def _server_starts(self, study: Study) -> list[str]:
        """Returns the line that counts them: one for each depth in each round, and one for its acceptance."""
        works = {
            sweep: self.request.work[sweep.place]
            for sweep in study.sweeps
            if getattr(sweep.kind.subject, "launch", None)
        }
        cells = [
            (sweep, Key.of(stem)) for sweep, work in works.items() for block in work.blocks for stem in block
        ]
        traces = {(sweep.kind.drafter, depth) for sweep, work in works.items() for depth in work.traces}
        if not (count := len(list(starts(cells))) + len(traces)):
            return []
        is_timed = all(_finished(sweep) for sweep, _ in cells)
        return [
            f"{study.name}: {counted(count, 'start')} of the server"
            + ", which those times leave out" * (not is_timed)
        ]


def _finished(sweep: Sweep) -> list[Cell]:
    return [cell for cell in sweep.published.values() if cell.visits and cell.digest == sweep.cell_digest]


def _duration(sweep: Sweep, cells: int) -> str:
    if not (cells and isinstance(sweep.kind, LiveKind)):
        return ""
    if finished := _finished(sweep):
        each = sum(cell.run["seconds"] / len(cell.visits) for cell in finished) / len(finished)
        seconds = cells * each * sweep.kind.visits
        said = f", about {duration(seconds)} on the device, going by the finished ones"
    else:
        seconds = cells * sweep.kind.cell_seconds
        said = f", roughly {duration(seconds)} on the device, or more if it is slow"
    extra_s = extra_seconds(sweep.kind, seconds)
    return said + (f". Settling the answer may add {duration(extra_s)}" if extra_s else "")
