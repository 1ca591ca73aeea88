"""Which of a sweep's visits stand out, and whether each is still to be checked or is set aside."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from speccost.core.record import Key, Result, Visit
from speccost.timing.outliers import outliers

TIMES_PRECISION = 5  # the least by which a visit stands out


class Review(NamedTuple):
    """Both hold the index of a visit, by its record."""

    suspect: dict[Key, int]
    set_aside: dict[Key, int]


def _costs(result: Result | None) -> dict[str, float]:
    costs = {"ms": result.wall_ms, **result.step_j} if result else {}
    return {name: cost for name, cost in costs.items() if cost}


def _figures(visit: Visit) -> dict[str, float]:
    own, plain = _costs(visit.result), _costs(visit.reference)
    return own | {f"{name} ratio": own[name] / plain[name] for name in own if name in plain}


def review(visits: Mapping[Key, Sequence[Visit]], planned: int, precision: float) -> Review:
    """A visit is set aside once a later one has been made, and twice as many others agree as were planned beside it.

    A cell's repeats are judged together, so a speed that shows once in each of two repeats has recurred.
    """
    places: dict[tuple[int, int], list[tuple[Key, int]]] = defaultdict(list)
    for key in sorted(visits):
        places[key.n, key.k] += [(key, index) for index in range(len(visits[key]))]
    figures = {cell: [_figures(visits[key][index]) for key, index in own] for cell, own in places.items()}
    odd: dict[tuple[int, int], int] = {}
    for name in sorted({name for own in figures.values() for each in own for name in each}):
        series = {
            cell: [each[name] for each in own]
            for cell, own in figures.items()
            if all(name in each for each in own)
        }
        odd |= outliers(series, TIMES_PRECISION * precision)
    found = Review({}, {})
    for cell, at in odd.items():
        (key, index), others = places[cell][at], len(places[cell]) - 1
        is_checked = at < others >= 2 * (planned - 1)
        (found.set_aside if is_checked else found.suspect)[key] = index
    return found
