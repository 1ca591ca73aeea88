"""The cell record: what every subject yields and every table is built from.

A cell is one batch width n at one draft depth k. Its Parquet file has the raw samples as rows, and the rest as
metadata. Format 1 had no visits: such a record, like an imported one, is a single window with no k=0 reference.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from speccost.core.errors import Refusal
from speccost.core.store import Stamp, content_of, read_stamp, read_table, write_table

METHOD_VERSION = 2  # raise it when a change makes new measurements incomparable with old ones

SAMPLES = pa.schema(
    {
        "n": pa.int32(),
        "k": pa.int32(),
        "repeat": pa.int32(),
        "visit": pa.int32(),
        "sample": pa.int64(),
        "stage": pa.string(),  # "step" is the whole step
        "ms": pa.float64(),  # per step
        "steps": pa.int64(),  # how many steps the sample covers
        "tokens": pa.int64(),  # emitted by the whole batch, on the rows of stage "step"
    }
)
REFERENCE = "k=0 step"  # the stage of the reference's steps
ZERO_TIER = -1  # in place of a depth: no drafts, but with the drafter loaded

Status = Literal["measured", "infeasible", "vacuous", "skipped"]
PRICED = ("measured", "predicted")  # the statuses of a cost table's rows that have a finite cost


class Key(NamedTuple):
    n: int
    k: int
    repeat: int

    @property
    def stem(self) -> str:
        return f"n{self.n}_k{self.k}_r{self.repeat}"

    @classmethod
    def of(cls, path: str | Path) -> Self:
        return cls(*map(int, re.findall(r"\d+", Path(path).name.partition(".")[0])))

    def __str__(self) -> str:
        depth = "k=0 with the drafter loaded" if self.k == ZERO_TIER else f"k={self.k}"
        return f"n={self.n} {depth}" + (f" repeat={self.repeat}" if self.repeat > 1 else "")


class OpenQuestion(NamedTuple):
    """Whether a depth beats a width's present choice, where more visits to these cells could tell."""

    keys: list[Key]
    is_verdict: bool  # the choice is k=0, so the question is whether to speculate at all
    possible_gain: float


class Part(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Reading(Part):
    """The joules that one sensor counted over one window. They are None for an instrument that it lacks."""

    seconds: float
    counter_j: float | None
    power_j: float | None
    power_margin: float | None = None  # format 1: half the mean power's 95% interval, as a share of it


class Telemetry(Part):
    idle_w: float | None = None
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttle_reasons: str | None = None
    peak_memory_mib: float | None = None
    contention: float | None = None
    stalled_share: float | None = (
        None  # of the turns, that were left out because another program stalled them
    )
    context_tokens: float | None = None
    cache_tokens: float | None = None  # that a server's KV cache holds, in sequences of that context
    experts_touched: float | None = None  # by a step, in one layer of the target
    eager_steps: int | None = None
    api_lag: float | None = None  # the time that a server took to deliver its steps, over its engine's time

    @classmethod
    def of(cls, parts: Sequence["Telemetry"]) -> Self:
        """Combine the telemetry of several windows. A field takes their mean, unless `combine` names it."""
        combine: dict[str, Callable[[list[Any]], Any]] = {
            "peak_memory_mib": max,
            "contention": max,
            "api_lag": max,
            "throttle_reasons": lambda texts: max(texts, key=len),
            "eager_steps": sum,
        }
        known = {
            name: [value for part in parts if (value := getattr(part, name)) is not None]
            for name in cls.model_fields
        }
        return cls(**{name: combine.get(name, fmean)(values) for name, values in known.items() if values})


class Result(Part):
    status: Status = "measured"
    reason: str | None = None
    steps: int | None = None
    wall_ms: float | None = None
    wall_ms_margin: float | None = None  # half of the 95% interval, from the scatter inside the window
    p95_ms: float | None = None
    draft_ms: float | None = None
    tokens_per_step: float | None = None
    tokens_per_step_margin: float | None = None
    samples_are: Literal["steps", "means of steps"] | None = None
    step_j: dict[str, float] = {}  # by instrument
    draft_j: dict[str, float] = {}
    draft_j_source: Literal["window", "time share"] | None = None
    readings: dict[str, list[Reading]] = {}  # by window, then sensor
    telemetry: Telemetry = Telemetry()


class PrefillTiming(Part):
    """The cost of prefilling one prompt, with no other prompt beside it."""

    length: int  # the tokens that were asked for; `tokens` is what the prompt came to
    tokens: float
    ms: float  # to the first token
    stall_ms: float | None = None  # that a decoding sequence loses to it
    joules: dict[str, float] = {}  # by instrument


class Visit(Part):
    """One measurement of a cell in one process, with that of the k=0 reference which it is compared with."""

    result: Result
    reference: Result | None = None
    took_turns: bool = False  # with the reference, so that drift is the same in both
    ratio_margin: float | None = None  # of the step over the reference's, as a share, from inside the window
    prefill: list[PrefillTiming] | None = None  # where it was measured beside this cell
    is_set_aside: bool = False  # it stood out and did not recur, so no figure rests on it
    process: str = ""
    run: dict[str, Any] = {}  # host, card and time, which may differ between visits


class Cell(Part):
    key: Key
    result: Result  # over all the visits that are kept
    visits: list[Visit] = []
    settings: dict[str, Any] = {}
    setup: dict[str, Any] = {}  # device, driver, models, method: the same in all of a table's cells
    facts: dict[str, Any] = {}  # what the tables need to know of the subject, so that they need no model
    run: dict[str, Any] = {}
    digest: str = ""
    generation: int = 0  # raised by measuring everything again; a table holds only one
    content: str = Field("", exclude=True)  # a digest of the file that it was read from

    @property
    def kept_visits(self) -> list[Visit]:
        return [visit for visit in self.visits if not visit.is_set_aside]


@dataclass
class Samples:
    rows: list[tuple[int, str, float, int, int | None]] = field(default_factory=list)

    def add(self, sample: int, stage: str, ms: float, steps: int = 1, tokens: int | None = None) -> None:
        self.rows.append((sample, stage, ms, steps, tokens))

    def add_reference(self, other: "Samples") -> None:
        self.rows += [(row[0], REFERENCE, *row[2:]) for row in other.rows if row[1] == "step"]

    def table(self, key: Key, visit: int) -> pa.Table:
        columns: list[list[Any]] = [[part] * len(self.rows) for part in (*key, visit)]
        columns += [[row[index] for row in self.rows] for index in range(len(SAMPLES) - len(columns))]
        return pa.table(columns, schema=SAMPLES)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    names = sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
    return ", ".join(f"{name} ({ours.get(name)!r}, not {theirs.get(name)!r})" for name in names)


def write_cell(path: Path, cell: Cell, samples: pa.Table | None = None) -> None:
    rows = SAMPLES.empty_table() if samples is None else samples
    write_table(path, rows, Stamp(cell.digest, cell.model_dump()))


def _parse(path: Path, stamp: Stamp) -> Cell:
    try:
        return Cell.model_validate(stamp.provenance | {"content": content_of(stamp)})
    except ValidationError:
        raise Refusal(f"{path} is not a cell record") from None


def read_cell(path: Path) -> Cell:
    return _parse(path, read_stamp(path))


def read_cell_and_samples(path: Path) -> tuple[Cell, pa.Table]:
    table, stamp = read_table(path)
    cell = _parse(path, stamp)
    if "visit" not in table.column_names:  # format 1
        table = table.add_column(3, SAMPLES.field("visit"), pa.nulls(len(table), pa.int32()))
    return cell, table.select(SAMPLES.names)
