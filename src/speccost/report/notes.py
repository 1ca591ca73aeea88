"""What a reader must know about a subject's measurements before trusting its numbers."""

import math
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from speccost.core.record import PRICED
from speccost.core.words import batch_sizes, listed
from speccost.report.evidence import Evidence
from speccost.tables.table import CostTable, read_frame
from speccost.timing.outliers import TIMES_USUAL

SUSPECT = 1.05
NONE_ACCEPTED = 1.02  # tokens a step
LAGGING = 1.15
TWO_SPEEDS = 0.15  # between the logarithms of a cell's visits, beyond what the other cells show
UNLIKE_SHARE, UNLIKE_TOKENS = 1.1, 48
c = pl.col


def _on_measurements(table: CostTable, records: Path) -> Iterator[str]:
    frame, provenance = table
    cells, servers = frame.filter(c("status").is_in(PRICED)), read_frame(records)
    if how := provenance.conditions.acceptance:
        yield f"Acceptance is {how}."
    if not provenance.instrument:
        yield f"Time only, with no joules: {provenance.meter.removeprefix('none: ')}."
    elif "alone" in provenance.meter:
        yield f"Joules are from {provenance.meter}."
    if provenance.setup.get("weights") == "random":
        yield "The weights are random, so the costs are those of the models' shapes."
    if cells["tokens_per_step"].has_nulls():
        yield "Acceptance is unknown at some depths: none was given, or the answers were too short or looped."
    drafting = cells.filter(c("k") > 0)["tokens_per_step"].drop_nulls()
    if len(drafting) and (drafting < NONE_ACCEPTED).all():
        yield "Next to none of the drafts were accepted. Check that the drafter is made for this model and context."
    # Single windows cannot see a machine that was slow for a whole one. A neighbour can.
    low, high = (pl.coalesce(f"wall_ms_{end}", "wall_ms") for end in ("low", "high"))
    if len(odd := cells.filter(low > SUSPECT * high.shift(-1).over("k"))):
        yield (
            f"Suspect: {listed(f'n={n} k={k}' for n, k in odd.select('n', 'k').rows())} cost more than a larger "
            "batch. If that is not the device's own doing, measure those batch sizes again."
        )
    if len(lagging := servers.filter(c("api_lag") > LAGGING)):
        yield (
            f"From batch size {min(lagging['n'])} the server's API process fell behind its engine, and took up to "
            f"{max(lagging['api_lag']):.1f} times as long to deliver the steps. The costs are the engine's, so "
            "clients get less until it has more CPU, --api-server-count or --stream-interval."
        )
    most, least = c("context_tokens").max().over("n"), c("context_tokens").min().over("n")
    if len(unlike := cells.filter(most > UNLIKE_SHARE * least + UNLIKE_TOKENS)):
        yield (
            f"From batch size {min(unlike['n'])} the sequences outgrew the context before they could be measured, by "
            f"more at greater depths: up to {max(unlike['context_tokens']):.0f} tokens. Raise `context` to that."
        )
    if eager := len(servers.filter(c("eager_steps") > 0)):
        yield f"{eager} cells ran steps outside the server's CUDA graphs, which is much slower."


def _on_visits(visits: pl.DataFrame) -> Iterator[str]:
    def named(cells: pl.DataFrame) -> str:
        return listed(f"n={n} k={k}" for n, k in cells.select("n", "k").unique(maintain_order=True).rows())

    if len(aside := visits.filter("is_set_aside")):
        yield (
            f"Set aside: {len(aside)} of {len(visits)} visits, which stood out and did not recur, at {named(aside)}."
        )
    cost = (c("wall_ms") / c("reference_ms").fill_null(1)).log()
    cells = (
        visits.filter(~c("is_set_aside"))
        .group_by("n", "k", maintain_order=True)
        .agg(span=cost.max() - cost.min(), high=(2 * cost > cost.max() + cost.min()).sum(), count=pl.len())
    )
    uneven, recurs = (
        cells.filter(c("span") > TWO_SPEEDS + TIMES_USUAL * c("span").median()),
        c("high").is_between(2, c("count") - 2),
    )
    if len(both := uneven.filter(recurs)):
        yield (
            f"The step has more than one speed at {named(both)}, where one visit cost "
            f"{math.exp(max(both['span'])):.2f} times what another did. Only the intervals there are wider for it."
        )
    if len(once := uneven.filter(~recurs)):
        yield (
            f"One visit stood out at {named(once)}, by a factor of up to {math.exp(max(once['span'])):.2f}, and too "
            "few others were made to rule it out. The figures there include it. Measure the cell again with -f."
        )


def notes_on(evidence: Evidence) -> list[str]:
    """Returns those on the recommended drafter. A note that holds at only some of its contexts names them."""
    choice, noted = evidence.recommendation.choice, dict[str, list[int]]()
    for kind, table in evidence.chosen:
        notes = [*table.provenance.conditions.remarks, *table.provenance.caveats]
        if not evidence.scenario.is_predicted:
            notes += _on_measurements(table, kind.folder / "records.parquet")
            notes += _on_visits(read_frame(kind.folder / "visits.parquet"))
        if not (evidence.scenario.is_predicted and evidence.scenario.load):
            unfitting = table.frame.filter(status="infeasible").group_by("reason", maintain_order=True)
            for why, widths, least in unfitting.agg("n", c("k").min()).head(3).rows():
                notes.append(
                    f"Infeasible at {batch_sizes(widths)}{f' from k={least}' if least else ''}: {why}."
                )
        for note in notes:
            noted.setdefault(note, []).append(table.context)
    notes = [
        note if len(contexts) == len(evidence.chosen) else f"At context {listed(contexts)}: {note}"
        for note, contexts in noted.items()
    ]
    if choice and choice.capacity:
        has_joules = table.provenance.instrument
        notes += [each for each in choice.capacity.left_out if has_joules or "figure for energy" not in each]
    deepest = max(table.frame["k"])
    if choice and choice.depth and deepest in choice.depths.values() and kind.subject.kind != "records":
        notes.append(f"k={deepest} is the deepest draft in the table, and a deeper one may be better still.")
    return list(dict.fromkeys(notes))
