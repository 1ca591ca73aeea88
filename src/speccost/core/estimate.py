"""A figure with its 95% interval."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

ENDS = ("", "_low", "_high")


def with_ends(*names: str) -> list[str]:
    """Returns the three columns in which a table holds each of these figures."""
    return [name + end for name in names for end in ENDS]


class Estimate(NamedTuple):
    """An end that is not known is None. A spread is half the interval of the figure's logarithm."""

    value: float | int  # so that a count stays whole when it is read back
    low: float | int | None = None
    high: float | int | None = None

    @classmethod
    def around(cls, value: float, spread: float | None) -> Self:
        if not spread or not math.isfinite(spread):
            return cls(value)
        return cls(value, value * math.exp(-spread), value * math.exp(spread))

    @classmethod
    def of(cls, row: Mapping[str, Any], name: str) -> Self | None:
        return cls(*map(row.get, with_ends(name))) if row.get(name) else None  # type: ignore[arg-type]

    @property
    def spread(self) -> float | None:
        return math.log(self.high / self.value) if self.high else None

    def over(self, other: "Estimate") -> "Estimate":
        """Returns the ratio to a figure whose error is independent of this one's."""
        ours, theirs = self.spread, other.spread
        spread = None if ours is None or theirs is None else math.hypot(ours, theirs)
        return Estimate.around(self.value / other.value, spread)

    @property
    def as_gain(self) -> str:
        return f"{self.value:.2f}x" + (f" ({self.low:.2f} to {self.high:.2f})" if self.high else "")


def columns(**figures: Estimate | None) -> dict[str, float | None]:
    """Returns the figures as a table's row holds them."""
    return {
        column: part
        for name, figure in figures.items()
        for column, part in zip(with_ends(name), figure or (None,) * 3, strict=True)
    }
