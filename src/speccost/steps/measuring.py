"""The steps that list a subject's cells and measure them."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from speccost.core.errors import Refusal, naming
from speccost.core.files import copy_file, write_text
from speccost.core.provenance import here_and_now
from speccost.core.record import Key
from speccost.core.store import Stamp, find_stamp, read_stamp, read_table, write_table
from speccost.measuring.block import BlockRunner
from speccost.measuring.history import History, trace_copy
from speccost.measuring.ledger import BUSY, Ledger
from speccost.measuring.order import starts
from speccost.measuring.progress import duration
from speccost.measuring.stored import stored_facts
from speccost.measuring.sweep import Sweep
from speccost.steps.job import Job
from speccost.steps.record import SAID
from speccost.steps.request import Outcomes, Request
from speccost.steps.search import TableSearch
from speccost.steps.tables import acceptance_of, identities
from speccost.subjects.config import config_of
from speccost.subjects.traffic import Trace


def list_cells(sweep: Sweep, request: Request) -> None:
    """With nothing to measure it asks nothing of this machine, so that stored cells give tables anywhere."""
    facts = stored_facts(find_stamp(sweep.path("sweep")))
    if request.work_of(sweep).needs_subject:
        with naming(sweep.name):
            facts = sweep.kind.check(sweep.max_depth, here=not request.on_cluster)
    planned = starts([(sweep, key) for key in sweep.keys])
    order = [stop.key for start, stops in planned if start.visit == 1 for stop in stops if stop.key.k >= 0]
    provenance = {
        "subject": sweep.name,
        "settings": sweep.made_under,
        "config": config_of(sweep.kind),
        "facts": facts,
    }
    grid = pl.DataFrame(order, list(Key._fields), orient="row").to_arrow()
    write_table(sweep.path("sweep"), grid, Stamp(sweep.digest, provenance | here_and_now()))


def measure(job: Job) -> None:
    """A cell's failure is not this job's: it is passed on to the cell's own."""
    request, outcomes = job.request, dict[str, Outcomes]()
    ledgers = [
        Ledger(
            History(sweep, work.generation),
            keys=list(map(Key.of, work.blocks[job.block - 1])),
            forced=set(map(Key.of, work.forced)),
            facts=read_stamp(sweep.path("sweep")).provenance["facts"],
            search=TableSearch(sweep),
        )
        for sweep in job.study.sweeps
        if (work := request.work_of(sweep)).blocks[job.block - 1]
    ]
    BlockRunner(ledgers, job.gpus, request.command("-R", "measure")).measure()
    causes = {cause for ledger in ledgers for cause in ledger.shared.values()}
    messages = {cause: _shared_failure(cause, ledgers, request) for cause in causes}
    for ledger in ledgers:
        sweep, own = ledger.sweep, outcomes.setdefault(ledger.sweep.place, {})
        for key, outcome in ledger.outcomes.items():
            if key in ledger.shared:
                own[key.stem] = {"shared failure": messages[ledger.shared[key]]}
            elif isinstance(outcome, str):
                failure = (
                    f"{sweep.name}: cell {key} {outcome}\nMeasure it again: {request.mend(sweep, [key])}"
                )
                own[key.stem] = {"failure": failure}
            else:
                own[key.stem] = {"record": str(outcome)}
    write_text(path := job.study.folder / f"unfinished/block{job.block}.json", json.dumps(outcomes))
    for said in path.parent.glob(f"{path.stem}{SAID}*"):
        said.unlink()


def _shared_failure(cause: str, ledgers: Sequence[Ledger], request: Request) -> str:
    cells = [(own, key) for own in ledgers for key in sorted(own.shared) if own.shared[key] == cause]
    (first, key), forced = (
        cells[0],
        [str(own.sweep.cell_path(key)) for own, key in cells if key in own.forced],
    )
    names = {own.sweep.name for own, _ in cells}
    name = first.sweep.name if len(names) == 1 else first.sweep.kind.subject.name
    which = f"{len(cells)} cells were" if len(cells) > 1 else f"cell {key} was"
    patience = duration(first.sweep.settings.measure.patience_seconds)
    why = f"no quiet moment came in {patience}:" if cause == BUSY else "the start"
    said = f"{name}: {which} not measured, since {why} {first.outcomes[key]}"
    if forced:  # a plain run would leave their earlier records as they are
        return f"{said}\nMeasure again: {request.command('-f', *forced)}"
    return f"{said}\nFinished visits are kept. Run again: {request.again}"


def acceptance(job: Job) -> None:
    """Each trace is stored as it ends. A variant's failure is passed on to its own job, as a cell's is."""
    work = job.request.work_of
    variants = {sweep.name: sweep for sweep in job.study.sweeps if work(sweep).traces}
    wanted = [
        (sweep.answering, depth)
        for sweep in variants.values()
        if sweep.answering
        for depth in work(sweep).traces
    ]
    left, failures, first = {(kind.name, depth) for kind, depth in wanted}, dict[str, str](), wanted[0][0]
    try:
        with first.lease_to_trace(job.gpus) as lease:
            print(f"{job.study.name}: measuring acceptance", flush=True)
            for kind, depth, trace in first.traces(wanted, lease, job.study.logs):
                left.remove((kind.name, depth))
                if isinstance(trace, Refusal):
                    failures[kind.name] = str(trace)
                else:
                    _store(variants[kind.name], depth, trace, work(variants[kind.name]).generation)
    except MemoryError as error:
        mend = "" if first.is_acceptance_only else ". Give `acceptance`"
        failures |= {name: f"there is no memory for it ({error}){mend}" for name, _ in left}
    except Refusal as error:
        failures |= {name: str(error) for name, _ in left}
    outcomes = {
        each.place: {
            "acceptance": {"failure": f"{name}: acceptance was not measured: {failures[name]}"}
            if name in failures
            else {"record": str(trace_copy(each, each.trace_digest))}
        }
        for name, each in variants.items()
    }
    write_text(job.study.folder / "unfinished/acceptance.json", json.dumps(outcomes))


def _store(sweep: Sweep, depth: int, trace: Trace, generation: int) -> None:
    """A server's depths are added to one file."""
    rows, earlier = trace.rows, dict[str, Any]()
    if (stamp := find_stamp(sweep.path("acceptance"))) and not trace_copy(sweep, stamp.digest).exists():
        copy_file(sweep.path("acceptance"), trace_copy(sweep, stamp.digest))
    if depth and find_stamp(copy := trace_copy(sweep, sweep.trace_digest)):
        table, (_, earlier) = read_table(copy)
        others = [row for row in table.to_pylist() if row["k"] != depth]
        rows = pa.Table.from_pylist([*others, *rows.to_pylist()], rows.schema)
    provenance = {
        "subject": sweep.name,
        "basis": sweep.trace_basis,
        "settings": sweep.trace_settings,
        "setup": trace.setup or earlier.get("setup", {}),
        "conditions": trace.conditions.model_dump() if trace.conditions else earlier.get("conditions"),
        "depths": list((dict(earlier.get("depths", [])) | {depth: generation}).items()),
        "reach": trace.reach,
        "inputs": sweep.inputs,
        "identities": identities(sweep, pl.DataFrame(rows)),
        "id": secrets.token_hex(8),
    }
    write_table(
        trace_copy(sweep, sweep.trace_digest), rows, Stamp(sweep.trace_digest, provenance | here_and_now())
    )
    if trace.conditions:
        k, found = depth or sweep.max_depth, acceptance_of(sweep, pl.DataFrame(trace.rows))
        tokens = dict(found.frame.select("k", "tokens_per_step").iter_rows()).get(k)
        said = f"{tokens:.3f} tokens a step" if tokens else "every answer was too short or looped"
        print(f"{sweep.name} acceptance at k={k}: {said}, {trace.conditions.acceptance}", flush=True)
