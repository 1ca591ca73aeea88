"""What a run prints: one table, what `confirm` measured, and the answer."""

import textwrap
from collections.abc import Sequence

from speccost.decision.recommend import Recommendation
from speccost.report import tables
from speccost.report.block import block_of
from speccost.report.evidence import Evidence
from speccost.report.grid import Grid
from speccost.subjects.kind import RESULTS

MOST_ROWS = 120


def _say(text: str = "", indent: str = "") -> None:
    """A device's name comes from other people's files, and must not steer the terminal."""
    lines = (
        "".join(letter if letter.isprintable() else " " for letter in line).rstrip()
        for line in text.split("\n")
    )
    print(textwrap.indent("\n".join(lines), indent))


def _laid_out(grid: Grid) -> str:
    """No column is cut to fit the terminal, since a number that is cut short is a wrong number."""
    rows = [grid.heads, *grid.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_text = [
        sum(cell[:1].isalpha() or not cell for cell in each) * 2 > len(each)
        for each in zip(*grid.rows, strict=True)
    ]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if text else cell.rjust(width)
            for cell, width, text in zip(row, widths, is_text, strict=True)
        )
        for row in rows
    )


def print_grid(title: str, grid: Grid, most_rows: int | None = None) -> None:
    _say(f"\n{title}")
    if grid.rows:
        _say(_laid_out(Grid(grid.heads, grid.rows[:most_rows])), "  ")
    if most_rows and len(grid.rows) > most_rows:
        _say(f"The report has {len(grid.rows) - most_rows} more rows.", "  ")


def print_answer(recommendation: Recommendation, subjects: Sequence[Evidence]) -> None:
    best = subjects[0]
    if recommendation.by_subject:
        print_grid("The subjects, with the best first", tables.subjects(recommendation))
    else:
        title = f"{best.study.name}: the {'predicted ' if best.scenario.is_predicted else ''}cost of one step"
        drafter = (
            f" with {best.recommendation.plain.draft_name}" if len(best.chosen) < len(best.variants) else ""
        )
        print_grid(
            title + drafter,
            tables.costs([table for _, table in best.chosen], recommendation.choice),
            MOST_ROWS,
        )
    for each in subjects:
        for title, grid in tables.confirmations(each):
            print_grid(f"{each.study.name}: {title}", grid)
    block = block_of(recommendation, best)
    _say(f"\nReport: {RESULTS.absolute() / 'report.html'}\n\n{block.title}")
    table = [_laid_out(block.grid)] if block.grid.rows else []
    parts = (
        "\n".join(block.lines),
        *table,
        "\n".join(f"Note: {each}" for each in block.notes),
        "\n".join(block.closing),
    )
    _say("\n\n".join(filter(None, parts)), "  ")
