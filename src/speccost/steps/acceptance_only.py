"""What the workflow's rules ask about acceptance alone. It stands beside `Pipeline`, which has the full run."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from speccost.core.errors import Refusal, naming
from speccost.core.store import carries
from speccost.core.words import listed
from speccost.measuring.acceptance_only import AcceptanceStudy, acceptance_studies, why_unmeasurable
from speccost.measuring.history import History
from speccost.measuring.study import Study
from speccost.steps.build import move_aside
from speccost.steps.pipeline import Targets, pending_work
from speccost.steps.request import Request
from speccost.steps.stages import ACCEPTANCE, Task, stale_tasks
from speccost.subjects.kind import RESULTS


def is_stale(study: AcceptanceStudy) -> bool:
    unsettled = {path for sweep in study.sweeps for path in History(sweep).unsettled()}
    return bool(stale_tasks([Task(ACCEPTANCE, study)], unsettled))


class AcceptanceOnly:
    def __init__(self, studies: Collection[Study]) -> None:
        self._whole = studies
        self.studies = {str(each.folder.relative_to(RESULTS)): each for each in acceptance_studies(*studies)}
        self.sweeps = {sweep.place: sweep for study in self.studies.values() for sweep in study.variants}
        self.reasons = list(filter(None, map(why_unmeasurable, studies)))
        self.wanted = [path for each in self.studies.values() for path in Task(ACCEPTANCE, each).outputs]
        self._request: Request | None = None  # of a run that asked for acceptance alone

    def owns(self, target: str) -> bool:
        """Says whether a target is the rule `acceptance_only`, also under a module's prefix, or one of its files."""
        folders = (study.folder for study in self.studies.values())
        return target.endswith("acceptance_only") or any(map(Path(target).is_relative_to, folders))

    def survey(self, request: Request, asked: Targets) -> set[Path]:
        """Puts the work in the request, and returns the files to make even if they are there."""
        if not self.studies:
            raise Refusal(
                "no subject's acceptance can be measured:" + "".join(f"\n  {x}." for x in self.reasons)
            )
        self._request, stale = request, set[Path]()
        for sweep in self.sweeps.values():
            work = request.work[sweep.place] = pending_work(history := History(sweep), asked)
            stale |= history.unsettled() | ({sweep.path("acceptance")} if work.traces else set())
            if work.traces or not carries(sweep.path("sweep"), sweep.digest):
                stale.add(sweep.path("sweep"))
        tasks = stale_tasks((Task(ACCEPTANCE, study) for study in self.studies.values()), stale)
        return stale | {path for task in tasks for path in task.outputs}

    def estimate(self, request: Request) -> str:
        """Returns what a dry run says, once the inputs of all that it would measure have passed."""
        lines = []
        for sweep in self.sweeps.values():
            if depths := request.work_of(sweep).traces:
                with naming(sweep.name):
                    sweep.kind.check_inputs(sweep.max_depth)
                at = listed(filter(None, depths) if any(depths) else sweep.shown_depths)
                lines.append(f"{sweep.name}: acceptance is to be measured at k={at}, and no cell.")
            else:
                lines.append(f"{sweep.name}: acceptance is stored, so there is nothing to measure.")
        return "\n".join([*lines, *(f"Not measured: {each}." for each in self.reasons)])

    def tidy(self, has_failed: bool = False) -> None:
        """Moves stale tables aside when any run ends, so that `speccost compare` never reads an earlier drafter's."""
        with suppress(OSError):  # such as the full disk that made it fail
            for study in acceptance_studies(*self._whole):  # afresh, since jobs have run
                if not study.folder.exists():
                    continue
                counts_as_unchanged = not self._request and any(each.lacks_files for each in study.variants)
                if not counts_as_unchanged and is_stale(study):
                    move_aside(Task(ACCEPTANCE, study).outputs)
            if has_failed and self._request:  # one subject's failure does not hide the others' figures
                from speccost.steps.acceptance import print_tables  # brings in Polars

                print_tables(self.studies.values(), self._request)
