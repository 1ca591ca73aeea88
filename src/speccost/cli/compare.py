"""speccost compare: two runs side by side, cell by cell and prompt by prompt."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from speccost.comparing.cells import COMPARED, CellPair
from speccost.comparing.changes import FALSE_ALARM_RATE, FLOOR, judge
from speccost.comparing.pairing import PairedChange
from speccost.comparing.runs import is_a_subjects, runs_in
from speccost.comparing.subject import Comparison, compared
from speccost.core.errors import Refusal
from speccost.core.words import counted
from speccost.report.acceptance import NO_CATEGORY
from speccost.report.grid import UNKNOWN, Grid, figure
from speccost.report.terminal import print_grid, say

STATUSES = """With --regressions-only it exits with 1 if B is clearly worse, with 2 if something of A's could not be
compared, and otherwise with 0."""


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("speccost compare", description=__doc__, epilog=STATUSES)
    parser.add_argument(
        "a", type=Path, metavar="A", help="the results of a full run or of `speccost acceptance`"
    )
    parser.add_argument("b", type=Path, metavar="B", help="the results to judge against A's")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 if a cell or acceptance differs, or a subject is on one side only",
    )
    parser.add_argument(
        "--regressions-only", action="store_true", help="check, but fail only on a clear change for the worse"
    )
    parser.add_argument(
        "--floor", type=float, default=FLOOR, help=f"the least change that counts (default {FLOOR})"
    )
    parser.add_argument(
        "--false-alarm-rate",
        type=float,
        default=FALSE_ALARM_RATE,
        metavar="RATE",
        help=f"how often noise alone may make anything look worse (default {FALSE_ALARM_RATE})",
    )
    options = parser.parse_args(arguments)
    if not 0 <= options.floor < math.inf:
        parser.error("--floor must be 0 or more")
    if not 1e-9 <= options.false_alarm_rate < 0.5:
        parser.error("--false-alarm-rate must be above 0 and below 0.5, such as 0.05")
    return options


def _cell_row(cell: CellPair, marks: Sequence[str]) -> list[str]:
    texts = []
    for column in COMPARED:
        old, new = (row[column] for row in cell.priced) if cell.priced else (None, None)
        texts += [figure(old), figure(new), f"{new / old - 1:+.1%}" if old and new else UNKNOWN]
    return [cell.drafters, str(cell.n), str(cell.k), *texts, ", ".join(marks)]


def _paired_row(paired: PairedChange) -> dict[str, object]:
    k, category, prompts, change = paired
    ratio, spread, noise = change.after / change.before, change.spread, change.noise
    ends = [f"{ratio * math.exp(sign * spread) - 1:+.1%}" for sign in (-1, 1)] if spread is not None else []
    return {
        "category": "(all)" if change.group == "depth" else category or NO_CATEGORY,
        **{"k": k, "prompts": prompts, "A": change.before, "B": change.after},
        **{"change": f"{ratio - 1:+.1%}", "95% interval": " to ".join(ends) or None},
        "least loss that counts": None if noise is None else f"{-math.expm1(-noise):.1%}",
        "B is": "not judged: too few prompts" if noise is None else change.verdict,
    }


def _show(found: Comparison, options: argparse.Namespace) -> int:
    """Prints one subject's tables, and returns how many cells it marked."""
    is_gate = options.regressions_only
    marks = [cell.regressions if is_gate else cell.differences(options.floor) for cell in found.cells]
    if found.cells:
        heads = [head for unit in COMPARED.values() for head in (f"A {unit}", f"B {unit}", "change")]
        heads = ["", "n", "k", *heads, "worse in" if is_gate else "differs in"]
        print_grid(found.name, Grid(heads, list(map(_cell_row, found.cells, marks))).without_empty_columns())
    for drafters, changes in found.acceptance.items():
        print_grid(
            f"{found.name}: acceptance length of {drafters}, paired", Grid.of(map(_paired_row, changes))
        )
    if found.notes:
        say("\n".join(["", *(f"{found.name}: {note}" for note in found.notes)]))
    return sum(map(bool, marks))


def _gate(subjects: Sequence[Comparison], marked: int, only_in_a: bool, rate: float) -> int:
    changes = [change for each in subjects for change in each.changes]
    judged = sum(change.noise is not None for change in changes)
    worse = sum(change.verdict == "worse" for each in subjects for change in each.paired)
    cells = [cell for each in subjects for cell in each.cells]
    if unpriced := sum(
        cell.statuses[0] != "absent" and cell.statuses[1] in ("absent", "skipped") for cell in cells
    ):
        print(f"B did not measure {unpriced} of A's cells.")
    if judged < len(changes):
        print(f"{len(changes) - judged} of the {len(changes)} figures have no interval, and were not judged.")
    basis = f"{counted(judged, 'comparison')}, allowing {100 * rate:g}% false alarms in all"
    if worse or marked:
        parts = [
            counted(count, noun) for count, noun in ((worse, "acceptance figure"), (marked, "cell")) if count
        ]
        print(f"Failed: B is clearly worse than A in {' and '.join(parts)} ({basis}).")
        return 1
    if only_in_a or any(each.gaps for each in subjects):
        print("Not checked: something of A's could not be compared, as above.")
        return 2
    print(f"Passed: B is not clearly worse than A ({basis}).")
    return 0


def compare(arguments: list[str]) -> int:
    options = _options(arguments)
    first, second = runs_in(options.a), runs_in(options.b)
    if is_a_subjects(options.a) and is_a_subjects(options.b):
        second = dict(zip(first, second.values(), strict=True))
    if not first.keys() & second.keys():
        raise Refusal(
            f"no subject is in both: A has {', '.join(first)}, and B has {', '.join(second)}. To compare two "
            "subjects of different names, give their own folders"
        )
    subjects = [compared(name, first[name], second[name]) for name in sorted(first.keys() & second.keys())]
    judge([change for each in subjects for change in each.changes], options.false_alarm_rate, options.floor)
    marked, unmatched = sum(_show(each, options) for each in subjects), sorted(first.keys() ^ second.keys())
    print()
    for each in subjects:
        if (
            options.regressions_only
            and not each.gaps
            and all(change.noise is None for change in each.changes)
        ):
            each.gaps.append("No figure has an interval in both runs, so none can be told from noise.")
        for gap in each.gaps:
            say(f"{each.name}: {gap}")
    for name in unmatched:
        say(f"{name} is only in {'A' if name in first else 'B'}, and was not compared.")
    if options.regressions_only:
        return _gate(subjects, marked, bool(first.keys() - second.keys()), options.false_alarm_rate)
    paired = [change for each in subjects for change in each.paired]
    differing = sum(bool(change.verdict) for change in paired)
    if any(each.cells for each in subjects):
        print(f"{marked} cells differ by more than the noise.")
    if paired:
        print(f"{differing} acceptance figures differ by more than the noise.")
    lacks_figures = any(each.gaps and not each.cells for each in subjects)
    return int(options.check and bool(marked or differing or unmatched or lacks_figures))
