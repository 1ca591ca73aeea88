import math
from fractions import Fraction
from random import Random

import pytest
from support.grids import cost, plan_of, table_of, table_of_cells

from speccost import Cost, Evaluator, MeasuredModel, Reason, Remark, RooflineModel, Weights
from speccost.config.settings import Plan
from speccost.core.errors import REFUSED_DEPTH
from speccost.core.record import Cell, Key, Result, Visit
from speccost.planning.search import reason_to_skip
from speccost.tables.acceptance import from_rates

INFEASIBLE = Result(status="infeasible", reason="too wide")


def plan(table, settings):
    return plan_of(table, **settings.model_dump())


def test_cost_arithmetic():
    assert Cost() == Cost(0, 1, 0, 0) and Cost.infinite() == Cost(math.inf, 0, math.inf, math.inf)
    assert Cost(1, 4, 2, 3) + Cost(10, 2, 20, 30) == Cost(11, 2, 22, 33)
    assert Cost(6, 3, 4, 10).score() == 2 + 2 + 2
    assert Cost(6, 3, 4, 10).weighted_score(1, 2, 3) == 6 + 8 + 30
    for bad in (
        Cost.infinite(),
        Cost(throughput=0),
        Cost(throughput=-1),
        Cost(size=math.inf),
        Cost(energy=math.nan),
    ):
        assert bad.score() == bad.weighted_score(0, 0, 0) == bad.weighted_score(1, 0, 1) == math.inf
    assert Cost(2, energy=None).weighted_score(1, 0, 0) == 2 and Cost(2, energy=None).score() == math.inf


def test_the_measured_model_interpolates_and_does_not_guess():
    model = MeasuredModel("m", table_of({(2, 0): cost(10, 4), (6, 0): cost(18, 12), (8, 0): INFEASIBLE}))
    assert (model.cost(2, 0), model.basis(2, 0)) == (Cost(10, 2, None, 2), "measured")
    assert (model.cost(3, 0), model.basis(3, 0)) == (Cost(12, 3, None, 2), "interpolated")
    assert model.cost(7, 0) == model.cost(8, 0) == Cost.infinite()
    for outside in ((1, 0), (9, 0), (2, 1)):
        with pytest.raises(LookupError):
            model.cost(*outside)


def test_the_roofline_is_bound_by_bandwidth_then_by_arithmetic():
    model = RooflineModel.of("h100", "llama-3.1-8b", "llama-3.2-1b", context=4, acceptance=0.5)
    assert model.step_ms(1, 0) == pytest.approx(15.01 / 3.35, rel=1e-3)
    assert model.step_ms(1, 2) == pytest.approx((15.01 + 2 * 2.47) / 3.35, rel=1e-3)
    assert model.step_ms(4096, 0) == pytest.approx(4096 * 15.01 / 989, rel=1e-3)
    assert model.cost(1, 1).latency == model.step_ms(1, 1) / 1.5 and model.cost(1, 1).energy is None
    assert model.basis(1, 1) == "prediction" and "prediction" in model.name
    assert RooflineModel.of("l4", "llama-3.1-8b", context=8192).cost(64, 0) == Cost.infinite()


def test_an_infeasible_cell_never_wins_and_missing_joules_are_not_free():
    tables = {
        "fast": table_of({(1, 0): cost(5), (2, 0): INFEASIBLE}),
        "metered": table_of({(1, 0): cost(9, 3), (2, 0): cost(10, 4), (3, 0): INFEASIBLE}),
    }
    evaluator = Evaluator(MeasuredModel(name, table) for name, table in tables.items())
    assert list(evaluator.costs(3, 0)) == ["metered"]
    assert [evaluator.best(n, 0) for n in (1, 2, 3)] == ["fast", "metered", None]
    assert evaluator.best(1, 0, Weights(0, 0, 1)) == "metered"


@pytest.mark.parametrize("seed", range(150))
def test_the_planner_against_brute_force(seed):
    """Small whole numbers make many ties, and the reference is in exact fractions."""
    rng = Random(seed)
    rows = {
        k: [rng.randint(3, 9) for _ in range(4)] + [rng.randint(1, k + 1)]
        for k in range(7)
        if k == 0 or rng.random() > 0.15
    }
    for row in rows.values():
        row[:2] = map(max, row[:2], rows[0][:2])  # no step is cheaper than a plain one
    names = ["latency", "energy", "stall", "memory"]
    weights = {name: rng.randint(1, 3) for name in rng.sample(names, rng.randint(1, 3))}
    tolerance = {name: rng.choice([0, 0.25, 1]) for name in rng.sample(names, rng.randint(0, 2))}

    def relative(k, name):
        index = names.index(name)
        return Fraction(rows[k][index], rows[0][index] * (rows[k][4] if index < 2 else 1))

    allowed = [
        k for k in rows if all(relative(k, name) <= 1 + Fraction(most) for name, most in tolerance.items())
    ]
    best = min(allowed, key=lambda k: sum(weight * relative(k, name) for name, weight in weights.items()))
    costs = {
        (2, k): cost(ms, j, None, None, p95, mib, tokens) for k, (ms, j, p95, mib, tokens) in rows.items()
    }
    table = table_of({(2, k): INFEASIBLE for k in range(7)} | costs, rate=None)
    (decision,) = plan(table, Plan(objective=weights, tolerance=tolerance, min_gain=0))
    assert decision.after.k == best
    assert [remark.k for remark in decision.remarks] == [1, 2, 3, 4, 5, 6]
    for remark in decision.remarks:
        assert Remark.from_json(remark.to_json()) == remark
        assert (remark.reason == "infeasible") == (remark.k not in rows)
        assert remark.reason.startswith("regressed-") == (remark.k in rows and remark.k not in allowed)


@pytest.mark.parametrize(
    ("margin", "min_gain", "verdict"),
    [(None, 0.01, "speculate"), (0.1, 0.01, "speculate"), (0.5, 0.01, "inconclusive"), (None, 0.05, "off")],
)
def test_a_gain_must_beat_min_gain_and_the_noise(margin, min_gain, verdict):
    k = int(verdict == "speculate")
    table = table_of({(1, 0): cost(10, margin=margin), (1, 1): cost(19.4, margin=margin)}, rate=1)
    (decision,) = plan(table, Plan(min_gain=min_gain))
    assert (decision.after.k, decision.verdict) == (k, verdict)
    assert decision.remarks[0].delta == pytest.approx({"latency": -0.3, "energy": 0, "stall": 0, "memory": 0})
    assert decision.after.metrics["latency"] == pytest.approx(9.7 if k else 10)


@pytest.mark.parametrize(
    ("settings", "rate"), [(Plan(), None), (Plan(objective="energy"), 1), (Plan(tolerance={"stall": 1}), 1)]
)
def test_what_was_not_measured_gives_no_plan(settings, rate):
    (decision,) = plan(table_of({(1, 0): cost(10), (1, 1): cost(11)}, rate), settings)
    assert decision.after is None and "was not measured" in decision.doubt


@pytest.mark.parametrize("seed", range(25))
def test_pruning_keeps_the_plan_where_cost_grows_with_depth(seed):
    rng, settings = Random(seed), Plan(objective="energy" if seed % 2 else "latency")
    rate, per_draft, per_row = rng.uniform(0.3, 0.9), rng.uniform(0.5, 3), rng.uniform(0, 4)
    full = {(1, k): cost(ms := 10 + (per_row + per_draft) * k, ms / 2, per_draft * k) for k in range(10)}
    tokens, pruned = table_of(full, rate)["tokens_per_step"], {(1, 0): full[1, 0]}
    for k in range(1, 10):
        reason = reason_to_skip(table_of(pruned, rate), k, tokens[k] if seed % 3 else None, settings)
        assert reason in (None, Reason.SUBSUMED)
        pruned[1, k] = Result(status="skipped", reason=reason) if reason else full[1, k]
    assert (
        plan(table_of(pruned, rate), settings)[0].after.k == plan(table_of(full, rate), settings)[0].after.k
    )
    if seed % 3 and rate < 0.7:
        assert pruned[1, 9] is not full[1, 9]


def test_the_plan_follows_each_depths_own_reference_and_not_the_k0_row():
    """The machine was twice as slow while k=0's own cell ran."""

    def cell(k, ms, reference_ms):
        visits = [
            Visit(
                result=Result(wall_ms=ms * wobble),
                reference=Result(wall_ms=reference_ms) if k else None,
                took_turns=k > 0,
                process=str(wobble),
            )
            for wobble in (0.999, 1, 1.001)
        ]
        return Cell(key=Key(1, k, 1), result=Result(wall_ms=ms), visits=visits)

    table = table_of_cells(
        [cell(0, 20, None), cell(1, 13.6, 10), cell(2, 30, 10)], from_rates(0.7, 2), "given"
    )
    assert table["speedup"].to_list() == pytest.approx([1, 1.25, 0.73], rel=1e-5)
    (decision,) = plan_of(table)
    after = decision.after
    assert (after.k, after.gain(decision.before).value, after.metrics["latency"]) == pytest.approx(
        (1, 1.25, 16), rel=1e-5
    )
    assert MeasuredModel("m", table).cost(1, 1).latency == pytest.approx(16, rel=1e-5)


@pytest.mark.parametrize(
    ("drafting", "settings", "note"),
    [
        (Result(status="skipped", reason="budget-exhausted"), {"budget": 0}, "plan.budget left depths"),
        (Result(status="infeasible", reason=f"{REFUSED_DEPTH}: no"), {}, "started at none of the depths"),
        (cost(12, 3), {"objective": "energy"}, "0.60 of the joules of a plain one"),
        (cost(17.1, 5, margin=0.5), {"objective": "energy", "tolerance": {"latency": 0}}, "within the noise"),
        (cost(19, 5, margin=0.5), {"objective": "energy", "tolerance": {"latency": 0}}, None),
    ],
)
def test_off_needs_evidence(drafting, settings, note):
    (decision,) = plan_of(table_of({(1, 0): cost(10, 5), (1, 1): drafting}), **settings)
    assert (decision.after.k, decision.verdict) == (0, "inconclusive" if note else "off")
    assert (note or "") in (decision.doubt or "")
