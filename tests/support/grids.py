"""Cost tables from a formula, built by the product's own table code."""

from speccost.config.settings import Plan
from speccost.core.record import Cell, Key, Result, Telemetry
from speccost.planning.decisions import Candidate, step_for
from speccost.planning.measured import MeasuredModel
from speccost.planning.planner import Planner
from speccost.tables.acceptance import from_rates
from speccost.tables.cost import cost_table
from speccost.tables.records import records_frame, visits_frame


def table_of_cells(cells, acceptance, source):
    return cost_table(records_frame(cells, "counter"), visits_frame(cells, "counter"), acceptance, source)


def cells_of(costs):
    """`costs` maps (n, k) to a Result, or to its fields."""
    return [
        Cell(key=Key(*at, 1), result=each if isinstance(each, Result) else Result(steps=20, **each))
        for at, each in costs.items()
    ]


def table_of(costs, rate=0.7):
    """With no rate, the cells' own tokens stand."""
    tokens = None if rate is None else from_rates(rate, max(k for _, k in costs))
    return table_of_cells(cells_of(costs), tokens, "given" if rate else "window")


def plan_of(table, contexts=None, **settings):
    """The planner's decision at each width."""
    model, planner, depths = MeasuredModel("m", table), Planner(Plan(**settings)), sorted(set(table["k"]))
    return [
        planner.decide(n, [Candidate.of(n, k, step_for(model, contexts or {0: 1}, n, k)) for k in depths])
        for n in sorted(set(table["n"]))
    ]


def cost(wall_ms, joules=None, draft_ms=None, margin=None, p95_ms=None, memory=None, tokens=None):
    return {
        "wall_ms": wall_ms,
        "wall_ms_margin": margin,
        "draft_ms": draft_ms,
        "p95_ms": p95_ms,
        "tokens_per_step": tokens,
        "step_j": {"counter": joules} if joules else {},
        "draft_j": {"counter": joules * draft_ms / wall_ms} if joules and draft_ms is not None else {},
        "telemetry": Telemetry(peak_memory_mib=memory),
    }
