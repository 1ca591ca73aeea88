"""Says which cells could still change a width's answer: those that a visit may show to beat its best depth.

A measured depth may do so at the best end of its interval. A depth that is not measured yet may at its best case. That
verifies as cheaply as the cheaper of the last two depths, pays for each further draft what the last one cost, draws the
least power seen, and gains from each further draft as much as the average draft so far, unless its tokens are known.
It is at the low end of their intervals. A device that gets cheaper with depth can beat this.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from speccost.config.settings import Plan
from speccost.core.errors import REFUSED_DEPTH
from speccost.core.record import Key, OpenQuestion
from speccost.planning.decisions import Candidate, Reason, step_for
from speccost.planning.measured import MeasuredModel
from speccost.planning.planner import Decision, Planner
from speccost.planning.surface import Step
from speccost.tables.cost import without_drift

Between = Mapping[tuple[int, int], float]  # the noise of one depth's tokens against another's


def _decide(table: pl.DataFrame, planner: Planner, between: Between) -> Decision:
    """Takes the rows of one width."""
    n, model, candidates = table["n"][0], MeasuredModel("", table), []
    for k in sorted({0, *table["k"]}):
        against = {sum(pair) - k: noise for pair, noise in between.items() if k and k in pair}
        candidates.append(
            replace(Candidate.of(n, k, step_for(model, {0: 1}, n, k)), token_noise_against=against)
        )
    return planner.decide(n, candidates)


def open_questions(
    table: pl.DataFrame, between: Between, settings: Plan, precision: float
) -> list[OpenQuestion]:
    """Leaves out those that visits cannot settle: the timing is within `precision`, or acceptance is far less sure."""
    planner, found = Planner(settings), []
    for rows in table.partition_by("n"):
        decision = _decide(rows, planner, between)
        if not (choice := decision.after):
            continue
        hopeful = planner.hopeful(decision.candidates[1:], choice, decision.before)
        hopeful = [each for each in hopeful if each[0].step_noise > max(precision, each[0].token_noise / 2)]
        # One depth that gains settles the verdict, where all must lose to settle it the other way.
        if not choice.k and (gaining := [each for each in hopeful if 1 - each[0].ratio >= settings.min_gain]):
            hopeful = [min(gaining, key=lambda each: math.log(each[0].ratio) / each[0].noise)]
        for contest, rival in hopeful:
            keys = [Key(decision.n, k, 1) for k in (rival.k, choice.k) if k]
            found.append(OpenQuestion(keys, not choice.k, contest.possible_gain))
    return found


def reason_to_skip(
    shallower: pl.DataFrame, depth: int, tokens: float | None, settings: Plan
) -> Reason | None:
    """`shallower` is the cost table of depths 0 to `depth` - 1 at one width."""
    rows, planner = without_drift(shallower).sort("k").to_dicts(), Planner(settings)
    measured = [row for row in rows if row["status"] == "measured"]
    if any(row["status"] == "infeasible" and not row["reason"].startswith(REFUSED_DEPTH) for row in rows):
        return Reason.NOT_CONTIGUOUS
    if settings.budget is not None and len(measured) - 1 >= settings.budget:
        return Reason.BUDGET_EXHAUSTED
    decision = _decide(shallower, planner, {})
    last, recent = measured[-1], measured[-2:]
    if decision.after is None or last["k"] == 0:
        return None
    more = depth - last["k"]
    if any(row["draft_ms"] is None for row in recent):
        wall_ms = min(row["wall_ms"] for row in recent)
    else:
        # The first draft also pays for catching up, so it says nothing of the next one's cost.
        each = (
            (last["draft_ms"] - recent[0]["draft_ms"]) / (last["k"] - recent[0]["k"]) if recent[0]["k"] else 0
        )
        each = min(max(each, 0), last["draft_ms"] / last["k"])
        wall_ms = min(row["verify_ms"] for row in recent) + last["draft_ms"] + more * each
    wall_ms *= min(
        ((row["cost_ratio_low"] or row["cost_ratio"]) / row["cost_ratio"] for row in recent), default=1
    )
    if tokens is None and (known := last["tokens_per_step_high"] or last["tokens_per_step"]):
        tokens = min(known + more * (known - 1) / last["k"], depth + 1)

    watts = min((row["step_j"] / row["wall_ms"] for row in recent if row["step_j"]), default=None)
    gib = min((row["peak_memory_mib"] / 1024 for row in recent if row["peak_memory_mib"]), default=None)
    best_case = Candidate.of(
        decision.n, depth, Step(wall_ms, tokens, watts and watts * wall_ms, p95_ms=wall_ms, memory_gib=gib)
    )
    if planner.lacking(best_case):
        return None
    reason, _ = planner.judge(best_case, decision.after, decision.before)
    return None if reason == Reason.COMMITTED else Reason.SUBSUMED
