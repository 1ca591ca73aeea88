"""The stages from the cells to the tables. Each file after validation carries the provenance of the records."""

from itertools import chain

import polars as pl
import pyarrow as pa

from speccost.core.errors import Refusal
from speccost.core.provenance import Conditions, Provenance
from speccost.core.record import METHOD_VERSION, Cell, Key, read_cell_and_samples
from speccost.core.store import find_stamp, read_stamp
from speccost.measuring.stored import stored_facts
from speccost.measuring.study import Study
from speccost.measuring.sweep import Sweep
from speccost.steps.build import Outputs
from speccost.steps.request import Request
from speccost.tables import acceptance, cost
from speccost.tables import distributions as sampled
from speccost.tables.acceptance import Acceptance
from speccost.tables.records import pick_instrument, records_frame, visits_frame
from speccost.tables.replica import prefill_frame, replica_of
from speccost.tables.table import CostTable, labelled, read_frame
from speccost.tables.validate import Fault, check_figures, check_grid, check_identity

METHOD_1 = (
    "These cells are of method 1, which measured k=0 apart from each depth. Their intervals count only the "
    "scatter inside one window, and a second run can fall outside them."
)
OTHER_SEARCH = "Some cells were skipped for another plan or acceptance than this one, and might win under it."


def validate(sweep: Sweep, request: Request) -> Outputs:
    """Refuses the table, or gathers its records and their visits."""
    settings, by_key, faults = sweep.settings, {}, []
    for key, path in sweep.cell_files.items():
        try:
            by_key[key] = read_cell_and_samples(path)[0]  # checks the pages
        except Refusal as error:
            faults.append(Fault(key, f"has no usable record: {error}"))
    cells = list(by_key.values())
    instrument = pick_instrument(cells, settings.energy, settings.energy_instrument)
    records = records_frame(cells, instrument)
    generations = [cell.generation for cell in cells if cell.digest == sweep.cell_digest]
    faults += check_grid(sweep.keys, sweep.depths)
    faults += check_identity(
        by_key, sweep.cell_digest, max([request.work_of(sweep).generation, *generations])
    )
    faults += check_figures(records, instrument, cross_check=settings.energy_instrument == "auto")
    if faults:
        raise Refusal(_refusal(sweep, request, by_key, sorted(faults)))

    first = next(cell for cell in cells if cell.setup)
    caveats = [*sweep.caveats, *sweep.kind.caveats, *first.facts.get("caveats", [])]
    if sweep.kind.is_live and sweep.method < METHOD_VERSION:
        caveats.append(METHOD_1)
    elif any(
        cell.run["basis"] != sweep.skip_basis(by_key[each] for each in sweep.shallower(cell.key))
        for cell in cells
        if cell.result.status == "skipped"
    ):
        caveats.append(OTHER_SEARCH)
    runs = [run for cell in cells for run in (cell.run, *(visit.run for visit in cell.visits))]
    times = sorted(run["time"] for run in runs if "time" in run)
    # Format 1 let secrets into a subject's keys, and the sweep's are free of them.
    subject = sweep.kind.subject.model_dump(mode="json", include=set(first.settings["subject"]))
    provenance = Provenance(
        subject=sweep.kind.subject.name,
        settings=first.settings | {"subject": subject},
        setup=first.setup,
        facts=first.facts or stored_facts(find_stamp(sweep.path("sweep"))),
        instrument=instrument,
        meter="none: energy is off" if settings.energy == "off" else first.setup["meter"],
        measured=times[:1] + times[-1:] if sweep.kind.is_live else [],
        caveats=caveats,
        replicas=[replica_of(cells, instrument)],
    )
    files = {"records.parquet": records, "visits.parquet": visits_frame(cells, instrument)}
    return Outputs(files, provenance.model_dump())


def _refusal(sweep: Sweep, request: Request, cells: dict[Key, Cell], faults: list[Fault]) -> str:
    keys, lines = sorted({fault.key for fault in faults}), [f"{sweep.name}: the table is refused."]
    for key, text in faults:
        file = cells[key].run.get("file") if key in cells else None
        lines.append(f"  cell {key} {text}" + (f" (from {file})" if file else ""))
    if advice := sweep.kind.advice_on_faults(keys):
        return "\n".join([*lines, f"{advice}. Then: {request.command()}"])
    return "\n".join([*lines, f"Measure them again: {request.mend(sweep, keys)}"])


def distributions(sweep: Sweep, request: Request) -> Outputs:
    """Goes a width at a time, so that a large grid's samples are never all in memory."""
    spreads, phases = [], []
    for records in read_frame(sweep.path("records")).partition_by("n"):
        paths = [sweep.cell_files[Key(*row)] for row in records.select(Key._fields).iter_rows()]
        samples = pl.DataFrame(pa.concat_tables(read_cell_and_samples(path)[1] for path in paths))
        spreads.append(sampled.distributions(samples, records))
        phases.append(sampled.phases(samples, records))
    files = {"distributions.parquet": pl.concat(spreads), "phases.parquet": pl.concat(phases)}
    return Outputs(files, read_stamp(sweep.path("records")).provenance)


def acceptance_of(sweep: Sweep, trace: pl.DataFrame) -> Acceptance:
    if sweep.kind.acceptance_source == "trace":
        return acceptance.from_trace(trace, sweep.max_depth)
    return acceptance.from_batches(trace)


def identities(sweep: Sweep, trace: pl.DataFrame) -> list[tuple[int, str]]:
    """Returns the row and the identity of each prompt in a trace that was just measured."""
    rows = set(trace["row"] if "row" in trace.columns else chain.from_iterable(trace["rows"].to_list()))
    prompts = sweep.answering.traffic.prompts if sweep.answering else []
    return [(each.row, each.identity) for each in prompts if each.row in rows]


def untraced_acceptance(sweep: Sweep, records: pl.DataFrame) -> Acceptance | None:
    source, given = sweep.kind.acceptance_source, sweep.kind.given_acceptance
    if source in ("trace", "given"):
        return acceptance.from_rates(given.rates if given else None, sweep.max_depth)
    return acceptance.from_records(records) if source == "server" else None


def _conditions(sweep: Sweep, provenance: Provenance, request: Request) -> Conditions:
    traced = read_stamp(sweep.trace_file).provenance if sweep.trace_file else {}
    setup = traced.get("setup", provenance.setup)
    if any(setup.get(name) != provenance.setup.get(name) for name in ("model_revision", "draft_revision")):
        again = request.command("-R", str(sweep.path("acceptance")))
        raise Refusal(f"{sweep.name}: acceptance is of another model revision. Measure it again: {again}")
    if sweep.trace_file and traced.get("conditions"):
        found = Conditions.model_validate(traced["conditions"])
        found.answer_tokens = found.answer_tokens and acceptance.mean_answer_tokens(
            read_frame(sweep.trace_file)
        )
        return found
    found = sweep.answering.conditions(provenance.settings) if sweep.answering else Conditions()
    given = sweep.kind.given_acceptance
    found.acceptance = f"given, not measured: {given.describe(sweep.max_depth)}" if given else None
    return found


def cost_files(table: pl.DataFrame, provenance: Provenance) -> Outputs:
    # A spreadsheet would run a name that starts like a formula.
    text = table.with_columns(pl.col("draft").str.replace(r"^([=+@-])", "'$1")).write_csv()
    files = {"cost_table.csv": text, "prefill.parquet": prefill_frame(provenance.replicas)}
    return Outputs(files | {"cost_table.parquet": table}, provenance.model_dump())


def cost_table(sweep: Sweep, request: Request) -> Outputs:
    provenance = Provenance.model_validate(read_stamp(sweep.path("records")).provenance)
    records, (replica,) = read_frame(sweep.path("records")), provenance.replicas
    provenance.conditions, trace = _conditions(sweep, provenance, request), sweep.trace_file
    tokens = acceptance_of(sweep, read_frame(trace)) if trace else untraced_acceptance(sweep, records)
    replica.context, replica.draft = provenance.conditions.context, sweep.kind.drafter
    if tokens:
        provenance.between = [(*depths, margin) for depths, margin in tokens.between.items()]
        provenance.by_category = list(map(list, tokens.by_category.rows()))
    table = cost.cost_table(records, read_frame(sweep.path("visits")), tokens, sweep.kind.acceptance_source)
    return cost_files(labelled(table, replica.context, replica.draft), provenance)


def combine(study: Study, request: Request) -> Outputs:
    """Joins the cost tables of a subject's drafters and contexts."""
    tables = [CostTable.read(kind.folder / "cost_table.parquet") for kind in study.kinds]
    provenance = tables[0].provenance.shared()
    provenance.replicas = [replica for each in tables for replica in each.provenance.replicas]
    return cost_files(pl.concat(each.frame for each in tables), provenance)
