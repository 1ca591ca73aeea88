"""Cell records and their visits as frames, with the joules of one instrument."""

import math
from collections.abc import Sequence

import polars as pl

from speccost.core.record import Cell, Telemetry

INSTRUMENTS = ("counter", "power", "recorded")  # in order of preference
_FIGURES = ("wall_ms", "wall_ms_margin", "p95_ms", "draft_ms", "tokens_per_step", "tokens_per_step_margin")
_JOULES = ("step_j", "step_j_margin", "draft_j", "counter_j", "power_j")
SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("n", "k", "repeat"), pl.Int64()),
        **dict.fromkeys(("status", "reason"), pl.String()),
        **dict.fromkeys(("steps", "visits", "visits_set_aside"), pl.Int64()),
        **dict.fromkeys(_FIGURES + _JOULES, pl.Float64()),
        **dict.fromkeys(("draft_j_source", "samples_are"), pl.String()),
        **dict.fromkeys(Telemetry.model_fields, pl.Float64()),
        "throttle_reasons": pl.String(),
    }
)

VISITS = pl.Schema(
    {
        **dict.fromkeys(("n", "k", "repeat", "visit", "steps"), pl.Int64()),
        **dict.fromkeys(("process", "time"), pl.String()),
        **dict.fromkeys(("took_turns", "is_set_aside"), pl.Boolean()),
        **dict.fromkeys(("wall_ms", "wall_ms_margin", "reference_ms", "ratio_margin"), pl.Float64()),
        **dict.fromkeys(("step_j", "reference_j", "tokens_per_step", "tokens_per_step_margin"), pl.Float64()),
    }
)


def pick_instrument(cells: Sequence[Cell], energy: str, named: str) -> str | None:
    """The one instrument whose joules the table will hold. None makes it time-only."""
    metered = [cell for cell in cells if not cell.setup.get("meter", "none").startswith("none")]
    if energy == "off" or (energy == "auto" and not metered):
        return None
    seen = {instrument for cell in cells for instrument in cell.result.step_j}
    if named != "auto" and "recorded" not in seen:
        return named
    return next((instrument for instrument in INSTRUMENTS if instrument in seen), INSTRUMENTS[0])


def records_frame(cells: Sequence[Cell], instrument: str | None) -> pl.DataFrame:
    rows = []
    for cell in cells:
        result = cell.result
        row = cell.key._asdict() | dict(result) | dict(result.telemetry)
        row |= {f"{name}_j": result.step_j.get(name) for name in ("counter", "power")}
        if cell.visits:
            row |= {"visits": (kept := len(cell.kept_visits)), "visits_set_aside": len(cell.visits) - kept}
        step_j = row["step_j"] = result.step_j.get(instrument or "")
        row["draft_j"] = result.draft_j.get(instrument or "")
        if step_j is None:
            row["draft_j_source"] = None
        powers = [reading.power_margin for reading in result.readings.get("step", [])]
        if step_j and result.wall_ms and result.wall_ms_margin is not None and powers and None not in powers:
            shares = result.wall_ms_margin / result.wall_ms, max(power or 0 for power in powers)
            row["step_j_margin"] = step_j * math.hypot(*shares)
        rows.append([row.get(column) for column in SCHEMA])
    return pl.DataFrame(rows, SCHEMA, orient="row").sort("n", "k", "repeat")


def visits_frame(cells: Sequence[Cell], instrument: str | None) -> pl.DataFrame:
    rows = []
    for cell in cells:
        for index, visit in enumerate(cell.visits if cell.result.status == "measured" else [], 1):
            row = cell.key._asdict() | dict(visit.result) | dict(visit) | {"visit": index}
            row |= {"time": visit.run.get("time"), "step_j": visit.result.step_j.get(instrument or "")}
            if reference := visit.reference:
                row |= {
                    "reference_ms": reference.wall_ms,
                    "reference_j": reference.step_j.get(instrument or ""),
                }
            rows.append([row.get(column) for column in VISITS])
    return pl.DataFrame(rows, VISITS, orient="row").sort("n", "k", "repeat", "visit")


def over_repeats(*names: str) -> list[pl.Expr]:
    """A cell's figures: the mean of all its visits, or the median of single windows such as imported ones."""
    visits = pl.col("visits")

    def mean(figure: pl.Expr) -> pl.Expr:
        return ((figure * visits).sum() / visits.filter(figure.is_not_null()).sum()).fill_nan(None)

    return [
        pl.when(visits.is_not_null().any())
        .then(mean(pl.col(name)))
        .otherwise(pl.col(name).median())
        .alias(name)
        for name in names
    ]
