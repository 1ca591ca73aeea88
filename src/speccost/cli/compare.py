"""speccost compare: two result folders side by side, cell by cell."""

import argparse
import math
from pathlib import Path
from typing import Any

from speccost.core.errors import Refusal
from speccost.core.provenance import Provenance
from speccost.core.record import PRICED, differences
from speccost.report.grid import Grid, figure
from speccost.report.terminal import print_grid
from speccost.tables.table import CostTable

COMPARED = {"wall_ms": "ms", "step_j": "J", "tokens_per_step": "tokens", "speedup": "speedup"}
TABLE = "cost_table.parquet"
Row = dict[str, Any]


def _is_retired(file: Path, folder: Path) -> bool:
    return file.parent == folder / "outdated" and any(
        (folder / name).exists() for name in ("cells", "variants")
    )


def _by_cell(rows: list[Row]) -> dict[tuple[str, int, int], Row]:
    """The first part of a key names the variant, where the table has several."""
    names = [f"{row['draft']} {row['context']}" for row in rows]
    is_listed = len(set(names)) > 1
    return {
        (name if is_listed else "", row["n"], row["k"]): row for name, row in zip(names, rows, strict=True)
    }


def _tables(folder: Path) -> dict[str, tuple[dict[tuple[str, int, int], Row], Provenance]]:
    """Returns by subject the tables in a subject's folder, a results folder, or the folder that holds one."""
    for pattern in (TABLE, f"results/*/{TABLE}", f"*/{TABLE}"):
        if files := [file for file in sorted(folder.glob(pattern)) if not _is_retired(file, folder)]:
            tables = {file.absolute().parent.name: CostTable.read(file) for file in files}
            return {name: (_by_cell(frame.to_dicts()), each) for name, (frame, each) in tables.items()}
    raise Refusal(f"there is no {TABLE} in {folder} or its subjects' folders")


def _compare_cell(before: Row | None, after: Row | None, floor: float) -> tuple[list[str], list[str]]:
    """Returns each figure's pair and change, and what differs."""
    statuses = [row["status"] if row else "absent" for row in (before, after)]
    if not (before and after and set(statuses) <= set(PRICED)):
        return [figure(None)] * 3 * len(COMPARED), [" to ".join(statuses)] * (statuses[0] != statuses[1])
    texts, differing = [], []
    for column, unit in COMPARED.items():
        old, new = before[column], after[column]
        texts += [figure(old), figure(new), f"{new / old - 1:+.1%}" if old and new else figure(None)]
        if old and new:
            highs = ((row[f"{column}_high"] or row[column]) - row[column] for row in (before, after))
            # Two predictions share their error, so it cannot explain a difference between them.
            noise = 0 if set(statuses) == {"predicted"} else math.hypot(*highs)
            differing += [unit] * (abs(new - old) > max(noise, floor * old))
        elif (old or new) and column != "speedup":  # format 1 has none, and it follows from the others
            differing.append(f"{unit} on one side only")
    return texts, differing


def compare(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("speccost compare", description=__doc__)
    parser.add_argument("a", type=Path, metavar="A")
    parser.add_argument("b", type=Path, metavar="B")
    parser.add_argument(
        "--check", action="store_true", help="exit with 1 if a cell differs, or a subject is on one side only"
    )
    parser.add_argument(
        "--floor", type=float, default=0.01, help="the least change that counts (default 0.01)"
    )
    options = parser.parse_args(arguments)
    if not 0 <= options.floor < math.inf:
        parser.error("--floor must be 0 or more")
    first, second = _tables(options.a), _tables(options.b)
    if all((folder / TABLE).exists() for folder in (options.a, options.b)):
        second = dict(zip(first, second.values(), strict=True))
    if not first.keys() & second.keys():
        raise Refusal(
            f"no subject is in both: A has {', '.join(first)}, and B has {', '.join(second)}. To compare two "
            "subjects of different names, give their own folders"
        )
    differing, unmatched = 0, sorted(first.keys() ^ second.keys())
    heads = [
        "",
        "n",
        "k",
        *(head for unit in COMPARED.values() for head in (f"A {unit}", f"B {unit}", "change")),
        "differs in",
    ]
    for name in sorted(first.keys() & second.keys()):
        (before, old), (after, new), rows = first[name], second[name], []
        for cell in sorted(before.keys() | after.keys()):
            texts, marks = _compare_cell(before.get(cell), after.get(cell), options.floor)
            rows.append([*map(str, cell), *texts, ", ".join(marks)])
            differing += bool(marks)
        print_grid(name, Grid(heads, rows).without_empty_columns())
        for part in ("setup", "settings"):
            if changed := differences(getattr(new, part), getattr(old, part)):
                print(f"B's {part} against A's: {changed}")
    print(f"\n{differing} cells differ by more than the noise.")
    for name in unmatched:
        print(f"{name} is only in {'A' if name in first else 'B'}, and was not compared.")
    return int(options.check and bool(differing or unmatched))
