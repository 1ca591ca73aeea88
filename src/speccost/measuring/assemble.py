"""A cell's record from its visits. Each visit counts the same, however many steps it took."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from speccost.core.record import REFERENCE, SAMPLES, Cell, Result, Telemetry, read_cell_and_samples
from speccost.devices.meter import add_readings
from speccost.measuring.history import StoredCell
from speccost.timing.distribution import Distribution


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


def assemble(visits: Sequence[tuple[StoredCell, StoredCell | None]]) -> tuple[Cell, pa.Table]:
    """Return a cell's record and samples, from each visit's file and, if it is separate, that of its k=0 run."""
    cells, tables = [], []
    for own, reference in visits:
        cell, samples = read_cell_and_samples(own.path)
        cells.append(cell)
        tables.append(samples)
        if reference and reference.cell.result.status == "measured":
            cell.visits[0].reference = reference.cell.result
            steps = read_cell_and_samples(reference.path)[1]
            for name, value in (("k", cell.key.k), ("stage", REFERENCE)):
                column = pa.repeat(pa.scalar(value, SAMPLES.field(name).type), len(steps))
                steps = steps.set_column(SAMPLES.names.index(name), name, column)
            tables.append(steps)
    samples, record = pa.concat_tables(tables), cells[-1].model_copy()
    record.visits = [cell.visits[0] for cell in cells]
    seconds = sum(cell.run["seconds"] for cell in cells)
    record.run = record.run | {"seconds": seconds, "reference_was_started": any(each for _, each in visits)}
    # A cell that fitted only some of the time does not fit.
    if unmeasured := [cell.result for cell in cells if cell.result.status != "measured"]:
        record.result = unmeasured[0]
        return record, SAMPLES.empty_table()
    step_ms = samples["ms"].filter(pc.equal(samples["stage"], "step")).to_pylist()
    record.result = _combine([cell.result for cell in cells], step_ms)
    return record, samples
