"""What `search: pruned` would have saved on a finished full sweep, and what it would have cost the plan.

python scripts/benchmarks/pruning.py results/NAME/cost_table.parquet [ACCEPTANCE_RATE...]
"""

import sys
from pathlib import Path

import polars as pl

from speccost.config.settings import Plan
from speccost.planning.decisions import Candidate, step_for
from speccost.planning.measured import MeasuredModel
from speccost.planning.planner import Planner
from speccost.planning.search import reason_to_skip
from speccost.tables.acceptance import from_rates
from speccost.tables.table import CostTable


def speedups(table):
    model, depths, found = MeasuredModel("", table), sorted(set(table["k"])), []
    for n in sorted(set(table["n"])):
        decision = Planner(Plan()).decide(
            n, [Candidate.of(n, k, step_for(model, {0: 1}, n, k)) for k in depths]
        )
        found.append(decision.after and decision.after.gain(decision.before).value)
    return pl.Series(found)


def replay(full):
    table = full
    for n, k, tokens in full.filter(pl.col("k") > 0).select("n", "k", "tokens_per_step").iter_rows():
        if reason := reason_to_skip(table.filter(pl.col("k") < k, n=n), k, tokens, Plan()):
            skipped = pl.DataFrame({"n": n, "k": k, "status": "skipped", "reason": str(reason)})
            table = table.update(skipped, on=["n", "k"])
    ours, best = speedups(table), speedups(full)
    return f"{(table['status'] != 'skipped').sum()} of {len(full)} cells, worst loss {(1 - ours / best).max():.2%}"


if __name__ == "__main__":
    full = CostTable.read(Path(sys.argv[1])).frame
    print(f"as measured: {replay(full)}")
    for rate in map(float, sys.argv[2:]):
        tokens = from_rates(rate, full["k"].max()).frame.select(
            "k", "tokens_per_step", tokens_per_step_high=None
        )
        table = full.drop("tokens_per_step", "tokens_per_step_high").join(tokens, "k").sort("n", "k")
        table = table.with_columns(
            speedup=pl.col("tokens_per_step") / pl.col("cost_ratio"),
            speedup_high=None,
            acceptance_source=pl.lit("given"),
        )
        print(f"acceptance {rate}: {replay(table)}")
