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
from speccost.core.words import listed
from speccost.decision import doubts as explain
from speccost.decision.option import OFF, PLAIN, SCHEDULE, Option
from speccost.decision.ranking import Entry, Rank, ranks
from speccost.planning.decisions import Reason, Verdict
from speccost.planning.planner import Planner


@dataclass(frozen=True)
class Recommendation:
    choice: Option | None  # None where nothing serves the traffic
    plain: Option  # the same subject without speculation
    options: list[Option]  # the best first
    doubts: list[str] = field(default_factory=list)  # why it is inconclusive, and what would settle it
    close: list[str] = field(default_factory=list)  # the options that cannot be told from the choice
    remarks: list[str] = field(default_factory=list)
    by_subject: list["Recommendation"] = field(
        default_factory=list
    )  # the best first, where there are several

    @property
    def name(self) -> str:
        return self.plain.scenario.name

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
        return {"replicas": math.inf} if is_sized or not widths else option.over(widths).metrics

    found = ranks([Entry(own.scenario, metrics(own), metrics(off)) for own, off in pairs], settings.objective)
    return sorted(zip(found, (option for option, _ in pairs), strict=True), key=lambda pair: pair[0][:2])


def _shortfall(option: Option, off: Option, fewest: float, planner: Planner) -> str | None:
    """Returns why an option is not clearly better than no speculation, which needs `fewest` replicas."""
    if option.loaded and option.against_off and option.capacity:
        if option.replicas > fewest:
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
        return None if reason == Reason.COMMITTED else f"Under this load, {detail}."
    if option.policy == SCHEDULE:
        contest = planner.contest(option.over(option.by_width), plain := off.over(option.by_width), plain)
        return (
            None
            if contest.is_clear_gain
            else "A schedule may lose as much at k=0, where it keeps the drafter loaded, as it gains elsewhere."
        )
    for n, plain in off.by_width.items():
        reason, detail = planner.judge(option.by_width[n], plain, plain)
        if reason != Reason.COMMITTED:
            return f"At batch size {n}, {detail}."
    return None


def _for_subject(options: list[Option], planner: Planner) -> Recommendation:
    offs = {each.draft: each for each in options if each.policy == OFF}
    # No speculation is shown beside the drafter that comes nearest to paying.
    first = min(
        offs.values(),
        key=lambda own: (
            bool(own.ruled_out),
            own.replicas,
            own.break_even.share if own.break_even else math.inf,
        ),
    )
    judged = [
        replace(each, ruled_out=each.ruled_out or _shortfall(each, offs[each.draft], first.replicas, planner))
        for each in options
        if each.policy != OFF
    ]
    running = [each for each in judged if not each.ruled_out] or ([] if first.ruled_out else [first])
    if not running:
        unknown = [
            each.ruled_out
            for each in (first, *judged)
            if (each.capacity and each.capacity.limited_by == "cells")
            or (each.against_off and planner.lacking(each.against_off))
        ]
        return Recommendation(None, first, [first, *judged], list(dict.fromkeys(filter(None, unknown))))
    ranked = _ranked([(each, offs[each.draft]) for each in running], planner.settings)
    (rank, best), slack = ranked[0], 1 - planner.settings.min_gain
    good = [each for own, each in ranked if own.spend == rank.spend and own.score * slack <= rank.score]
    choice = next(each for each in running if each.draft == best.draft and each in good)
    order = [choice, *(each for _, each in ranked), first, *judged]
    found = Recommendation(choice, offs[choice.draft], list({id(each): each for each in order}.values()))
    _explain(found, choice, options, planner)
    return found


def _explain(found: Recommendation, choice: Option, options: Sequence[Option], planner: Planner) -> None:
    """What is left open makes no speculation inconclusive. Beside a clear gain it is only a remark."""
    off, rivals = found.plain, [each for each in options if each.depth and not each.ruled_out]
    found.doubts.extend([*choice.doubts, *explain.on_the_edge(choice, [off, *rivals])])
    left_open = found.remarks if choice.depth else found.doubts
    if not any(each.loaded for each in rivals):
        own = [each for each in options if each.draft == choice.draft or not choice.depth]
        left_open.extend(dict.fromkeys(sentence for each in own for sentence in each.unsettled))
    for each in [] if choice.loaded else found.options:
        if each.policy == SCHEDULE and each.ruled_out and (each.draft == choice.draft or not choice.depth):
            left_open.extend(explain.on_a_schedule(each, choice, off, planner.settings.min_gain))
    if not choice.depth:
        found.doubts.extend(explain.against_off(off, rivals, planner))
        return
    if not choice.loaded:
        found.remarks.extend(explain.past_the_widest(choice))
    elif choice.against_off and (lacking := planner.lacking(choice.against_off)):
        found.doubts.append(f"This choice goes by replicas and TPOT alone: {lacking}.")
    if any(not own.k and own == off.by_width[n] for n, own in choice.by_width.items()):
        found.remarks.append(explain.UNMEASURED_TIER)
    found.close.extend(explain.close_calls(choice, off, rivals, planner))
    if choice.loaded and off.ruled_out and choice.capacity and not choice.capacity.replicas_at_least_gain:
        found.doubts.append("At the low end of its speedup, this option too misses the TPOT limit.")


def _traffic_of(part: Recommendation) -> tuple[object, ...]:
    """Returns what must be the same in two subjects, for them to be ranked against each other."""
    scenario = part.plain.scenario
    if not (load := scenario.load):
        return scenario.context, scenario.sampling, scenario.prompts, min(part.plain.by_width, default=1)
    return load.model_copy(update={"gpu_hour_price": None}), None if load.input_tokens else scenario.prompts


def _may_be_better(part: Recommendation, best: Recommendation, settings: Plan) -> bool:
    """Says whether a subject would lead with one of the depths that its own answer leaves open."""
    hopeful = [(each, part.plain) for each in part.options if each.depth and each.policy != SCHEDULE]
    if not (best.choice and part.doubts and hopeful):
        return False
    return _ranked([(best.choice, best.plain), *hopeful], settings)[0][1] is not best.choice


def _close_subjects(ranked: Sequence[tuple[Rank, Option]], parts: dict[str, Recommendation]) -> list[str]:
    """Names the subjects that cannot be told from the first. With no load, that goes by their speedups' noise."""

    def noise(option: Option) -> float:
        speedup = option.speedup(parts[option.scenario.name].plain)
        return (speedup and speedup.spread) or 0

    (rank, choice), *others = ranked
    return [
        each.scenario.name
        for own, each in others
        if explain.is_close(choice, each)
        or (not choice.capacity and own.score < rank.score * math.exp(math.hypot(noise(choice), noise(each))))
    ]


def _among_subjects(parts: list[Recommendation], settings: Plan) -> Recommendation:
    """Ranks the largest group of subjects that have the same traffic. The others follow, unranked."""
    groups: dict[object, dict[str, Recommendation]] = {}
    for part in parts:
        groups.setdefault(_traffic_of(part), {})[part.name] = part
    group = max(groups.values(), key=lambda own: sum(bool(each.choice) for each in own.values()))
    pairs = [(part.choice, part.plain) for part in group.values() if part.choice]
    ranked = _ranked(pairs, settings) if pairs else []
    winners = [option for _, option in ranked]
    order = list(({each.scenario.name: group[each.scenario.name] for each in winners} | group).values())
    best, unlike = order[0], [part for part in parts if part.name not in group]
    doubts, close = [*best.doubts, *explain.on_prices(winners)], [*best.close]
    remarks = [*best.remarks, *explain.left_out_of_ranking(winners)]
    if unlike:
        names = listed(each.name for each in unlike)
        remarks.append(f"The load, context, sampling or prompts differ, so this does not rank {names}.")
    for part in order[1:]:
        if part.plain.capacity and part.plain.capacity.limited_by == "cells":
            doubts.append(f"{part.name} could not be sized, and may be cheaper. {part.plain.capacity.note}")
        elif _may_be_better(part, best, settings):
            doubts.append(f"{part.name} may be better, but its own answer is inconclusive. {part.doubts[0]}")
    if choice := best.choice:
        doubts += explain.on_the_edge(choice, [each for part in order[1:] for each in part.options])
        close += _close_subjects(ranked, group)
    order += unlike
    # Each subject's own choice comes before the options that any of them beat.
    options = [part.options[0] for part in order] + [each for part in order for each in part.options[1:]]
    options.sort(key=lambda each: bool(each.ruled_out))
    return Recommendation(best.choice, best.plain, options, doubts, close, remarks, order)
