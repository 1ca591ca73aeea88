"""What each derived file is made from. The Snakemake rules, the check for stale files and the runs without
Snakemake all read this one table.

A file's digest covers its settings, the contents of its inputs, and speccost's own code. So neither modification
times nor Snakemake's bookkeeping decide what is stale.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from speccost.core.files import digest, fingerprint
from speccost.core.store import Stamp, carries, content_of, find_stamp
from speccost.measuring.acceptance_only import acceptance_studies
from speccost.measuring.study import Study
from speccost.measuring.sweep import Sweep
from speccost.subjects.kind import RESULTS
from speccost.subjects.prediction import PredictionKind

COSTS = ("cost_table.parquet", "cost_table.csv", "prefill.parquet")
ANSWER = ("options.parquet", "recommendation.json")
PLANS = (
    *(f"{name}.parquet" for name in ("plan", "schedule", "categories", "roofline")),
    *(*ANSWER, "options.json", "remarks.jsonl", "export/README.md"),
)
StampReader = Callable[[Path], Stamp | None]


class Summary(NamedTuple):
    """The subjects that are set side by side."""

    studies: Sequence[Study]
    absent: Sequence[str] = ()  # the names of those that have no table
    folder: Path = RESULTS

    @classmethod
    def of(cls, studies: Sequence[Study], present: Collection[str]) -> "Summary":
        absent = [study.name for study in studies if study.name not in present]
        return cls([study for study in studies if study.name in present], absent)


class Stage(NamedTuple):
    run: str  # a function under speccost.steps, whose module is imported only when the stage runs
    outputs: tuple[str, ...]  # in its owner's folder
    owners: Callable[[Study], Sequence[Any]]  # the variants of a subject, or the subject, that it runs for
    inputs: Callable[[Any], Iterable[Path | None]]
    settings: Callable[[Any], object] = lambda owner: None

    @property
    def name(self) -> str:
        """The name of its rule."""
        return self.run.partition(".")[2]


def _cost_settings(sweep: Sweep) -> object:
    given, traffic = sweep.kind.given_acceptance, sweep.answering and sweep.answering.traffic_settings
    return sweep.kind.acceptance_source, not sweep.trace_file and [given and given.model_dump(), traffic]


def _prediction_settings(kind: PredictionKind) -> object:
    own = kind.subject.model_dump(exclude={"export", "load"})
    return own, kind.context, kind.widths, kind.depths, kind.inputs(), bool(kind.load)


def _plan_settings(study: Study) -> object:
    own = study.kinds[0].subject.model_dump(include={"export", "hardware", "predict", "deployed"})
    return own, study.settings.plan.model_dump(), study.load and study.load.model_dump()


def _cost_tables(study: Study) -> list[Path]:
    return [kind.folder / COSTS[0] for kind in study.kinds]


def confirmation(study: Study) -> Stamp | None:
    """Returns the stamp of the trials, if they tried the plan that is there now."""
    plan = find_stamp(study.path("plan"))
    return plan and carries(study.path("confirm"), plan.digest)


STAGES = (
    Stage(
        "tables.validate",
        outputs=("records.parquet", "visits.parquet"),
        owners=lambda study: study.sweeps,
        inputs=lambda sweep: sweep.cell_files.values(),
        settings=lambda sweep: (sweep.settings.energy, sweep.settings.energy_instrument, sweep.caveats),
    ),
    Stage(
        "tables.distributions",
        outputs=("distributions.parquet", "phases.parquet"),
        owners=lambda study: study.sweeps,
        inputs=lambda sweep: [sweep.path("records"), *sweep.cell_files.values()],
    ),
    Stage(
        "tables.cost_table",
        outputs=COSTS,
        owners=lambda study: study.sweeps,
        inputs=lambda sweep: [sweep.path("records"), sweep.path("visits"), sweep.trace_file],
        settings=_cost_settings,
    ),
    Stage(
        "predict.predict",
        outputs=COSTS,
        owners=lambda study: [] if study.sweeps else study.kinds,
        inputs=lambda kind: [kind.subject.power_from and RESULTS / kind.subject.power_from / COSTS[0]],
        settings=_prediction_settings,
    ),
    Stage(
        "tables.combine",
        outputs=COSTS,
        owners=lambda study: [study] if study.kinds[0].variant else [],
        inputs=_cost_tables,
    ),
    Stage(
        "plan.plan",
        outputs=PLANS,
        owners=lambda study: [] if study.load else [study],
        inputs=_cost_tables,
        settings=_plan_settings,
    ),
    Stage(
        "plan.capacity",
        outputs=(*PLANS, "capacity.parquet", "latency.parquet"),
        owners=lambda study: [study] if study.load else [],
        inputs=_cost_tables,
        settings=_plan_settings,
    ),
)
# Only `speccost acceptance` asks for it.
ACCEPTANCE = Stage(
    "acceptance.acceptance_tables",
    outputs=tuple(f"by_{name}.parquet" for name in ("depth", "position", "category", "prompt")),
    owners=acceptance_studies,
    inputs=lambda study: [sweep.trace_file for sweep in study.variants],
    settings=lambda study: study.variants[0].shown_depths,
)
REPORT = Stage(
    "report.report",
    outputs=(*ANSWER, "backends.parquet", "report.html"),
    owners=lambda study: [],
    inputs=lambda summary: [path for study in summary.studies for path in outputs_of(study)],
    settings=lambda summary: (list(map(confirmation, summary.studies)), list(summary.absent)),
)


@cache
def code_digest() -> str:
    files = [file for kind in ("py", "json", "html") for file in Path(__file__).parents[1].rglob(f"*.{kind}")]
    return digest(list(map(fingerprint, sorted(files))))


@dataclass(frozen=True, eq=False)
class Task:
    """A stage for one of its owners."""

    stage: Stage
    owner: Any

    @cached_property
    def inputs(self) -> list[Path]:
        return list(filter(None, self.stage.inputs(self.owner)))

    @cached_property
    def outputs(self) -> list[Path]:
        return [self.owner.folder / name for name in self.stage.outputs]

    def digest(self, stamp_of: StampReader = find_stamp) -> str:
        stamps = [stamp_of(path) for path in self.inputs if path.suffix == ".parquet"]
        contents = [each and content_of(each) for each in stamps]
        return digest([code_digest(), self.stage.settings(self.owner), contents])

    def is_current(self, stamp_of: StampReader) -> bool:
        """The Parquet files are written last. They carry the digest, and name the other files."""
        stamps = [stamp_of(path) for path in self.outputs if path.suffix == ".parquet"]
        if not (stamps[0] and {each and each.digest for each in stamps} == {self.digest(stamp_of)}):
            return False
        return all((self.owner.folder / name).exists() for name in stamps[0].provenance["files"])


def tasks_of(study: Study) -> list[Task]:
    return [Task(stage, owner) for stage in STAGES for owner in stage.owners(study)]


def outputs_of(study: Study) -> list[Path]:
    return [path for task in tasks_of(study) for path in task.outputs]


def all_tasks(studies: Sequence[Study], summary: Summary) -> list[Task]:
    """Returns them in an order in which they can run. A prediction may take its power from a measured subject."""
    measured_first = sorted(studies, key=lambda study: not study.sweeps)
    return [*(task for study in measured_first for task in tasks_of(study)), Task(REPORT, summary)]


def stale_tasks(tasks: Iterable[Task], unsettled: Collection[Path] = ()) -> list[Task]:
    """Returns those whose files do not match what they are made from, or are made from a file that will change."""
    changing, stale, stamp_of = set(unsettled), [], cache(find_stamp)
    for task in tasks:
        if not changing.isdisjoint(task.inputs) or not task.is_current(stamp_of):
            stale.append(task)
            changing.update(task.outputs)
    return stale
