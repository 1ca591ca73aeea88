"""The decision as the tables and the record that users read. They only format what `recommend` chose."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from speccost.capacity.figures import Capacity
from speccost.core.estimate import Estimate, columns, with_ends
from speccost.decision.drafter import Contexts, DrafterCosts
from speccost.decision.option import OFF, SCHEDULE, Option
from speccost.decision.recommend import Recommendation
from speccost.planning.decisions import METRICS
from speccost.subjects.capabilities import tiers_of

Row = dict[str, Any]
WHOLES = (
    "n",
    "k",
    "scheduled_k",
    "context",
    "gpus",
    "tensor_parallel",
    "concurrency",
    "replicas_at_least_gain",
)
TEXTS = ("subject", "verdict", "policy", "draft", "hardware", "quantization", "basis", "acceptance_source")
TYPES = (
    dict.fromkeys([*WHOLES, *with_ends("replicas")], pl.Int64)
    | dict.fromkeys([*TEXTS, "limited_by", "note", "objection", "ruled_out"], pl.String)
    | {"is_recommended": pl.Boolean}
)


def _schema(*groups: Sequence[str]) -> pl.Schema:
    return pl.Schema({name: TYPES.get(name, pl.Float64) for group in groups for name in group})


PLAN = _schema(
    ["n", "k", *with_ends("speedup", "energy_gain")],
    [f"{column}_{when}" for column in METRICS.values() for when in ("before", "after")],
    ["note", "acceptance_source", "verdict", "scheduled_k", "scheduled_speedup"],
    ["context", "draft", "share", "is_recommended"],
)
CAPACITY = _schema(
    ["policy", *with_ends("replicas"), "gpus", "mean_width", *with_ends("ms_per_token"), "p95_ms_per_token"],
    ["first_token_ms", "p95_first_token_ms", "max_requests_per_second"],
    with_ends("price_per_million_tokens", "kwh_per_million_tokens", "speedup", "energy_gain"),
    ["replicas_at_least_gain", "limited_by", "basis", "note", "draft", "objection", "is_recommended"],
)
LATENCY = _schema(
    ["policy", "concurrency", "requests_per_second", *with_ends("ms_per_token", "p95_ms_per_token"), "draft"]
)
OPTIONS = _schema(
    ["subject", "verdict", "policy", "draft", "hardware", "tensor_parallel", "quantization", "gpus"],
    ["price_per_million_tokens", "break_even_mean_length", "replicas", "ms_per_token", "speedup"],
    ["basis", "ruled_out"],
)


def _flat(figures: Row) -> Row:
    return figures | columns(**{name: each for name, each in figures.items() if isinstance(each, Estimate)})


def plan_rows(drafter: DrafterCosts, contexts: Contexts, found: Recommendation) -> Iterator[Row]:
    """Yields each width's own best depth, beside what the drafter's best option runs there."""
    draft = drafter.kind.drafter
    best = next((each for each in found.options if each.draft == draft and not each.ruled_out), found.plain)
    for decision in drafter.plan(contexts):
        n, before, after = decision.n, decision.before, decision.after
        row: Row = {"n": n, "draft": draft, "verdict": decision.verdict, "note": decision.doubt}
        row |= {f"{column}_before": before.metrics.get(name) for name, column in METRICS.items()}
        if after:
            row |= {f"{column}_after": after.metrics.get(name) for name, column in METRICS.items()}
            row |= {"k": after.k} | columns(
                speedup=after.gain(before), energy_gain=after.gain(before, "energy")
            )
        if found.choice:
            gain = drafter.candidate(contexts, n, k := best.depths.get(n, 0), bool(best.depth)).gain(before)
            row |= {"scheduled_k": k, "scheduled_speedup": gain and gain.value}
        is_chosen = best is found.choice and bool(best.depth)
        yield row | {"acceptance_source": drafter.acceptance_source, "is_recommended": is_chosen}


def capacity_frame(recommendation: Recommendation, listed: Sequence[Option]) -> pl.DataFrame:
    """Has a row for each of the listed options, in their order."""
    judged = {(each.draft, each.policy): each for each in recommendation.options}
    rows = [
        _flat(vars(option.capacity))
        | {"policy": option.policy, "draft": option.draft, "objection": option.ruled_out}
        | {"basis": "prediction" if option.scenario.is_predicted else "model"}
        | {"is_recommended": option is recommendation.choice}
        for option in (judged.get((each.draft, each.policy), each) for each in listed)
    ]
    return pl.DataFrame(rows, CAPACITY)


def latency_frame(options: Sequence[Option]) -> pl.DataFrame:
    points = [(option, each) for option in options if option.capacity for each in option.capacity.curve]
    return pl.DataFrame(
        [_flat(each._asdict()) | {"policy": own.policy, "draft": own.draft} for own, each in points], LATENCY
    )


def _option_row(option: Option, plain: Option) -> Row:
    scenario, found = option.scenario, option.capacity or Capacity("cells")
    figures = _flat(vars(replace(found, speedup=found.speedup or option.speedup(plain))))
    return figures | {
        "subject": scenario.name,
        "policy": option.policy,
        "draft": None if option.policy == OFF else option.draft,
        "hardware": scenario.hardware,
        "tensor_parallel": scenario.gpus if scenario.is_predicted else None,
        "quantization": scenario.quantization,
        "break_even_mean_length": option.break_even and option.break_even.needed,
        "basis": "prediction" if scenario.is_predicted else "measurement",
        "ruled_out": option.ruled_out,
    }


def options_frame(recommendation: Recommendation) -> pl.DataFrame:
    """Only a subject's own choice has a verdict."""
    parts = {each.name: each for each in recommendation.by_subject}
    rows = []
    for option in recommendation.options:
        part = parts.get(option.scenario.name, recommendation)
        verdict = recommendation.verdict if option is recommendation.choice else part.verdict
        rows.append(_option_row(option, part.plain) | {"verdict": verdict if option is part.choice else None})
    return pl.DataFrame(rows, OPTIONS)


def record(recommendation: Recommendation) -> Row:
    """Returns what recommendation.json holds. With no choice, only the verdict and the reasons are set."""
    choice = recommendation.choice
    row = _option_row(choice, recommendation.plain) if choice else {}
    return {name: row.get(name) for name in OPTIONS if name != "ruled_out"} | {
        "subject": recommendation.name if choice or not recommendation.by_subject else None,
        "verdict": recommendation.verdict,
        "schedule": tiers_of(choice.depths) if choice and choice.policy == SCHEDULE else None,
        "headline": recommendation.headline,
        "doubts": recommendation.doubts,
        "close_calls": recommendation.close,
    }
