"""Lists the options of one drafter and prices each. Those that cannot run are ruled out here."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from speccost.capacity.figures import Capacity
from speccost.core.files import digest
from speccost.core.words import batch_sizes
from speccost.decision.drafter import DrafterCosts
from speccost.decision.option import OFF, SCHEDULE, BreakEven, Option, Scenario
from speccost.decision.traffic import Traffic
from speccost.planning.decisions import Candidate, Verdict
from speccost.planning.planner import Decision, Planner
from speccost.traffic.summary import LEAST_CONTEXT, context_of_load

FAR = 2  # times longer or shorter than a context, from which its table says little of a request
NOTABLE = 0.2  # of the traffic
PARTIAL_ENERGY = (
    "The energy gain is that of the decoding steps alone, since idle power or the energy of prefill was not "
    "measured, and those make it smaller. Measure them with measure.idle_seconds and measure.prefill."
)


def _conditions(drafter: DrafterCosts, traffic: Traffic) -> list[str]:
    if not traffic.mean_context:
        return ["The context, the sampling and the prompts are not known, and the costs hold only for those."]
    found = drafter.tables[0].provenance.conditions
    said = [f"Context: {traffic.describe_contexts()}."]
    if drafter.is_predicted:
        return [] if traffic.load else said
    said[0] += (
        f" Sampling: {found.sampling or 'as in the prompts'}. Prompts: {found.prompts or 'a file that is not here'}."
    )
    for context in traffic.contexts if len(traffic.contexts) > 1 else ():
        if widths := [n for n in drafter.widths if drafter.surface.gap(n, 0, context)]:
            said.append(
                f"A context of {context:,.0f} does not fit at {batch_sizes(widths)}, and is left out there."
            )
    # A short prompt's answer soon takes it to any small context, so only the longer ones count.
    longer = [length for length in traffic.lengths if length > FAR * max(traffic.shares)]
    if not traffic.load and len(longer) > NOTABLE * len(traffic.lengths):
        said.append(
            f"{len(longer) / len(traffic.lengths):.0%} of your requests are far longer, and this answer may not hold "
            f"for them: add {round(median(longer), -2):.0f} to `context`."
        )
    return said


def _scenario(drafter: DrafterCosts, traffic: Traffic) -> Scenario:
    provenance, name = drafter.tables[0].provenance, drafter.kind.subject.name
    setup, conditions = provenance.setup, provenance.conditions
    model = str(setup.get("model") or name)
    device, gpus = " ".join(str(setup.get("device") or "an unnamed device").split()), drafter.surface.gpus
    # Only a subject that names its drafter has a k=0 that others can share.
    parts = [
        {key: each[key] for key in each if "draft" not in key}
        for each in (provenance.settings["subject"], setup)
    ]
    return Scenario(
        name,
        model.rpartition("/")[2] if model.startswith("/") else model,
        setup.get("hardware", device),
        f"{gpus} x {device}" if drafter.is_predicted and gpus != 1 else device,
        gpus,
        setup.get("quantization"),
        drafter.server.server,
        drafter.is_predicted,
        traffic.load,
        [*traffic.describe_load(), *_conditions(drafter, traffic)],
        traffic.mean_context,
        conditions.sampling,
        conditions.prompts_content,
        name if drafter.is_predicted or not conditions.context else digest(parts),
    )


def _unsettled(decisions: Sequence[Decision]) -> list[str]:
    widths: dict[str, list[int]] = {}
    for each in decisions:
        if each.doubt:
            widths.setdefault(each.doubt, []).append(each.n)
    return [f"At {batch_sizes(own)}, {doubt}." for doubt, own in widths.items()]


def _break_even(n: int, own: Candidate, plain: Candidate) -> BreakEven | None:
    gain = own.gain(plain)
    return BreakEven(n, own.k, own.tokens / gain.value, own.tokens) if own.k and own.tokens and gain else None


def options_of(drafter: DrafterCosts, traffic: Traffic) -> list[Option]:
    """Returns them from the simplest to the most involved, which is the order in which ties are settled."""
    fitting = [each for each in drafter.plan(traffic.contexts) if not each.before.gap]
    scenario, planner = _scenario(drafter, traffic), Planner(drafter.kind.settings.plan)

    def option(policy: str, by_width: dict[int, Candidate], objection: str | None) -> Option:
        points = filter(None, (_break_even(each.n, by_width[each.n], each.before) for each in fitting))
        hardest = max(points, key=lambda each: each.share, default=None)
        objection = objection if fitting else "No batch size fits in memory."
        return Option(
            scenario,
            drafter.kind.drafter,
            drafter.name,
            policy,
            by_width,
            objection,
            hardest,
            deployed=drafter.server.deployed,
        )

    odd = next(filter(None, (planner.implausible(each.candidates) for each in fitting)), None)
    off, *options = (
        option(f"k={k}", {each.n: each.candidates[at] for each in fitting}, odd and f"Implausible: {odd}.")
        for at, k in enumerate(drafter.depths)
    )
    off = replace(option(OFF, off.by_width, None), unsettled=_unsettled(fitting))
    if any(each.verdict == Verdict.SPECULATE for each in fitting):
        schedule = {each.n: each.after or each.before for each in fitting}
        depths, tiers = (
            {n: schedule[n].k for n in schedule},
            {n: drafter.zero_tier(traffic.contexts, n) for n in schedule},
        )
        has_zero_tier = any(tiers.values()) and all(tiers[n] or depths[n] for n in depths)
        planned = option(SCHEDULE, schedule, drafter.server.objection(depths, has_zero_tier))
        # With no load the schedule is the safer one, since it does not speculate past the measured widths.
        options.insert(len(options) if traffic.load else 0, planned)
    off, *options = _under_load([off, *options], drafter, traffic) if traffic.load else [off, *options]
    points = (
        [each.break_even for each in options]
        if off.loaded
        else [_break_even(each.n, own, each.before) for each in fitting for own in each.candidates]
    )
    return [
        replace(off, break_even=min(filter(None, points), key=lambda each: each.share, default=None)),
        *options,
    ]


def _under_load(options: list[Option], drafter: DrafterCosts, traffic: Traffic) -> list[Option]:
    from speccost.capacity.table import capacity  # brings in Numba

    assert traffic.load
    policies = {each.policy: each.depth for each in options}
    sized = capacity(drafter.surface, traffic.load, traffic.input_tokens, traffic.output_tokens, policies)
    if (off := sized[OFF]).limited_by == "cells" and not any(each.replicas for each in sized.values()):
        # The table does not cover the load, so the options are compared as if there were none.
        return [replace(each, capacity=sized[each.policy], doubts=[str(off.note)]) for each in options]
    # Where some count lacks idle power or prefill, all are compared by the energy of their steps.
    is_whole = all(each.kwh_per_million_tokens for each in sized.values() if each.replicas)
    shortest, context, priced = drafter.tables[0].context, round(traffic.lengths[0]), []
    for option in options:
        found = sized[option.policy]
        saves_replicas = found.replicas and (not off.replicas or found.replicas.value < off.replicas.value)
        doubts = {
            f"Steps were measured at a context of {shortest:,} tokens, and this load averages {context:,}. "
            f"Add {context_of_load(context, 1)} to `context`.": (
                not drafter.is_predicted and shortest > FAR * max(context, LEAST_CONTEXT)
            ),
            "This load often runs smaller batches than were measured. Add 1 to `widths`.": found.is_too_narrow,
            PARTIAL_ENERGY: "energy" in drafter.kind.settings.plan.objective
            and option.depth
            and not (is_whole or saves_replicas),
        }
        held = [doubt for doubt, applies in doubts.items() if applies]
        option = replace(option, capacity=found, ruled_out=option.ruled_out or found.note, doubts=held)
        width = round(off.mean_width or found.mean_width or 1)
        is_sized = found.replicas and option.by_width
        priced.append(_loaded(option, found, width, drafter, traffic, is_whole) if is_sized else option)
    return priced


def _loaded(
    option: Option, found: Capacity, n: int, drafter: DrafterCosts, traffic: Traffic, is_whole: bool
) -> Option:
    """Time and energy come from the simulation. The other metrics are those of a step at the usual width, n."""
    known = [each for each, candidate in option.by_width.items() if not candidate.gap] or [
        min(option.by_width)
    ]
    n = max(n, 1) if drafter.is_predicted else min(max(n, known[0]), known[-1])
    k = depth if isinstance(depth := option.depth, int) else next((depth[at] for at in depth if at >= n), 0)
    step, plain = (drafter.candidate(traffic.contexts, n, each) for each in (k, 0))
    others: list[str] = [
        name for name in ("stall", "memory") if name in step.metrics and name in plain.metrics
    ]
    own, ratios = (
        {name: step.metrics[name] / (base.get(name) or 1) for name in others} for base in ({}, plain.metrics)
    )
    energy = (
        (found.kwh_per_million_tokens, found.energy_gain)
        if is_whole
        else (found.decoding_kwh, found.decoding_energy_gain)
    )
    scales = {}
    for name, (figure, gain) in {"latency": (found.ms_per_token, found.speedup), "energy": energy}.items():
        if figure and gain:
            own[name], ratios[name] = figure.value, 1 / gain.value
            # A gain's noise is that of the steps and of acceptance, in the parts that they have in one step.
            scales[name] = (gain.spread or 0) / (step.noise(name) or 1)
    noise = {name: step.step_noise.get(name, 0) * scale for name, scale in scales.items()}
    token_noise = step.token_noise * (scales.get("latency") or 1)
    against_off = replace(step, gap=None, metrics=ratios, step_noise=noise, token_noise=token_noise)
    return replace(
        option,
        loaded=Candidate(k, None, own),
        against_off=against_off,
        break_even=_break_even(n, step, plain),
    )
