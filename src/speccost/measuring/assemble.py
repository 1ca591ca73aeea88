"""A cell's record from its visits. Each visit counts the same, however many steps it took."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from speccost.core.record import REFERENCE, SAMPLES, Cell, Result, Telemetry, Visit, read_cell_and_samples
from speccost.devices.meter import add_readings
from speccost.measuring.history import StoredCell
from speccost.timing.distribution import Distribution


class StoredVisit(NamedTuple):
    """A visit's file and, if its reference was started apart from it, that one's."""

    own: StoredCell
    reference: StoredCell | None

    @property
    def is_measured(self) -> bool:
        return self.own.cell.result.status == "measured"

    @property
    def visit(self) -> Visit:
        plain = self.reference and self.reference.cell.result
        found = {"reference": plain} if plain and plain.status == "measured" else {}
        return self.own.cell.visits[0].model_copy(update=found)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _combine(results: Sequence[Result], step_ms: list[float]) -> Result:
    first = results[0]
    whole = Result(
        steps=sum(each.steps or 0 for each in results),
        wall_ms=mean_of_known(each.wall_ms for each in results),
        p95_ms=Distribution.from_samples(step_ms).p95_ms if first.samples_are == "steps" else None,
        draft_ms=mean_of_known(each.draft_ms for each in results),
        tokens_per_step=mean_of_known(each.tokens_per_step for each in results),
        samples_are=first.samples_are,
        step_j={
            name: fmean(each.step_j[name] for each in results)
            for name in first.step_j
            if all(name in each.step_j for each in results)
        },
        draft_j_source=first.draft_j_source,
        readings={
            name: add_readings([each.readings[name] for each in results if name in each.readings])
            for name in first.readings
        },
        telemetry=Telemetry.of([each.telemetry for each in results]),
    )
    if whole.draft_ms and first.draft_ms and first.draft_j_source == "window":
        # Only the first visit meters drafting alone, so its power stands for all.
        whole.draft_j = {
            name: joules * whole.draft_ms / first.draft_ms for name, joules in first.draft_j.items()
        }
    elif whole.draft_ms is not None and whole.wall_ms:
        whole.draft_j = {
            name: joules * whole.draft_ms / whole.wall_ms for name, joules in whole.step_j.items()
        }
    return whole


def _samples(path: Path, **constants: int | str) -> pa.Table:
    samples = read_cell_and_samples(path)[1]
    for name, value in constants.items():
        column = pa.repeat(pa.scalar(value, SAMPLES.field(name).type), len(samples))
        samples = samples.set_column(SAMPLES.names.index(name), name, column)
    return samples


def assemble(visits: Sequence[StoredVisit], set_aside: int | None = None) -> tuple[Cell, pa.Table]:
    """Return a cell's record and samples. The visit at the index `set_aside` is listed, and counts for nothing."""
    cells, tables = [own.cell for own, _ in visits], []
    record = cells[-1].model_copy(update={"visits": [each.visit for each in visits]})
    seconds = sum(cell.run["seconds"] for cell in cells)
    record.run = record.run | {"seconds": seconds, "reference_was_started": any(each for _, each in visits)}
    # A cell that fitted only some of the time does not fit.
    if unmeasured := [cell.result for cell in cells if cell.result.status != "measured"]:
        record.result = unmeasured[0]
        return record, SAMPLES.empty_table()
    for index, (own, reference) in enumerate(visits):
        record.visits[index].is_set_aside = index == set_aside
        if index != set_aside:
            tables.append(_samples(own.path, visit=index + 1))
            if reference:
                tables.append(_samples(reference.path, visit=index + 1, k=record.key.k, stage=REFERENCE))
    samples = pa.concat_tables(tables)
    step_ms = samples["ms"].filter(pc.equal(samples["stage"], "step")).to_pylist()
    record.result = _combine([visit.result for visit in record.kept_visits], step_ms)
    record.result.telemetry.idle_w = cells[
        0
    ].result.telemetry.idle_w  # read apart from the first visit's window
    return record, samples
