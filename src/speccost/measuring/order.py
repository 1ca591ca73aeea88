"""The order in which a block's cells are visited: in rounds, each in a fresh process."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from speccost.core.files import digest
from speccost.core.record import ZERO_TIER, Key
from speccost.measuring.sweep import Sweep
from speccost.subjects.kind import ProcessStart


class PlannedVisit(NamedTuple):
    """One visit, and the sweeps that it serves: a server's k=0 serves all of its drafters."""

    key: Key
    sweeps: list[Sweep]
    rank: int  # a start's visits go by rank, also when one is tried again

    @property
    def name(self) -> str:
        first, variant = self.sweeps[0], self.sweeps[0].kind.variant
        if not variant or len(self.sweeps) == 1:
            return first.name
        return f"{variant.whole.name} (context {variant.context})" if variant.context else variant.whole.name


PlannedStart = tuple[ProcessStart, list[PlannedVisit]]


def reference_of(sweep: Sweep, key: Key) -> Key | None:
    """Returns the k=0 cell, where that is this one's reference and has to be started apart from it.

    That cell in turn is set against a schedule's tier of 0, where there is one.
    """
    if not key.k:
        return key._replace(k=ZERO_TIER) if sweep.kind.has_zero_tier else None
    kind, plain = sweep.kind, key._replace(k=0)
    return plain if kind.one_depth_a_start and kind.can_measure(key) and kind.can_measure(plain) else None


def starts(cells: Sequence[tuple[Sweep, Key]], further: int = 0) -> Iterator[PlannedStart]:
    """Yields each start with what to visit in it, references among them. It serves every context of one drafter.

    They are those of the planned rounds, or of the one further round with this number.
    """
    if not cells:
        return
    first = cells[0][0]
    is_apart = first.kind.one_depth_a_start

    def shuffled(*parts: object) -> str:
        """Adding cells does not reorder the others."""
        return digest([first.settings.seed, first.kind.subject.name, parts])

    # By repeat, then by the start's depth and drafter, then by cell and context.
    grouped: dict[int, dict[tuple[int | None, str], dict[tuple[Key, int], list[Sweep]]]] = {}
    for sweep, own in cells:
        variant = sweep.kind.variant
        drafter, context = (variant.drafter, variant.context) if variant else ("", None)
        for key in filter(None, (own, reference_of(sweep, own))):
            process = (key.k, drafter if key.k else "") if is_apart else (None, drafter)
            stops = grouped.setdefault(key.repeat, {}).setdefault(process, {})
            if sweep not in (served := stops.setdefault((key, context or 0), [])):
                served.append(sweep)

    for repeat, visit in product(sorted(grouped), [further] if further else range(1, first.kind.visits + 1)):
        decides = first.is_pruned and visit == 1  # from shallow to deep
        processes = sorted(grouped[repeat], key=lambda each: each if decides else shuffled(each, repeat))
        # k=0 starts first and last, so that any drift over the sweep shows between its visits.
        for depth, drafter in sorted(processes, key=lambda each: bool(each[0]) == bool(visit % 2)):
            stops = grouped[repeat][depth, drafter]
            # k=0 comes first, before the process holds a drafter that would count as its memory.
            order = [
                PlannedVisit(key, stops[key, context], key.k if decides else bool(key.k))
                for key, context in sorted(stops, key=lambda each: shuffled(each, visit))
            ]
            yield ProcessStart(repeat, visit, depth, drafter), sorted(order, key=lambda stop: stop.rank)
