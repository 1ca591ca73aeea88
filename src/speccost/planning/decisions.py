"""What the planner weighs and what it says."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Self

import polars as pl

# Each metric's column in the plan. Lower is better.
METRICS = {"latency": "ms_per_token", "energy": "j_per_token", "stall": "p95_ms", "memory": "memory_mib"}


class Reason(StrEnum):
    COMMITTED = "committed"
    REGRESSED_LATENCY = "regressed-latency"
    REGRESSED_ENERGY = "regressed-energy"
    REGRESSED_STALL = "regressed-stall"
    REGRESSED_MEMORY = "regressed-memory"
    NO_IMPROVEMENT = "no-improvement"
    INFEASIBLE = "infeasible"
    BUDGET_EXHAUSTED = "budget-exhausted"
    NOT_CONTIGUOUS = "not-contiguous"
    SUBSUMED = "subsumed"


@dataclass(frozen=True)
class Remark:
    n: int
    k: int
    reason: Reason
    against_k: int  # the choice that the candidate had to beat
    delta: dict[str, float]  # the candidate's metrics less that choice's
    budget_left: int | None
    detail: str

    @property
    def kind(self) -> str:
        return "applied" if self.reason == Reason.COMMITTED else "missed"

    def to_json(self) -> str:
        return json.dumps({"n": self.n, "k": self.k, "kind": self.kind} | asdict(self), allow_nan=False)

    @classmethod
    def from_json(cls, line: str) -> Self:
        fields = json.loads(line)
        del fields["kind"]
        return cls(**fields | {"reason": Reason(fields["reason"])})


@dataclass(frozen=True)
class Candidate:
    """One row of the cost table. A metric that was not measured is absent."""

    k: int
    unmeasured: Reason | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    step_noise: dict[str, float] = field(default_factory=dict)  # half an interval, as a share of the cost
    token_noise: float | None = None
    acceptance_source: str | None = None

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self:
        if row["status"] != "measured":
            return cls(row["k"], Reason(row["reason"] if row["status"] == "skipped" else row["status"]))
        tokens = row["tokens_per_step"]
        metrics = {
            "latency": tokens and row["wall_ms"] / tokens,
            "energy": tokens and row["step_j"] and row["step_j"] / (tokens * row["n"]),
            "stall": row["p95_ms"],
            "memory": row["peak_memory_mib"],
        }
        noise = {
            name: row[f"{column}_high"] / row[column] - 1
            for name, column in (("latency", "wall_ms"), ("energy", "step_j"), ("tokens", "tokens_per_step"))
            if row[f"{column}_high"] is not None
        }
        token_noise = noise.pop("tokens", None)
        known = {name: value for name, value in metrics.items() if value}
        return cls(row["k"], None, known, noise, token_noise, row["acceptance_source"])


def candidates_by_width(table: pl.DataFrame) -> dict[int, list[Candidate]]:
    widths: dict[int, list[Candidate]] = {}
    for row in table.sort("n", "k").iter_rows(named=True):
        widths.setdefault(row["n"], []).append(Candidate.of(row))
    return widths
