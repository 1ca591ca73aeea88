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
J_PER_KWH_PER_MILLION = 3.6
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
        if each.doubt and not each.before.gap:
            widths.setdefault(each.doubt, []).append(each.n)
    return [f"At {batch_sizes(own)}, {doubt}." for doubt, own in widths.items()]


def _break_even(n: int, own: Candidate, plain: Candidate) -> BreakEven | None:
    gain = own.gain(plain)
    return BreakEven(n, own.k, own.tokens / gain.value, own.tokens) if own.k and own.tokens and gain else None


def options_of(drafter: DrafterCosts, traffic: Traffic, planner: Planner) -> list[Option]:
    """Returns them from the simplest to the most involved, which is the order in which ties are settled."""
    decisions = drafter.plan(traffic.contexts, planner)
    fitting = [each for each in decisions if not each.before.gap]
    policies = {
        f"k={k}" if k else OFF: {each.n: each.candidates[index] for each in fitting}
        for index, k in enumerate(drafter.depths)
    }
    objections = {}
    if any(each.verdict == Verdict.SPECULATE for each in fitting):
        schedule = {each.n: each.after or each.before for each in fitting}
        tiers = {n: drafter.zero_tier(traffic.contexts, n) for n in schedule}
        has_zero_tier = any(tiers.values()) and all(tiers[n] for n, each in schedule.items() if not each.k)
        objections[SCHEDULE] = drafter.server.objection(
            {n: each.k for n, each in schedule.items()}, has_zero_tier
        )
        # With no load the schedule is the safer one, since it does not speculate past the measured widths.
        policies = (
            policies | {SCHEDULE: schedule}
            if traffic.load
            else {OFF: policies[OFF], SCHEDULE: schedule} | policies
        )
    if odd := next(filter(None, (planner.implausible(each.candidates) for each in fitting)), None):
        objections |= {f"k={k}": f"The costs are implausible: {odd}." for k in drafter.depths}
    options, scenario = [], _scenario(drafter, traffic)
    for policy, by_width in policies.items():
        found = filter(None, (_break_even(each.n, by_width[each.n], each.before) for each in fitting))
        options.append(
            Option(
                *(scenario, drafter.kind.drafter, drafter.name, policy, by_width),
                break_even=max(found, key=lambda each: each.needed / each.length, default=None),
                ruled_out=objections.get(policy) if fitting else "No batch size fits in memory.",
                unsettled=_unsettled(decisions) if policy == OFF else [],
            )
        )
    return _under_load(options, drafter, traffic, planner) if traffic.load else options


def _under_load(
    options: list[Option], drafter: DrafterCosts, traffic: Traffic, planner: Planner
) -> list[Option]:
    from speccost.capacity.table import capacity  # brings in Numba

    assert traffic.load
    policies = {each.policy: each.depth for each in options}
    sized = capacity(drafter.surface, traffic.load, traffic.input_tokens, traffic.output_tokens, policies)
    off, doubts = sized[OFF], _too_long(drafter, traffic)
    if off.limited_by == "cells" and not any(each.replicas for each in sized.values()):
        # The table does not cover the load, so the options are compared as if there were none.
        return [replace(each, capacity=sized[each.policy], doubts=[str(off.note)]) for each in options]
    # Where some count lacks idle power or prefill, all are compared by the energy of their steps.
    is_whole = all(each.kwh_per_million_tokens for each in sized.values() if each.replicas)
    priced = []
    for option in options:
        found, own = sized[option.policy], [*doubts]
        option = replace(option, capacity=found, ruled_out=option.ruled_out or found.note)
        if found.is_too_narrow:
            own.append("This load often runs smaller batches than were measured. Add 1 to `widths`.")
        saves_replicas = found.replicas and (not off.replicas or found.replicas.value < off.replicas.value)
        if "energy" in planner.settings.objective and not (
            is_whole or saves_replicas or option.policy == OFF
        ):
            own.append(PARTIAL_ENERGY)
        if found.replicas and option.by_width:
            option = _loaded(
                option, found, off.mean_width or found.mean_width or 1, drafter, traffic, is_whole
            )
        priced.append(replace(option, doubts=own))
    return priced


def _too_long(drafter: DrafterCosts, traffic: Traffic) -> list[str]:
    shortest, own = drafter.tables[0].context, round(traffic.lengths[0])
    if drafter.is_predicted or shortest <= FAR * max(own, LEAST_CONTEXT):
        return []
    return [
        f"Steps were measured at a context of {shortest:,} tokens, and this load averages {own:,}. "
        f"Add {context_of_load(own, 1)} to `context`."
    ]


def _loaded(
    option: Option, found: Capacity, width: float, drafter: DrafterCosts, traffic: Traffic, is_whole: bool
) -> Option:
    """Time and energy come from the simulation. The other metrics are those of a step at the usual width."""
    known = [n for n, each in option.by_width.items() if not each.gap] or [min(option.by_width)]
    n = min(max(round(width), known[0]), known[-1])
    k = option.by_width[next(each for each in known if each >= n)].k
    step, plain = (drafter.candidate(traffic.contexts, n, depth) for depth in (k, 0))
    whole, energy_gain = (
        found.kwh_per_million_tokens,
        found.energy_gain if is_whole else found.decoding_energy_gain,
    )
    kwh = whole.value if whole and is_whole else found.decoding_kwh
    own = {
        "latency": found.ms_per_token and found.ms_per_token.value,
        "energy": kwh and kwh * J_PER_KWH_PER_MILLION,
    }
    gains = {name: gain for name, gain in (("latency", found.speedup), ("energy", energy_gain)) if gain}
    others = [name for name in ("stall", "memory") if name in step.metrics and name in plain.metrics]
    # The noise of a gain is that of the steps and of acceptance together, in the parts that they have in a step.
    scale = {name: (gain.spread or 0) / (step.noise(name) or 1) for name, gain in gains.items()}
    against_off = replace(
        step,
        gap=None,
        metrics={name: 1 / gain.value for name, gain in gains.items()}
        | {name: step.metrics[name] / plain.metrics[name] for name in others},
        step_noise={name: step.step_noise.get(name, 0) * each for name, each in scale.items()},
        token_noise=step.token_noise * (scale.get("latency") or 1),
    )
    metrics = {name: each for name, each in own.items() if each} | {
        name: step.metrics[name] for name in others
    }
    return replace(
        option,
        loaded=Candidate(k, None, metrics),
        against_off=against_off,
        break_even=_break_even(n, step, plain),
    )
