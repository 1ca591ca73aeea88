"""Counts and lists as a sentence has them."""

from collections.abc import Iterable

MOST_NAMED = 8


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], word: str = "and", most: int = MOST_NAMED) -> str:
    names = list(map(str, items))
    *first, last = [*names[: most - 1], f"{len(names) - most + 1} more"] if len(names) > most else names
    return f"{', '.join(first)} {word} {last}" if first else last


def batch_sizes(widths: Iterable[int]) -> str:
    widths = sorted(set(widths))
    return f"batch size{'s' if len(widths) > 1 else ''} {listed(widths)}"
