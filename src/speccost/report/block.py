"""The answer as one block, which ends a run and opens the page."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from speccost.capacity.figures import Capacity
from speccost.core.words import counted, listed
from speccost.decision.option import Option, Scenario
from speccost.decision.recommend import Recommendation
from speccost.report.deployed import against_deployed
from speccost.report.evidence import Evidence
from speccost.report.grid import UNKNOWN, Grid, figure, gain, some
from speccost.report.notes import notes_on

OWN_FORMATS = {None: "vllm.json", "vllm": "vllm.json", "sglang": "sglang.json", "trtllm": "trtllm.yaml"}
MOST_WIDTHS, MOST_NAMED = 8, 4


class AnswerBlock(NamedTuple):
    title: str
    lines: list[str]  # what to run, and for what traffic
    grid: Grid
    closing: list[str]  # how sure that is, and what to do next
    notes: list[str]


def _column(option: Option) -> dict[str, str]:
    """Returns an option's figures under the load, by their names."""
    found = option.capacity or Capacity("cells")

    def pair(mean: float | None, p95: float | None) -> str:
        return f"{figure(mean, 3)} / {figure(p95, 3)}" if mean else UNKNOWN

    count = figure(found.gpus or (found.replicas and found.replicas.value))
    return {
        "GPUs" if option.scenario.gpus else "Replicas": f"at most {count}"
        if option.rests_on_the_edge
        else count,
        "TPOT mean / p95, ms": pair(found.ms_per_token and found.ms_per_token.value, found.p95_ms_per_token),
        "TTFT mean / p95, ms": pair(found.first_token_ms, found.p95_first_token_ms),
        "Mean batch size": figure(found.mean_width, 3),
        "kWh a million tokens": figure(
            found.kwh_per_million_tokens and found.kwh_per_million_tokens.value, 3
        ),
        "Cost a month": figure(option.monthly_cost, 3),
    }


def _figures(choice: Option, plain: Option) -> Grid:
    if choice.loaded:
        before, after = _column(plain), _column(choice)
        rows = [[name, before[name], after[name]] for name in after if after[name] != UNKNOWN]
        grid = Grid(["", "No speculation", "Recommended"], rows)
    else:
        grid = Grid.of(
            {
                "": f"TPOT at batch size {n}, ms",
                "No speculation": figure(base.metrics.get("latency"), 3),
                "Recommended": figure((own := choice.by_width[n]).metrics.get("latency"), 3),
                "k": own.k,
                "Speedup": gain(own.gain(base)),
                "Tokens per joule": gain(own.gain(base, "energy")),
            }
            for n, base in some(list(plain.by_width.items()), MOST_WIDTHS)
        )
    return grid if choice.depth else Grid(grid.heads[:2], [row[:2] for row in grid.rows])


def _how_sure(choice: Option, plain: Option) -> Iterator[str]:
    count, gpus = choice.capacity and choice.capacity.replicas, choice.scenario.gpus
    if count and count.low and not choice.rests_on_the_edge:
        likely = f"How sure: {counted(count.value * (gpus or 1), 'GPU' if gpus else 'replica')} is likely"
        if not count.high:
            yield f"{likely}, but at the slow end of the intervals no count meets the TPOT limit."
        elif count.high > count.value:
            yield f"{likely}, and {count.high * (gpus or 1):,} is the worst case."
        else:
            yield f"{likely}, and holds in the worst case."
    if plain.ruled_out:
        yield f"Without speculation: {plain.ruled_out}"


def _break_even(choice: Option, evidence: Evidence) -> str:
    """Where drafts are kept often enough and are still not recommended, it says why not."""
    assert choice.break_even
    n, k, needed, length = choice.break_even
    own = (each for each in evidence.recommendation.options if each.draft == choice.draft)
    if not choice.depth and needed < length:
        rival = next(each for each in own if each.depth == k)
        return f"Why not {rival}? {rival.ruled_out}"
    depth = f"{choice.draft_name} at k={k}" if choice.draft_name and not choice.depth else f"k={k}"
    if needed > k + 1:
        return f"At batch size {n}, a step of {depth} costs {needed:.2f} plain ones, so no acceptance makes it pay."
    source = "What you gave implies" if evidence.study.kinds[0].given_acceptance else "The measured one is"
    return (
        f"At batch size {n}, {depth} pays at an acceptance length above {needed:.2f}. {source} {length:.2f}."
    )


def _next(scenario: Scenario, folder: Path) -> str:
    names = "serve.sh", OWN_FORMATS.get(scenario.server, "README.md")
    file = next((folder / name for name in names if (folder / name).exists()), folder / "README.md")
    measuring = f". To measure it first: speccost --configfile {folder / 'measure.yaml'}"
    return f"Next: {file}{measuring if scenario.is_predicted else ''}"


def block_of(found: Recommendation, evidence: Evidence) -> AnswerBlock:
    """`evidence` is that of the recommended subject."""
    choice, scenario = found.choice, found.plain.scenario
    marks = {
        "inconclusive": found.doubts,
        "predicted, not measured": scenario.is_predicted,
        "simulated from measured steps": found.plain.capacity and not scenario.is_predicted,
    }
    basis = "; ".join(mark for mark, applies in marks.items() if applies)
    subject = f" That is subject {found.name}." if found.by_subject and choice else ""
    closing, grid = found.doubts[:MOST_NAMED], Grid([], [])
    if choice:
        grid = _figures(choice, found.plain)
        closing += [*against_deployed(evidence.recommendation), *_how_sure(choice, found.plain)]
        if found.close:
            closing.append(
                f"Close call: it is not clearly better than {listed(found.close, 'or', MOST_NAMED)}."
            )
        # Where no speculation wins only for now, the doubts have said how near a depth comes.
        if choice.break_even and (
            choice.depth or not evidence.recommendation.doubts or choice.break_even.share >= 1
        ):
            closing.append(_break_even(choice, evidence))
        closing.append(_next(scenario, evidence.study.folder / "export"))
    elif not closing:
        reasons = {each.ruled_out: each for each in reversed(evidence.recommendation.options)}
        closing = [f"With {each}: {why}" for why, each in reversed(reasons.items())][:MOST_NAMED]
    lines, notes = [found.headline + subject, *scenario.conditions], [*found.remarks, *notes_on(evidence)]
    return AnswerBlock("Recommendation" + (f" ({basis})" if basis else ""), lines, grid, closing, notes)
