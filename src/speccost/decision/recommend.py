"""The one decision: which of the priced options to deploy. Nothing after it changes the choice.

An option that speculates is in the running only if it clearly beats no speculation: it needs fewer replicas even
at the low end of its speedup, or it needs no more and passes `Planner.judge`. With no load, a fixed depth must
pass at every width. The first in rank wins, but a simpler policy of its drafter takes its place unless it loses
`min_gain`. The subjects' winners are then ranked in the same way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from speccost.config.settings import Plan
from speccost.core.words import batch_sizes, listed
from speccost.decision.option import OFF, SCHEDULE, Option
from speccost.decision.ranking import Entry, Rank, is_priced, ranks
from speccost.planning.decisions import METRICS, Candidate, Reason, Verdict
from speccost.planning.planner import Planner

PLAIN = Candidate(0, None, dict.fromkeys(METRICS, 1.0))  # what `Option.against_off` is a multiple of
MOST_WIDER = 16  # times the widest measured, up to which widths are asked for


@dataclass(frozen=True)
class Recommendation:
    choice: Option | None  # None where nothing serves the traffic
    plain: Option  # the same subject without speculation
    options: list[Option]  # the best first
    doubts: list[str]  # why the verdict is inconclusive, and what would settle it
    close: list[str] = field(default_factory=list)  # the options that cannot be told from the choice
    remarks: list[str] = field(default_factory=list)
    by_subject: list["Recommendation"] = field(
        default_factory=list
    )  # the best first, where there are several

    @property
    def verdict(self) -> Verdict:
        if self.doubts:
            return Verdict.INCONCLUSIVE
        if not self.choice:
            return Verdict.INFEASIBLE
        return Verdict.OFF if self.choice.policy == OFF else Verdict.SPECULATE

    @property
    def headline(self) -> str:
        scenario = self.plain.scenario
        if not self.choice:
            what = "No option is known to serve" if self.doubts else "No option can serve"
            return f"{what} this {'load' if scenario.load else 'traffic'}."
        form = "" if scenario.quantization in (None, "none") else f" in {str(scenario.quantization).upper()}"
        verb = "For now, run" if self.doubts else "Run"
        return f"{verb} {scenario.model}{form} on {scenario.device}, with {self.choice}."


def recommend(options: Sequence[Option], settings: Plan) -> Recommendation:
    """Takes the options of one subject or of several, in the order in which `options_of` lists them."""
    parts = [
        _for_subject(list(own), Planner(settings))
        for _, own in groupby(options, lambda each: each.scenario.name)
    ]
    return _among_subjects(parts, settings) if len(parts) > 1 else parts[0]


def _ranked(pairs: Sequence[tuple[Option, Option]], settings: Plan) -> list[tuple[Rank, Option]]:
    """Takes each option with its subject's `off`. With no load they are compared at the widths that all have."""
    widths = set.intersection(*(set(option.by_width) for option, _ in pairs))
    is_sized = any(option.loaded for option, _ in pairs)

    def metrics(option: Option) -> dict[str, float]:
        if option.loaded and option.capacity and option.capacity.exact_replicas:
            return option.loaded.metrics | {"replicas": option.capacity.exact_replicas}
        return {"replicas": math.inf} if is_sized else option.over(widths).metrics

    found = ranks([Entry(own.scenario, metrics(own), metrics(off)) for own, off in pairs], settings.objective)
    return sorted(zip(found, (option for option, _ in pairs), strict=True), key=lambda pair: pair[0][:2])


def _shortfall(option: Option, off: Option, planner: Planner) -> str | None:
    """Returns why an option is not clearly better than no speculation, or None if it is."""
    if option.loaded and option.against_off and option.capacity:
        if option.replicas > off.replicas:
            return "It needs more replicas than no speculation."
        # A count that rests on the measured widths may be far too high, so a saving against it proves nothing.
        is_bounded = off.capacity and off.capacity.limited_by != "widths"
        is_needed = (
            off.replicas == math.inf or (option.capacity.replicas_at_least_gain or math.inf) < off.replicas
        )
        reason, detail = planner.judge(option.against_off, PLAIN, PLAIN)
        is_tolerable = planner.settings.tolerance.keys() <= option.against_off.metrics.keys()
        if is_bounded and is_needed and is_tolerable and reason == Reason.NO_IMPROVEMENT:
            return None
        return None if reason == Reason.COMMITTED else f"Under this load: {detail}."
    if option.policy == SCHEDULE:
        contest = planner.contest(option.over(option.by_width), plain := off.over(option.by_width), plain)
        return None if contest.is_clear_gain else "It loses as much in its tier of 0 as it gains elsewhere."
    for n, plain in off.by_width.items():
        reason, detail = planner.judge(option.by_width[n], plain, plain)
        if reason != Reason.COMMITTED:
            return f"At batch size {n}: {detail}."
    return None


def _for_subject(options: list[Option], planner: Planner) -> Recommendation:
    offs, settings = {each.draft: each for each in options if each.policy == OFF}, planner.settings
    first = next((each for each in offs.values() if not each.ruled_out), options[0])
    runnable = [each for each in options if each.policy != OFF and not each.ruled_out]
    judged = [
        replace(each, ruled_out=each.ruled_out or _shortfall(each, offs[each.draft], planner))
        for each in options
        if each.policy != OFF
    ]
    running = [each for each in (*judged, first) if not each.ruled_out]
    beaten = [each for each in (first, *judged) if each.ruled_out]
    if not running:
        unmeasured = [
            each.ruled_out for each in beaten if each.capacity and each.capacity.limited_by == "cells"
        ]
        return Recommendation(None, first, beaten, list(dict.fromkeys(filter(None, unmeasured))))
    ranked = _ranked([(each, offs[each.draft]) for each in running], settings)
    rank, choice = next((pair for pair in ranked if pair[1].policy != OFF), ranked[0])
    good = [
        each
        for own, each in ranked
        if own.spend == rank.spend and own.score * (1 - settings.min_gain) <= rank.score
    ]
    choice = next(each for each in running if each.draft == choice.draft and each in good)
    order, off = [choice, *(each for _, each in ranked if each is not choice), *beaten], offs[choice.draft]
    doubts, remarks = [*choice.doubts, *_edge_doubts(choice, [first, *runnable])], []
    if choice.policy == OFF:
        doubts += _doubts_about_off(list(offs.values()), runnable, judged, planner)
    elif not choice.loaded:
        remarks = [*off.unsettled, *_given_up(choice, off, judged)]
    elif off.replicas == math.inf and choice.capacity and not choice.capacity.replicas_at_least_gain:
        doubts.append("At the low end of its speedup, this option too misses the TPOT limit.")
    close = _close_calls(choice, offs, runnable, planner) if choice.policy != OFF else []
    return Recommendation(choice, off, order, list(dict.fromkeys(doubts)), close, remarks)


def _edge_doubts(choice: Option, options: Sequence[Option]) -> list[str]:
    """Names the widths to add, if wider batches could make some option cheaper than the choice."""
    priced = is_priced([each.scenario for each in (choice, *options)])
    spend, doubts = choice.replicas * choice.scenario.replica_price(priced), []
    edged = [
        each for each in options if each.rests_on_the_edge and each.scenario.replica_price(priced) < spend
    ]
    for name, own in groupby(edged, lambda each: each.scenario.name):
        sized = [each.capacity for each in own if each.capacity]
        widest, needed = sized[0].widest_known or 1, max(each.needed_width or 0 for each in sized)
        needed = min(max(needed, widest + 1), MOST_WIDER * widest)
        wider = sorted(
            {min(1 << power, needed) for power in range(widest.bit_length(), needed.bit_length() + 1)}
        )
        whose = "" if name == choice.scenario.name else f" of {name}"
        doubts.append(
            f"This load needs larger batches than {widest}, the largest that was measured, so the counts{whose} are "
            f"only upper bounds. Add {listed(wider)} to `widths`."
        )
    return doubts


def _doubts_about_off(
    offs: Sequence[Option], runnable: Sequence[Option], judged: Sequence[Option], planner: Planner
) -> list[str]:
    """Says why speculation may pay after all."""
    if offs[0].loaded:
        sized = [each for each in runnable if each.against_off]
        doubt = (
            planner.doubt([each.against_off for each in sized if each.against_off], PLAIN) if sized else None
        )
        doubts = [f"Under this load, {doubt}."] if doubt else []
        if fewer := [each for each in sized if each.replicas < offs[0].replicas and not doubt]:
            doubts.append(
                f"{name_of(fewer[0])} may need fewer replicas, but that is within the noise. Raise repeats."
            )
        # With no depth sized, the plan for each width knows why.
        return doubts if sized else [each for off in offs for each in off.unsettled]
    doubts = [each for off in offs for each in off.unsettled]
    for each in (each for each in judged if each.policy == SCHEDULE):
        paying = batch_sizes(n for n, k in each.depths.items() if k)
        doubts.append(
            f"Speculation pays at {paying}, but no one depth pays at every batch size. {each.ruled_out} Give a "
            "`load`, or keep only the batch sizes that you serve in `widths`."
        )
    return doubts


def _given_up(choice: Option, off: Option, judged: Sequence[Option]) -> list[str]:
    """Says what a schedule that the server cannot run would have gained."""
    for schedule in (each for each in judged if each.policy == SCHEDULE and each.draft == choice.draft):
        better = [
            f"{theirs.value:.2f}x with k={schedule.depths[n]} at batch size {n}, not {ours.value:.2f}x"
            for n, plain in off.by_width.items()
            if (ours := choice.by_width[n].gain(plain))
            and (theirs := schedule.by_width[n].gain(plain))
            and theirs.value > ours.value
        ]
        if better and schedule.ruled_out:
            return [f"{schedule.ruled_out} A schedule would give {listed(better, most=3)}."]
    return []


def name_of(option: Option, beside: Option | None = None) -> str:
    """Names the drafter too, unless it is that of the option beside it."""
    policy = "a schedule" if option.policy == SCHEDULE else option.policy
    is_plain = not option.draft_name or (beside and beside.draft == option.draft)
    return policy if is_plain else f"{option.draft_name} at {policy}"


def _close_calls(
    choice: Option, offs: dict[str | None, Option], rivals: Sequence[Option], planner: Planner
) -> list[str]:
    """Names the rivals that the choice does not clearly beat, with the closest first."""
    found, most = [], (choice.capacity and choice.capacity.replicas_at_least_gain) or choice.replicas
    for rival in (each for each in rivals if each.replicas <= most):
        is_alike, off = rival.draft == choice.draft, offs[choice.draft]
        if choice.against_off and rival.against_off:
            pairs = {"": (choice.against_off, rival.against_off, PLAIN)}
        elif rival.policy == SCHEDULE and is_alike:
            continue
        else:
            widths = [n for n, k in choice.depths.items() if k and n in rival.by_width]
            pairs = {
                f" at batch size {n}": (choice.by_width[n], rival.by_width[n], off.by_width[n])
                for n in widths
            }
        calls = []
        for where, (ours, theirs, plain) in pairs.items():
            if theirs.gap or not theirs.k or planner.lacking(theirs) or (is_alike and theirs.k == ours.k):
                continue
            contest = planner.contest(
                ours if is_alike else replace(ours, token_noise_against={}), theirs, plain
            )
            if contest.noise and not contest.is_clear_gain and not planner.lacking(ours):
                gains = [1 / planner.contest(each, plain, plain).ratio for each in (theirs, ours)]
                calls.append(
                    (
                        contest.ratio,
                        f"{name_of(rival, choice)}{where} ({gains[0]:.2f}x against {gains[1]:.2f}x)",
                    )
                )
        found += [max(calls)] if calls else []
    return [text for _, text in sorted(found, reverse=True)]


def _traffic_of(part: Recommendation) -> tuple[object, ...]:
    """Returns what must be the same in two subjects, for them to be ranked against each other."""
    scenario = part.plain.scenario
    if not (load := scenario.load):
        return scenario.context, scenario.sampling, scenario.prompts, min(part.plain.by_width, default=1)
    return load.model_copy(update={"gpu_hour_price": None}), None if load.input_tokens else scenario.prompts


def _among_subjects(parts: list[Recommendation], settings: Plan) -> Recommendation:
    """Ranks the largest group of subjects that have the same traffic. The others follow, unranked."""
    groups: dict[object, list[Recommendation]] = {}
    for part in parts:
        groups.setdefault(_traffic_of(part), []).append(part)
    group = max(groups.values(), key=lambda own: sum(bool(each.choice) for each in own))
    served = {part.plain.scenario.name: part for part in group if part.choice}
    pairs = [(part.choice, part.plain) for part in served.values() if part.choice]
    ranked = _ranked(pairs, settings) if pairs else []
    order = [served[option.scenario.name] for _, option in ranked]
    order += [part for part in parts if part.plain.scenario.name not in served]
    best, members = order[0], {part.plain.scenario.name for part in group}
    remarks, doubts, close = [*best.remarks], [*best.doubts], [*best.close]
    if unlike := [part.plain.scenario.name for part in parts if part.plain.scenario.name not in members]:
        remarks.append(
            f"The load, context, sampling or prompts differ, so this does not rank {listed(unlike)}."
        )
    for part in (each for each in order[1:] if each.plain.scenario.name in members):
        if part.plain.capacity and part.plain.capacity.limited_by == "cells":
            doubts.append(
                f"{part.plain.scenario.name} could not be sized, and may be cheaper. {part.plain.capacity.note}"
            )
    if choice := best.choice:
        rivals = [each for part in order[1 : len(ranked)] for each in part.options]
        doubts += _edge_doubts(choice, rivals)
        close += [each.scenario.name for _, each in ranked[1:] if _is_close(choice, each)]
        remarks += _unfair([each for _, each in ranked])
    # Each subject's own choice comes before the options that any of them beat.
    options = [part.options[0] for part in order] + [each for part in order for each in part.options[1:]]
    options.sort(key=lambda each: bool(each.ruled_out))
    return Recommendation(best.choice, best.plain, options, doubts, close, remarks, order)


def _is_close(choice: Option, rival: Option) -> bool:
    """Says whether a rival subject costs no more than the choice, at the good end of its own interval."""
    priced, count = is_priced([choice.scenario, rival.scenario]), rival.capacity and rival.capacity.replicas
    if not count:
        return False
    least = (count.low or count.value) * rival.scenario.replica_price(priced)
    return least <= choice.replicas * choice.scenario.replica_price(priced)


def _unfair(options: Sequence[Option]) -> list[str]:
    """Says what the ranking of these subjects leaves out."""
    scenarios, remarks = [each.scenario for each in options], []
    if len({each.hardware for each in scenarios}) > 1 and not is_priced(scenarios):
        remarks.append(
            "The ranking counts every GPU alike. To rank by cost, give each load a gpu_hour_price."
        )
    if len({(each.model, each.quantization) for each in scenarios}) > 1:
        remarks.append(
            "The subjects differ in model or format, and the quality of their answers is not compared."
        )
    return remarks
