"""Each cell's ratio to its own k=0 reference, and the intervals that the scatter between visits gives.

Where a cell took turns with its reference, the ratio's own scatter is its noise. Where it could not, as on a
server, the two are as independent as any two visits, and their noise adds.
"""

import math
from statistics import geometric_mean
from typing import Any

import polars as pl

from speccost.timing.scatter import Sample, Scatter

Rows = list[dict[str, Any]]  # a cell's visits
RATIOS = {"cost_ratio": ("wall_ms", "reference_ms"), "energy_ratio": ("step_j", "reference_j")}
FIGURES = ("wall_ms", "step_j", "tokens_per_step")
SCHEMA = pl.Schema(
    dict.fromkeys(("n", "k"), pl.Int64())
    | dict.fromkeys((*RATIOS, *(f"{name}_spread" for name in (*FIGURES, *RATIOS))), pl.Float64())
)


def _samples(rows: Rows, name: str) -> list[Sample]:
    return [
        Sample(row["process"], row[name], (margin := row.get(f"{name}_margin")) and margin / row[name])
        for row in rows
        if row[name]
    ]


def _ratios(rows: Rows, name: str) -> list[Sample]:
    own, reference = RATIOS[name]
    return [
        Sample(row["process"], row[own] / row[reference], row["ratio_margin"])
        for row in rows
        if row[own] and row[reference]
    ]


def between_visits(visits: pl.DataFrame) -> pl.DataFrame:
    """A `_spread` is half the 95% interval of the figure's logarithm."""
    cells: dict[tuple[int, int], Rows] = {}
    for row in visits.filter(~pl.col("is_set_aside")).iter_rows(named=True):
        cells.setdefault((row["n"], row["k"]), []).append(row)
    paired = {at for at, rows in cells.items() if all(row["took_turns"] for row in rows)}
    pools = {name: Scatter(_samples(rows, name) for rows in cells.values()) for name in FIGURES[:2]}
    pools["tokens_per_step"] = Scatter(
        _samples(rows, "tokens_per_step") for (_, k), rows in cells.items() if k
    )
    pools |= {name: Scatter(_ratios(cells[at], name) for at in sorted(paired)) for name in RATIOS}
    table = []
    for (n, k), rows in cells.items():
        found: dict[str, Any] = {"n": n, "k": k}
        found |= {f"{name}_spread": pools[name].margin(_samples(rows, name)) for name in FIGURES}
        for name, (own, reference) in RATIOS.items():
            if not (ratios := _ratios(rows, name)):
                continue
            found[name] = geometric_mean(each.value for each in ratios)
            if (n, k) in paired:
                found[f"{name}_spread"] = pools[name].margin(ratios)
            elif None not in (both := (found[f"{own}_spread"], pools[own].margin(_samples(rows, reference)))):
                found[f"{name}_spread"] = math.hypot(both[0], both[1] or 0)
        table.append(found)
    return pl.DataFrame(table, SCHEMA)
