"""Which of a sweep's visits stand out, and whether each is still to be checked or is set aside."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from speccost.core.record import Key, Result, Visit
from speccost.subjects.kind import CellKind
from speccost.timing.outliers import outliers

TIMES_PRECISION = 5  # the least by which a visit stands out


class Review(NamedTuple):
    """Both hold the index of a visit, by its record."""

    suspect: dict[Key, int]
    set_aside: dict[Key, int]


def _costs(result: Result | None) -> dict[str, float]:
    costs = {"ms": result.wall_ms, **result.step_j} if result else {}
    return {name: cost for name, cost in costs.items() if cost}


def _unevenness(result: Result | None) -> float:
    return (
        result.wall_ms_margin / result.wall_ms if result and result.wall_ms_margin and result.wall_ms else 0
    )


def _figures(visit: Visit, least: float, recurring: float) -> dict[str, tuple[float, float]]:
    """Returns each figure, with the least by which it stands out.

    Slow steps inside its window excuse a visit, as far as other windows have them too: they are then the subject's own.
    """
    own, plain = _costs(visit.result), _costs(visit.reference)
    ratios = {f"{name} ratio": own[name] / plain[name] for name in own if name in plain}
    excused = min(max(_unevenness(visit.result), _unevenness(visit.reference)), 2 * recurring)
    return {name: (value, max(least, excused)) for name, value in (own | ratios).items()}


def review(visits: Mapping[Key, Sequence[Visit]], kind: CellKind[Any]) -> Review:
    """A visit is set aside once the cell has two more than were planned, and it is not the last of them.

    A cell's repeats are judged together, so a speed that shows once in each of two repeats has recurred.
    """
    places: dict[tuple[int, int], list[tuple[Key, int]]] = defaultdict(list)
    for key in sorted(visits):
        places[key.n, key.k] += [(key, index) for index in range(len(visits[key]))]
    least = TIMES_PRECISION * kind.settings.measure.precision
    recurring = sorted([0, 0, *(_unevenness(each.result) for own in visits.values() for each in own)])[-2]
    figures = {
        cell: [_figures(visits[key][index], least, recurring) for key, index in own]
        for cell, own in places.items()
    }
    odd: dict[tuple[int, int], int] = {}
    for name in sorted({name for own in figures.values() for each in own for name in each}):
        series = {
            cell: [each[name] for each in own]
            for cell, own in figures.items()
            if all(name in each for each in own)
        }
        odd |= outliers(series, lambda cell: cell[1] if kind.one_depth_a_start else cell)
    # On a server, a visit to k=0 is also the reference of every depth, and spoils their visits with it.
    spoiled = {
        n: visits[key][index].result
        for (n, k), at in odd.items()
        if not k
        for key, index in [places[n, k][at]]
    }
    for (n, k), own in places.items():
        for at, (key, index) in enumerate(own if k and n in spoiled else ()):
            if visits[key][index].reference == spoiled[n]:
                odd[n, k] = at
    found = Review({}, {})
    for cell, at in odd.items():
        (key, index), others = places[cell][at], len(places[cell]) - 1
        is_checked = at < others > kind.visits
        (found.set_aside if is_checked else found.suspect)[key] = index
    return found
