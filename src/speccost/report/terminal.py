"""What a run prints: one table, what `confirm` measured, and the answer."""

from collections.abc import Sequence

from speccost.decision.recommend import Recommendation
from speccost.report import tables
from speccost.report.block import block_of
from speccost.report.evidence import Evidence
from speccost.report.grid import UNKNOWN, Grid
from speccost.subjects.kind import RESULTS

MOST_ROWS = 120


def say(text: str, indent: str = "") -> None:
    """A device's name comes from other people's files, and must not steer the terminal."""
    for line in text.split("\n"):
        print((indent + "".join(letter if letter.isprintable() else " " for letter in line)).rstrip())


def _laid_out(grid: Grid) -> str:
    """No column is cut to fit the terminal, since a number that is cut short is a wrong number."""
    columns = []
    for column in zip(grid.heads, *grid.rows, strict=True):
        has_figures = 2 * sum(cell[:1].isdigit() or cell == UNKNOWN for cell in column[1:]) >= len(grid.rows)
        pad, width = str.rjust if has_figures else str.ljust, max(map(len, column))
        columns.append([pad(cell, width) for cell in column])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))


def print_grid(title: str, grid: Grid, most_rows: int | None = None) -> None:
    say(f"\n{title}")
    if grid.rows:
        say(_laid_out(Grid(grid.heads, grid.rows[:most_rows])), "  ")
    if most_rows and len(grid.rows) > most_rows:
        say(f"The report has {len(grid.rows) - most_rows} more rows.", "  ")


def print_answer(recommendation: Recommendation, subjects: Sequence[Evidence]) -> None:
    best = subjects[0]
    if recommendation.by_subject:
        print_grid("The subjects, with the best first", tables.subjects(recommendation))
    else:
        title = f"{best.study.name}: the {'predicted ' if best.scenario.is_predicted else ''}cost of one step"
        title += f" with {recommendation.plain.draft_name}" if len(best.chosen) < len(best.variants) else ""
        print_grid(title, tables.costs([table for _, table in best.chosen], recommendation.choice), MOST_ROWS)
    for each in subjects:
        for title, grid in tables.confirmations(each).items():
            print_grid(f"{each.study.name}: {title}", grid)
    block = block_of(recommendation, best)
    say(f"\nReport: {RESULTS.absolute() / 'report.html'}\n\n{block.title}")
    table, notes = (
        [_laid_out(block.grid)] if block.grid.rows else [],
        [f"Note: {each}" for each in block.notes],
    )
    say("\n\n".join("\n".join(part) for part in (block.lines, table, notes, block.closing) if part), "  ")
