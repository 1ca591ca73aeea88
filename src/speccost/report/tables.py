"""The tables that the terminal and the page show."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from speccost.capacity.figures import Capacity
from speccost.config.acceptance import flat_rate
from speccost.core.estimate import Estimate
from speccost.core.record import PRICED
from speccost.decision.option import Option
from speccost.decision.recommend import Recommendation
from speccost.planning.decisions import Verdict
from speccost.report.evidence import Evidence
from speccost.report.grid import Grid, figure, gain, some
from speccost.tables.table import CostTable
from speccost.timing.interval import ratio_margin

MOST_GAIN_COLUMNS = 4


def costs(tables: Sequence[CostTable], choice: Option | None, in_full: bool = False) -> Grid:
    """Marks the recommended cells. In full, it has the acceptance rate at which each depth would pay."""

    def cell(row: dict[str, Any]) -> dict[str, Any]:
        k, ratio, high, is_priced = row["k"], row["cost_ratio"], row["wall_ms_high"], row["status"] in PRICED
        is_chosen = choice and choice.draft == row["draft"] and choice.depths.get(row["n"]) == k
        return {
            "context": row["context"] if len(tables) > 1 else None,
            "batch": row["n"],
            "k": k,
            "step, ms": row["wall_ms"],
            "±%": f"{100 * (high / row['wall_ms'] - 1):.1f}" if is_priced and high else None,
            "verify, ms": row["verify_ms"],
            "draft, ms": row["draft_ms"],
            "step, J": row["step_j"],
            "draft, J": row["draft_j"],
            "acceptance length": row["tokens_per_step"],
            "TPOT, ms": row["ms_per_token"] if is_priced else None,
            "speedup": gain(Estimate.of(row, "speedup")) if k else None,
            "break-even rate": flat_rate(ratio, k) if in_full and k and ratio and ratio <= k + 1 else None,
            "": "recommended" if is_chosen else "" if is_priced else row["status"],
        }

    return Grid.of(cell(row) for table in tables for row in table.frame.iter_rows(named=True))


def subjects(recommendation: Recommendation) -> Grid:
    """Returns a line for each subject, with the best first."""

    def line(part: Recommendation) -> dict[str, Any]:
        choice, scenario = part.choice, part.plain.scenario
        own, plain = (
            each.capacity if each and each.capacity else Capacity("cells") for each in (choice, part.plain)
        )
        narrowest = next(iter(choice.by_width.values())) if choice and not choice.loaded else None
        return {
            "subject": scenario.name,
            "basis": "predicted" if scenario.is_predicted else "measured",
            "verdict": part.verdict,
            "run": choice and str(choice),
            "GPUs": own.gpus or (scenario.gpus or None if narrowest and not scenario.load else None),
            "replicas": None if own.gpus else own.replicas and own.replicas.value,
            "without speculation": plain.gpus or (plain.replicas and plain.replicas.value),
            "TPOT, ms": own.ms_per_token and figure(own.ms_per_token.value, 3),
            "TPOT at the smallest batch, ms": narrowest and figure(narrowest.metrics.get("latency"), 3),
            "speedup": choice and gain(choice.speedup(part.plain)),
            "cost a month": choice and figure(choice.monthly_cost, 3),
        }

    return Grid.of(map(line, recommendation.by_subject))


def options(recommendation: Recommendation) -> Grid:
    def line(option: Option) -> dict[str, Any]:
        found = option.capacity or Capacity("cells")
        return {
            "option": str(option),
            "replicas": found.replicas,
            "GPUs": found.gpus or None,
            "mean batch": figure(found.mean_width, 3),
            "TPOT, ms": found.ms_per_token,
            "p95 TPOT, ms": figure(found.p95_ms_per_token, 3),
            "TTFT, ms": figure(found.first_token_ms, 3),
            "most requests/s a replica": figure(found.max_requests_per_second, 3),
            "price a million tokens": found.price_per_million_tokens,
            "kWh a million tokens": found.kwh_per_million_tokens,
            "speedup on the replicas of no speculation": gain(found.speedup),
            "speedup": gain(option.speedup(recommendation.plain)),
            "": "Recommended." if option is recommendation.choice else option.ruled_out or "",
        }

    return Grid.of(map(line, recommendation.options))


def by_width(evidence: Evidence) -> Grid:
    """Returns what the recommendation runs at each context and width, and what a choice for that alone would gain."""

    def line(row: dict[str, Any]) -> dict[str, Any]:
        ours, is_on = row["scheduled_speedup"], row["verdict"] == Verdict.SPECULATE
        # By itself, a width where speculation does not pay would run without the drafter.
        best, is_listed = row["speedup"] if is_on else 1, len(evidence.chosen) > 1
        k = row["k"] if is_on else 0
        is_better = ours and best > ours and k != row["scheduled_k"]
        return {
            "context": row["context"] if is_listed else None,
            "share of the traffic": f"{row['share']:.0%}" if is_listed else None,
            "batch": row["n"],
            "recommended k": row["scheduled_k"],
            "speedup": gain(ours),
            "for this row alone": f"k={k} gives {gain(best)}" if is_better else None,
            "note": row["note"],
        }

    return Grid.of(map(line, evidence.own("plan").iter_rows(named=True)))


def by_category(evidence: Evidence) -> Grid:
    """Shows the recommended depths, and the shallowest where that is 0: a category may gain by itself."""
    frame, found = evidence.own("categories"), evidence.recommendation
    depths = (found.choice or found.plain).depths
    cells = [(n, k or min(frame["k"], default=0)) for n, k in some(list(depths.items()), MOST_GAIN_COLUMNS)]
    lines = []
    for part in frame.partition_by("context", "category") if cells else ():
        rows, first = {(row["n"], row["k"]): row for row in part.to_dicts()}, part.row(0, named=True)
        line = {"category": first["category"] or "(none)", "context": first["context"]}
        line |= {"share": f"{first['share']:.0%}", "prompts": first["prompts"]}
        line[f"acceptance length, k={cells[0][1]}"] = rows.get(cells[0], {}).get("tokens_per_step")
        for n, k in cells:
            line[f"speedup at batch {n}, k={k}"] = gain(Estimate.of(rows.get((n, k), {}), "speedup"))
        lines.append(line)
    return Grid.of(lines)


def confirmations(evidence: Evidence) -> dict[str, Grid]:
    """Returns what `confirm` measured, by title. A title without rows says why it measured nothing."""
    if not evidence.trials:
        return {}
    ran, loads = (evidence.trials.provenance[name] for name in ("ran", "load"))
    found = {
        f"Tried: {ran}, on prompts that the sweep did not use": _trials(evidence),
        "Tried under the load: the real server / its simulation": Grid.of(map(_load_trial, loads)),
    }
    return {title: grid for title, grid in found.items() if grid.rows} or {
        f"Confirmation {ran}.": Grid([], [])
    }


def _trials(evidence: Evidence) -> Grid:
    rates, depths, trials = {}, {}, evidence.frame("confirm")
    for n, run, k, ms, tokens in trials.group_by("n", "run", "k").agg("ms", "tokens").iter_rows():
        rate, margin = sum(ms) / sum(tokens), ratio_margin(ms, tokens)
        rates[n, run], depths[n, run] = Estimate.around(rate, margin and margin / rate), k
    expected = dict(evidence.own("schedule").select(pl.col("n", "scheduled_speedup")).iter_rows())
    lines = []
    for n in sorted(n for n, run in rates if run == "plan" and (n, "plain") in rates):
        measured, adaptive = (
            rates[n, "plain"].over(rates[n, run]) if (n, run) in rates else None
            for run in ("plan", "adaptive")
        )
        error = f"{expected[n] / measured.value - 1:+.1%}" if expected[n] and measured else None
        lines.append(
            {"batch": n, "k": depths[n, "plan"], "predicted": gain(expected[n]), "measured": gain(measured)}
            | {"prediction error": error, "adaptive verification": gain(adaptive)}
        )
    return Grid.of(lines)


def _load_trial(tried: dict[str, Any]) -> dict[str, Any]:
    measured, simulated = (tried.get(name) or [None] * 3 for name in ("measured", "modelled"))
    pairs = (f"{figure(real, 3)} / {figure(ours, 3)}" for real, ours in zip(measured, simulated, strict=True))
    return {
        "run": tried["run"],
        "requests/s a replica": figure(tried["requests_per_second"], 3),
        "clients a replica": tried["concurrency"],
        "requests": tried.get("requests"),
        "tokens in": figure(tried.get("input_tokens"), 1),
        "tokens out": figure(tried.get("output_tokens"), 1),
        **dict(zip(("TPOT, ms", "p95 TPOT, ms", "TTFT, ms"), pairs, strict=True)),
        "simulation's error": f"{simulated[0] / measured[0] - 1:+.1%}" if simulated[0] else None,
        "note": tried.get("note"),
    }
