"""The answer as one block, which ends a run and opens the page."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from speccost.capacity.figures import Capacity
from speccost.core.words import counted, listed
from speccost.decision.option import BreakEven, Option, Scenario
from speccost.decision.recommend import Recommendation
from speccost.report.evidence import Evidence
from speccost.report.grid import UNKNOWN, Grid, figure, gain, some
from speccost.report.notes import notes_on

HOURS_A_MONTH = 730
OWN_FORMATS = {None: "vllm.json", "vllm": "vllm.json", "sglang": "sglang.json", "trtllm": "trtllm.yaml"}
MOST_WIDTHS, MOST_CLOSE, MOST_DOUBTS = 8, 3, 4


class AnswerBlock(NamedTuple):
    title: str
    lines: list[str]  # what to run, and for what traffic
    grid: Grid
    closing: list[str]  # how sure that is, and what to do next
    notes: list[str]


def size_of(option: Option, replicas: float) -> str:
    gpus = option.scenario.gpus
    return counted(replicas * gpus, "GPU") if gpus else counted(replicas, "replica")


def monthly_cost(option: Option) -> float | None:
    scenario = option.scenario
    is_known = scenario.gpus is not None and option.capacity and option.capacity.replicas
    return option.replicas * scenario.replica_price(True) * HOURS_A_MONTH or None if is_known else None


def _under_load(options: list[Option]) -> list[list[str]]:
    def row(name: str, figures: Callable[[Option, Capacity], list[float | None]]) -> list[str]:
        found = [
            figures(each, each.capacity) if each.capacity and each.capacity.replicas else []
            for each in options
        ]
        return [
            name,
            *(" / ".join(figure(each, 3) for each in own) if any(own) else UNKNOWN for own in found),
        ]

    count = row("GPUs" if options[0].scenario.gpus else "Replicas", lambda own, at: [at.gpus or own.replicas])
    count[1:] = [
        f"at most {text}" if each.rests_on_the_edge else text
        for text, each in zip(count[1:], options, strict=True)
    ]
    rows = [
        count,
        row(
            "TPOT mean / p95, ms",
            lambda _, at: [at.ms_per_token and at.ms_per_token.value, at.p95_ms_per_token],
        ),
        row("TTFT mean / p95, ms", lambda _, at: [at.first_token_ms, at.p95_first_token_ms]),
        row("Mean batch size", lambda _, at: [at.mean_width]),
        row(
            "kWh a million tokens",
            lambda _, at: [at.kwh_per_million_tokens and at.kwh_per_million_tokens.value],
        ),
        row("Cost a month", lambda own, _: [monthly_cost(own)]),
    ]
    return [each for each in rows if set(each[1:]) != {UNKNOWN}]


def _figures(choice: Option, plain: Option) -> Grid:
    if choice.loaded:
        options = [plain, choice] if choice.depth else [plain]
        return Grid(["", "No speculation", "Recommended"][: 1 + len(options)], _under_load(options))
    rows = []
    for n in some(list(plain.by_width), MOST_WIDTHS):
        own, base = choice.by_width[n], plain.by_width[n]
        drafting = [
            figure(own.metrics.get("latency"), 3),
            str(own.k),
            gain(own.gain(base)),
            gain(own.gain(base, "energy")),
        ]
        rows.append([f"TPOT at batch size {n}, ms", figure(base.metrics.get("latency"), 3), *drafting])
    grid = Grid(
        ["", "No speculation", "Recommended", "k", "Speedup", "Tokens per joule"], rows
    ).without_empty_columns()
    return grid if choice.depth else Grid(grid.heads[:2], [row[:2] for row in grid.rows])


def _how_sure(choice: Option, plain: Option) -> list[str]:
    if not (choice.capacity and (count := choice.capacity.replicas)):
        return []
    likely = f"How sure: {size_of(choice, count.value)} is likely"
    said = (
        [f"{likely}, but at the slow end of the intervals no count meets the TPOT limit."]
        if count.low
        else []
    )
    if count.high:
        worst = size_of(choice, count.high).split()[0]
        said = [
            f"{likely}, and {worst} is the worst case."
            if count.high > count.value
            else f"{likely}, also in the worst case."
        ]
    if plain.ruled_out:
        said.append(f"Without speculation: {plain.ruled_out}")
    return [] if choice.rests_on_the_edge else said


def _break_even(point: BreakEven, is_given: bool) -> str:
    n, k, needed, length = point
    if needed > k + 1:
        return f"At batch size {n}, a step at k={k} costs {needed:.2f} plain ones, so no acceptance makes it pay."
    source = "You gave" if is_given else "It measured"
    return f"At batch size {n}, k={k} pays at an acceptance length above {needed:.2f}. {source} {length:.2f}."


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
    closing, grid = found.doubts[:MOST_DOUBTS], Grid([], [])
    if choice:
        close = listed(found.close, "or", MOST_CLOSE + 1) if found.close else None
        closing += _how_sure(choice, found.plain)
        closing += [f"Close call: it is not clearly better than {close}."] if close else []
        closing += (
            [_break_even(choice.break_even, bool(evidence.study.kinds[0].given_acceptance))]
            if choice.break_even
            else []
        )
        closing, grid = (
            [*closing, _next(scenario, evidence.study.folder / "export")],
            _figures(choice, found.plain),
        )
    elif not closing:
        reasons = {each.ruled_out: each for each in reversed(evidence.recommendation.options)}
        closing = [f"With {each}: {why}" for why, each in reversed(reasons.items())][:MOST_DOUBTS]
    lines, notes = [found.headline + subject, *scenario.conditions], [*found.remarks, *notes_on(evidence)]
    return AnswerBlock("Recommendation" + (f" ({basis})" if basis else ""), lines, grid, closing, notes)
