"""Runs stages in this process, writes their files, and moves stale files aside."""

import signal
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from speccost.core.errors import Refusal
from speccost.core.files import write_text
from speccost.core.store import Stamp, write_table
from speccost.measuring.progress import duration
from speccost.measuring.study import Study
from speccost.steps.request import Request
from speccost.steps.stages import REPORT, STAGES, Summary, Task, all_tasks, outputs_of, stale_tasks, tasks_of
from speccost.subjects.kind import RESULTS

PROGRESS_S = 2
SUBJECTS_A_PROCESS = 16  # the fewest that repay its imports


class Outputs(NamedTuple):
    """What a stage returns. A file is a frame, a text, or None if it must not be there."""

    files: Mapping[str, Any]
    provenance: dict[str, Any]


def execute(task: Task, request: Request) -> None:
    folder, digest = task.owner.folder, task.digest()
    files, provenance = resolve_name(f"speccost.steps.{task.stage.run}")(task.owner, request)
    texts = {name: text for name, text in files.items() if not name.endswith(".parquet")}
    for name, text in texts.items():
        write_text(folder / name, text) if text is not None else (folder / name).unlink(missing_ok=True)
        if text and name.endswith(".sh"):
            (folder / name).chmod(0o755)
    stamp = Stamp(digest, provenance | {"files": [name for name, text in texts.items() if text is not None]})
    for name in files.keys() - texts.keys():
        write_table(folder / name, files[name].to_arrow(), stamp)


def move_aside(paths: Iterable[Path]) -> None:
    for path in filter(Path.exists, paths):
        top, *rest = path.relative_to(RESULTS).parts
        folder = RESULTS.joinpath(top, "outdated", *rest[:-1]) if rest else RESULTS / "_outdated"
        folder.mkdir(parents=True, exist_ok=True)
        for file in list(path.parent.iterdir()) if path.parent.name == "export" and len(rest) > 1 else [path]:
            file.replace(folder / file.name)


def retire(studies: Sequence[Study], summary: Summary, unsettled: Collection[Path] = ()) -> list[Task]:
    """Moves stale files to outdated/, so that nobody reads them as current, and returns the tasks that make them."""
    stale = stale_tasks(all_tasks(studies, summary), unsettled)
    move_aside(path for task in stale for path in task.outputs)
    for study in studies:  # what is left from when it had a load, or cells of its own
        names = {name for stage in STAGES for name in stage.outputs}
        names |= set() if study.sweeps and not study.kinds[0].variant else {"sweep.parquet"}
        move_aside({study.folder / name for name in names}.difference(outputs_of(study)))
    return stale


def _make(request: Request, study: Study) -> str | None:
    """Makes a subject's stale files, and returns the error that stopped it."""
    try:
        for task in stale_tasks(tasks_of(study)):
            execute(task, request)
    except Refusal as error:
        return str(error)
    return None


def make_all(studies: Sequence[Study], request: Request, cores: int) -> list[str]:
    """Returns the errors. The subjects must not need one another's files, and one that fails stops no other."""
    errors, began, workers = [], time.monotonic(), min(cores, len(studies) // SUBJECTS_A_PROCESS)
    with ExitStack() as running:
        make, said = partial(_make, request), began
        outcomes: Iterable[str | None] = map(make, studies)
        if workers > 1:  # Ctrl-C is left to this process, which ends the others
            pool = get_context("spawn").Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN))
            outcomes = running.enter_context(pool).imap(make, studies, 4)
        for done, error in enumerate(outcomes, 1):
            errors += [error] if error else []
            if (now := time.monotonic()) > said + PROGRESS_S and done < len(studies):
                said, left = now, duration((now - began) / done * (len(studies) - done))
                print(f"[{done}/{len(studies)}] subjects are priced (about {left} left)", flush=True)
    return errors


def summarise(studies: Sequence[Study], request: Request) -> bool:
    """Prints the answer of the subjects whose tables are there, and says whether that is all of them."""
    summary = Summary.of(studies, {each.name for each in studies if all(map(Path.exists, outputs_of(each)))})
    if summary.studies:
        from speccost.steps.report import print_answer  # brings in Polars

        for task in stale_tasks([Task(REPORT, summary)]):
            execute(task, request)
        print_answer(summary)
    return not summary.absent


def build(studies: Sequence[Study], request: Request, cores: int = 1) -> bool:
    """Makes the stale files without Snakemake, prints the answer, and says whether every subject has one."""
    stale = {task.owner.folder for task in retire(studies, Summary(studies))}
    for is_measured in (True, False):  # a prediction may take its power from a measured subject
        own = [each for each in studies if each.folder in stale and bool(each.sweeps) == is_measured]
        for error in make_all(own, request, cores):
            print(f"error: {error}", file=sys.stderr)
    return summarise(studies, request)
