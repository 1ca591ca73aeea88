"""The stage from the traces of acceptance alone to its tables, and what such a run ends with."""

from collections.abc import Iterable, Sequence
from datetime import datetime

import polars as pl

from speccost.core.errors import Refusal
from speccost.core.store import read_stamp
from speccost.measuring.acceptance_only import AcceptanceStudy, acceptance_studies, why_unmeasurable
from speccost.measuring.study import Study
from speccost.report.acceptance import print_acceptance
from speccost.steps.acceptance_only import is_stale
from speccost.steps.build import Outputs
from speccost.steps.request import Request
from speccost.steps.stages import ACCEPTANCE, Task
from speccost.tables.acceptance import counts_of
from speccost.tables.breakdown import Breakdown
from speccost.tables.table import labelled, read_frame


def acceptance_tables(study: AcceptanceStudy, request: Request) -> Outputs:
    parts, variants = [], []
    for sweep in study.variants:
        traced = dict(read_stamp(sweep.path("acceptance")).provenance)
        counts = counts_of(read_frame(sweep.path("acceptance")), sweep.max_depth)
        found = Breakdown.of(counts, sweep.shown_depths, dict(traced.pop("identities")))
        if found.by_depth["tokens_per_step"].is_null().all():
            raise Refusal(
                f"{sweep.name}: no step was counted. Every answer was too short or looped, "
                f"or the server refused every depth, as its logs in {study.logs} would show"
            )
        context, draft = sweep.answering.given_context, sweep.kind.drafter
        parts.append([labelled(frame, context, draft) for frame in found])
        variants.append({"draft": draft, "context": context, "trace": traced})
    files = dict(zip(ACCEPTANCE.outputs, map(pl.concat, zip(*parts, strict=True)), strict=True))
    return Outputs(files, {"subject": study.name, "variants": variants})


def print_tables(studies: Iterable[AcceptanceStudy], request: Request) -> None:
    """Prints the figures of the subjects whose tables are there."""
    for study in studies:
        paths = Task(ACCEPTANCE, study).outputs
        if not all(path.exists() for path in paths):
            continue
        traces = [each["trace"] for each in read_stamp(paths[0]).provenance["variants"]]
        oldest, notes = min(each["time"] for each in traces), []
        if datetime.fromisoformat(oldest).timestamp() < int(request.since):
            again = request.command("acceptance_only", "-f")
            notes.append(f"This uses acceptance that was stored on {oldest}. To measure it again: {again}")
        print_acceptance(study, Breakdown(*map(read_frame, paths)), traces, notes)


def show_acceptance(studies: Sequence[Study], request: Request) -> None:
    """Ends a run of acceptance alone, also one that had nothing to make."""
    measured = acceptance_studies(*studies)
    if stale := next(filter(is_stale, measured), None):
        raise Refusal(f"a file of {stale.name} changed during the run. Run again: {request.again}")
    print_tables(measured, request)
    for reason in filter(None, map(why_unmeasurable, studies)):
        print(f"\nNot measured: {reason}.")
