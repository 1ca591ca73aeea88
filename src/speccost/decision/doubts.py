"""Sentences on what a choice leaves open: what could overturn it, what comes close, and what it gives up."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from speccost.core.words import batch_sizes, listed
from speccost.decision.option import PLAIN, SCHEDULE, Option, is_priced
from speccost.planning.decisions import Candidate
from speccost.planning.planner import Planner

MOST_WIDER = 16  # times the widest measured, up to which widths are asked for
UNMEASURED_TIER = (
    "At k=0 a schedule keeps the drafter loaded, which can be slower than shown. That was not measured."
)


def on_the_edge(choice: Option, options: Sequence[Option]) -> list[str]:
    """Names the widths to add, if wider batches could make some option cheaper than the choice."""
    priced = is_priced([each.scenario for each in (choice, *options)])
    spend = choice.replicas * choice.scenario.replica_price(priced)
    edged = [
        each for each in options if each.rests_on_the_edge and each.scenario.replica_price(priced) < spend
    ]
    if not edged:
        return []
    widest = min(max(each.by_width) for each in edged)
    needed = min(max(each.capacity.needed_width for each in edged if each.capacity), MOST_WIDER * widest)
    wider = [1 << power for power in range(widest.bit_length(), (needed - 1).bit_length())]
    names = list(dict.fromkeys(each.scenario.name for each in edged))
    whose = "" if names == [choice.scenario.name] else f" of {listed(names)}"
    return [
        f"This load needs larger batches than {widest}, the largest that was measured, so the counts{whose} are "
        f"only upper bounds. Add {listed([*wider, max(needed, widest + 1)])} to `widths`."
    ]


def past_the_widest(choice: Option) -> Iterator[str]:
    """With no load, says so if speculation still pays where the table ends."""
    if choice.depths[widest := max(choice.depths)]:
        then = "The schedule turns it off past that" if choice.policy == SCHEDULE else "It may lose past that"
        yield (
            f"Speculation still pays at batch size {widest}, the largest in the table. {then}, where nothing is "
            "known. If you serve larger batches, add them to `widths`."
        )


def _fewest(option: Option) -> float:
    """Returns the replicas that it needs at the good end of its interval."""
    count = option.capacity and option.capacity.replicas
    return count.low or count.value if count else math.inf


def against_off(off: Option, rivals: Sequence[Option], planner: Planner) -> Iterator[str]:
    """Says why speculation may pay after all. The rivals are those that the server can run."""
    if sized := [each.against_off for each in rivals if each.against_off and _fewest(each) <= off.replicas]:
        if doubt := planner.doubt(sized, PLAIN):
            yield f"Under this load, {doubt}."
        elif fewer := [each for each in rivals if each.replicas < off.replicas]:
            yield f"With {fewer[0]} fewer replicas may do, but that is within the noise. Raise repeats."


def on_a_schedule(schedule: Option, choice: Option, off: Option, min_gain: float) -> Iterator[str]:
    """Says what a schedule that is ruled out would have gained, where there is no load."""
    if not choice.depth:
        yield (
            f"Speculation pays at {batch_sizes(n for n, k in schedule.depths.items() if k)}, but no one depth pays "
            f"at every batch size. {schedule.ruled_out} Give a `load`, or keep only the batch sizes that you serve "
            "in `widths`."
        )
        return
    gains = [
        (theirs.value / ours.value, theirs.value, ours.value, n)
        for n, plain in off.by_width.items()
        if (ours := choice.by_width[n].gain(plain)) and (theirs := schedule.by_width[n].gain(plain))
    ]
    ratio, best, own, n = max(gains, default=(1, 1, 1, 1))
    if ratio * (1 - min_gain) > 1:
        better = f"{best:.2f}x with k={schedule.depths[n]} at batch size {n}, not {own:.2f}x"
        yield f"{schedule.ruled_out} A schedule would give {better}."


def _contests(
    choice: Option, rival: Option, off: Option
) -> dict[str, tuple[Candidate, Candidate, Candidate]]:
    """Returns both options and no speculation: under the load, over all widths, or at each of a schedule's."""
    if choice.against_off and rival.against_off:
        return {"": (choice.against_off, rival.against_off, PLAIN)}
    if choice.policy != SCHEDULE:
        widths = choice.by_width.keys() & rival.by_width.keys()
        return {"": (choice.over(widths), rival.over(widths), off.over(widths))} if widths else {}
    widths = {n for n, k in choice.depths.items() if k and rival.policy != SCHEDULE} & rival.by_width.keys()
    return {f" at batch size {n}": (choice.by_width[n], rival.by_width[n], off.by_width[n]) for n in widths}


def close_calls(choice: Option, off: Option, rivals: Sequence[Option], planner: Planner) -> list[str]:
    """Names the rivals that cannot be told from the choice, with the strongest first."""
    found, most = [], (choice.capacity and choice.capacity.replicas_at_least_gain) or choice.replicas
    for rival in (each for each in rivals if each.replicas <= most):
        is_alike, calls = rival.draft == choice.draft, []
        for where, (ours, theirs, plain) in _contests(choice, rival, off).items():
            if (
                not theirs.k
                or planner.lacking(theirs)
                or planner.lacking(ours)
                or (is_alike and theirs.k == ours.k)
            ):
                continue
            contest = planner.contest(
                ours if is_alike else replace(ours, token_noise_against={}), theirs, plain
            )
            if abs(math.log(contest.ratio)) < contest.noise:
                gain, own = (1 / planner.contest(each, plain, plain).ratio for each in (theirs, ours))
                name = rival.policy if is_alike and rival.policy != SCHEDULE else rival
                calls.append((contest.ratio, f"{name}{where} ({gain:.2f}x against {own:.2f}x)"))
        found += [max(calls)] if calls else []
    return [text for _, text in sorted(found, reverse=True)]


def is_close(choice: Option, rival: Option) -> bool:
    """Says whether another subject costs no more than the choice, at the good end of its own interval."""
    priced = is_priced([choice.scenario, rival.scenario])
    least = _fewest(rival) * rival.scenario.replica_price(priced)
    return least <= choice.replicas * choice.scenario.replica_price(priced) < math.inf


def on_prices(options: Sequence[Option]) -> Iterator[str]:
    unpriced = [each.scenario.name for each in options if not is_priced([each.scenario])]
    if 0 < len(unpriced) < len(options):
        yield (
            f"The cost of {listed(unpriced)} is not known, so the ranking counts GPUs and ignores every price. "
            "Give each subject a gpu_hour_price above 0."
        )


def left_out_of_ranking(options: Sequence[Option]) -> Iterator[str]:
    """Takes the subjects' winners, with the best first."""
    scenarios = [each.scenario for each in options]
    if len({each.hardware for each in scenarios}) > 1 and not any(is_priced([each]) for each in scenarios):
        yield "The ranking counts every GPU alike. To rank by cost, give each subject a load with gpu_hour_price."
    if len({(each.model, each.quantization) for each in scenarios}) > 1:
        yield "The subjects differ in model or format, and the quality of their answers is not compared."
    alike = [each for each in options[1:] if each.scenario.baseline == scenarios[0].baseline]
    if better := [each.scenario.name for each in alike if _as_shown(each) < _as_shown(options[0])]:
        yield (
            f"{listed(better)} looks better only by drift. Its k=0 is that of {scenarios[0].name}, and was measured "
            "to be faster. For figures without drift, give one subject a list in `draft`."
        )


def _as_shown(option: Option) -> tuple[float, float]:
    candidate = option.loaded or option.over(option.by_width)
    return option.replicas, candidate.metrics.get("latency", math.inf)
