"""Tables of text, and how figures are written in them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from speccost.core.estimate import Estimate

UNKNOWN = "-"
T = TypeVar("T")


class Grid(NamedTuple):
    heads: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]]) -> "Grid":
        """Takes rows of figures by their heads, and leaves out the columns that hold nothing."""
        rows = list(rows)
        texts = [list(map(figure, row.values())) for row in rows]
        return cls(list(rows[0]) if rows else [], texts).without_empty_columns()

    def without_empty_columns(self) -> Self:
        kept = [at for at in range(len(self.heads)) if any(row[at] != UNKNOWN for row in self.rows)]
        return type(self)([self.heads[at] for at in kept], [[row[at] for at in kept] for row in self.rows])


def figure(value: Any, digits: int = 4) -> str:
    """Writes an estimate with its interval, where that is more than a point."""
    if isinstance(value, Estimate):
        middle, low, high = (figure(each, 3) for each in value)
        return (
            middle
            if low in (UNKNOWN, high)
            else f"{middle} ({low} {'or more' if high in (UNKNOWN, 'inf') else f'to {high}'})"
        )
    if value is None:
        return UNKNOWN
    if not isinstance(value, float) or not math.isfinite(value) or not value:
        return f"{value:g}" if isinstance(value, float) else str(value)
    return f"{value:,.{min(max(digits - 1 - math.floor(math.log10(abs(value))), 0), 6)}f}"


def gain(value: Estimate | float | None) -> str:
    return UNKNOWN if not value else (value if isinstance(value, Estimate) else Estimate(value)).as_gain


def some(values: Sequence[T], most: int) -> list[T]:
    """Returns at most `most` of them, evenly spread, with both ends."""
    count = min(most, len(values))
    return [values[round(index * (len(values) - 1) / max(count - 1, 1))] for index in range(count)]
