"""The cost tables that other programs read, and the config that would measure a prediction's."""

import shlex
from itertools import pairwise, product

import tomli_w
import yaml

from speccost.core.words import batch_sizes
from speccost.exports.context import Exported, Exporting
from speccost.planning.decisions import Reason, Verdict, step_for
from speccost.planning.surface import Step
from speccost.subjects.prediction import PredictionKind
from speccost.traffic.summary import context_of_load

DROPPED_ABOVE = 1.3  # times the next larger batch at the same depth


def _steps(source: Exporting) -> dict[tuple[int, int], Step | str]:
    drafter = source.drafter
    return {
        at: step_for(drafter.surface, source.traffic.contexts, *at)
        for at in product(drafter.widths, drafter.depths)
    }


def _misleading(source: Exporting) -> Exported | None:
    """A reader of the costs picks depths by itself, and would take a gain that the plan does not trust."""
    drafter, widths = source.drafter, []
    if drafter.is_predicted:
        return Exported(None, "Its reader would take predicted costs for measured ones.")
    for decision in drafter.plan(source.traffic.contexts):
        base, is_unsure = decision.before, decision.verdict == Verdict.INCONCLUSIVE
        planned = decision.after and decision.after.gain(base)
        gains = filter(None, (each.gain(base) for each in decision.candidates[1:]))
        if any(
            gain.value > (planned.value if planned else 1) and (is_unsure or (gain.low or 2) <= 1)
            for gain in gains
        ):
            widths.append(decision.n)
    return (
        Exported(None, f"The costs show a gain at {batch_sizes(widths)} that is inconclusive.")
        if widths
        else None
    )


def metrale(source: Exporting) -> Exported:
    """Metrale loads a table only if every width has every depth, with draft costs just above k=0."""
    drafter, steps = source.drafter, _steps(source)
    if (key := drafter.kind.subject.export.metrale) is None:
        return Exported(None, "Metrale checks a table's key. Give `export.metrale` in the subject's config.")
    is_skipped = any(
        each in (Reason.SUBSUMED, Reason.BUDGET_EXHAUSTED, Reason.NOT_CONTIGUOUS) for each in steps.values()
    )
    if is_skipped or len(drafter.depths) <= max(drafter.depths):
        return Exported(
            None, "Metrale needs every cell. Run again with `search: full`, and `max_depth` for `depths`."
        )
    if advice := _misleading(source):
        return advice
    left_out, rows = {n for (n, _), step in steps.items() if isinstance(step, str)}, []
    for (n, k), step in steps.items():
        if n not in left_out and isinstance(step, Step):
            ms, joules = step.draft_ms, step.draft_joules
            if ms is None or joules is None or not step.joules or (k and not (ms and joules)):
                break
            costs = {
                "verify_ms": step.ms - ms,
                "verify_j": step.joules - joules,
                "draft_ms": ms,
                "draft_j": joules,
            }
            rows.append({"n": n, "k": k} | {name: float(f"{each:.12g}") for name, each in costs.items()})
    if not rows or len(rows) < (len(drafter.widths) - len(left_out)) * len(drafter.depths):
        return Exported(
            None, "Metrale needs the draft's and the verify's time and joules, which this sweep lacks."
        )
    head = tomli_w.dumps({"key": {"schema": 1, **key.model_dump()}})
    return Exported(
        f"# {source.origin}\n{head}" + "".join(f"\n[[cells]]\n{tomli_w.dumps(row)}" for row in rows),
        "Metrale picks depths from it with `--spec-cost-model measured --spec-cost-table metrale.toml`. It also needs "
        f"`--spec-cost-recipe {shlex.quote(key.recipe)}`, `--spec-cost-slack`, and a "
        "`--spec-cost-calibration` file, which only its own `met benchmark spec-cost-table` writes."
        + (f" It leaves out {batch_sizes(left_out)}, where some depth does not fit." if left_out else ""),
    )


def inference_lab(source: Exporting) -> Exported:
    """Its num_draft_tokens is k + 1."""
    if advice := _misleading(source):
        return advice
    if not (times := {at: step.ms for at, step in _steps(source).items() if isinstance(step, Step)}):
        return Exported(None, "No cell fits.")
    for (n, k), wider in pairwise(sorted(times, key=lambda at: at[::-1])):
        if k == wider[1] and times[n, k] > DROPPED_ABOVE * times[wider]:
            return Exported(
                None,
                f"inference-lab would silently drop n={n} k={k}, which costs over {DROPPED_ABOVE} times the next "
                "width. Measure that cell again, or simulate without a table.",
            )
    rows = "".join(f"{n},{k + 1},{ms / 1e3:.9g}\n" for (n, k), ms in times.items())
    context = source.recommendation.plain.scenario.context or "CONTEXT"
    return Exported(
        f"batch_size,num_draft_tokens,step_seconds\n{rows}",
        f'Set `measured_cost = {{ path = "inference-lab.csv", ref_seq_len = {context} }}`.',
    )


def measuring_config(source: Exporting) -> Exported:
    """With a load, it has the widths and the context that the load needs."""
    drafter, load = source.drafter, source.traffic.load
    if not isinstance(kind := drafter.kind, PredictionKind):
        return Exported(None, "Only a prediction has a config that would measure it.")
    widths, contexts = drafter.widths, [each.context for each in drafter.tables]
    if load and load.input_tokens:
        needed = max(each.capacity.needed_width for each in source.recommendation.options if each.capacity)
        doublings = (1 << power for power in range(widths[-1].bit_length(), needed.bit_length()))
        widths = sorted({1, *widths, *doublings, max(needed, widths[-1])})
        contexts = [context_of_load(load.input_tokens, load.output_tokens)]
    text = yaml.safe_dump(
        kind.measuring_config(widths, contexts), sort_keys=False, default_flow_style=None, width=100
    )
    advice = "Name checkpoints in the predicted format, and add your `prompts`."
    return Exported(
        f"# Measures what {kind.subject.name} predicts. {advice}\n{text}",
        "On a machine with that card, run `speccost --configfile measure.yaml`.",
    )
