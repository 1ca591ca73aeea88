"""The stage that sets the subjects side by side, and the answer that a run ends with."""

from collections.abc import Sequence
from dataclasses import replace

from speccost.core.errors import Refusal
from speccost.core.words import listed
from speccost.decision.backends import best_by_width
from speccost.decision.recommend import Recommendation
from speccost.measuring.history import History
from speccost.measuring.study import Study
from speccost.report import terminal
from speccost.report.evidence import evidence_of
from speccost.steps.build import Outputs, retire
from speccost.steps.plan import answer_files, recommendation_for
from speccost.steps.request import Request
from speccost.steps.stages import Summary, confirmation


def _recommendation(summary: Summary) -> Recommendation:
    found = recommendation_for(summary.studies)
    if summary.absent:
        doubt = f"No table for {listed(summary.absent)}, which may be better. The run's output says why."
        return replace(found, doubts=[doubt, *found.doubts])
    return found


def report(summary: Summary, request: Request) -> Outputs:
    from speccost.report.page import render  # brings in Matplotlib

    found, settings = _recommendation(summary), summary.studies[0].settings.plan
    subjects = evidence_of(found, summary.studies, confirmation)
    backends = best_by_width(((each.scenario, each.frame("plan")) for each in subjects), settings)
    files = answer_files(found) | {"backends.parquet": backends, "report.html": render(found, subjects)}
    return Outputs(files, {"plan": settings.model_dump()})


def print_answer(summary: Summary) -> None:
    found = _recommendation(summary)
    terminal.print_answer(found, evidence_of(found, summary.studies, confirmation))


def show(studies: Sequence[Study], request: Request) -> None:
    """Ends a run of Snakemake, also one that had nothing to make."""
    histories = {study: list(map(History, study.sweeps)) for study in studies}
    complete = (summary := Summary.of(studies, request.complete)).studies
    unsettled = {path for study in complete for history in histories[study] for path in history.unsettled()}
    if complete and (stale := retire(complete, summary, unsettled)):
        raise Refusal(
            f"{stale[0].outputs[0]} did not match its cells, and was moved aside. Run again: {request.command()}"
        )
    for study in studies:
        if waiting := sorted({key.k for history in histories[study] for key in history.waiting()}):
            print(
                f"\n{study.name}: no table yet. Restart the server at each of depths {listed(waiting)}, "
                "set `depth` to match, and run again."
            )
    if complete:
        print_answer(summary)
