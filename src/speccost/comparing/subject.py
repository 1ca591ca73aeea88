"""One subject in two runs: what can be set side by side, and what stands in the way."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from speccost.comparing.cells import CellPair
from speccost.comparing.changes import Change
from speccost.comparing.pairing import LEAST_PAIRS, PairedChange, paired_changes, pairs_of
from speccost.comparing.runs import Drafting, Run, Traced, draftings_in, has_contexts, matched
from speccost.core.record import differences
from speccost.core.words import counted, listed
from speccost.tables.table import CostTable

BETWEEN = "A difference may come from that, and not from the drafter."


def _name(before: Drafting | None, after: Drafting | None, with_context: bool) -> str:
    sides = [each for each in (after, before) if each]
    drafts = " against ".join(dict.fromkeys(each.draft or "no drafter" for each in sides))
    return f"{drafts}, context {sides[0].context}" if with_context else drafts


def _conditions(drafting: Drafting, traced: Traced) -> dict[str, Any]:
    """Returns what acceptance depends on beside the drafter and the prompts, by the words that name it."""
    setup, settings = traced.provenance.get("setup", {}), traced.provenance.get("settings", {})
    return {
        "sampling": (traced.provenance.get("conditions") or {}).get("sampling"),
        "engines": setup.get("server", "the built-in engine"),
        "limits on an answer's tokens": settings.get("acceptance_tokens"),
        "contexts": drafting.context if settings.get("is_fitted") else "the prompts' own",
    }


def _targets(*sides: Traced) -> list[str]:
    """Names each side's target. The names are equal if the targets are, as for one model's files in two places."""
    names, contents = [], []
    for traced in sides:
        setup, inputs = traced.provenance.get("setup", {}), traced.provenance.get("inputs", {})
        model, revision = setup.get("model"), setup.get("model_revision")
        names.append(f"{model} at revision {revision[:8]}" if revision else str(model))
        contents.append(inputs.get("target") or inputs.get(f"file {model}"))
    if not all(contents):
        return names
    if len(set(contents)) == 1:
        return names[:1] * len(names)
    return [f"{name} (files {content[:8]})" for name, content in zip(names, contents, strict=True)]


def _unlike(old: tuple[Drafting, Traced], new: tuple[Drafting, Traced]) -> Iterator[str]:
    first, second = _conditions(*old), _conditions(*new)
    first["targets"], second["targets"] = _targets(old[1], new[1])
    for what in first:
        if first[what] != second[what]:
            yield f"The runs used different {what}: {first[what]} in A, and {second[what]} in B. {BETWEEN}"
    if (measurement := old[1].provenance.get("id")) and measurement == new[1].provenance.get("id"):
        yield f"A and B hold one and the same measurement of {new[0].draft or 'acceptance'}."


@dataclass
class Comparison:
    name: str
    cells: list[CellPair] = field(default_factory=list)
    acceptance: dict[str, list[PairedChange]] = field(default_factory=dict)  # by the drafters' names
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what A has and B cannot be checked for

    @property
    def paired(self) -> list[Change]:
        return [each.change for own in self.acceptance.values() for each in own]

    @property
    def changes(self) -> list[Change]:
        return [*self.paired, *(change for cell in self.cells for change in cell.changes.values())]

    def add_costs(self, before: CostTable, after: CostTable) -> None:
        old, new = draftings_in(before.frame), draftings_in(after.frame)
        both: list[tuple[Drafting | None, Drafting | None]] = list(matched(old, new))
        lost = [each for each in old if each not in (first for first, _ in both)]
        both += [(each, None) for each in lost]
        both += [(None, each) for each in new if each not in (second for _, second in both)]
        for pair in both:
            name = _name(*pair, has_contexts(old, new)) if len(both) > 1 else ""
            first, second = (
                {(row["n"], row["k"]): row for row in drafting.rows_of(table.frame).to_dicts()}
                if drafting
                else {}
                for drafting, table in zip(pair, (before, after), strict=True)
            )
            self.cells += [
                CellPair(name, *at, first.get(at), second.get(at)) for at in sorted(first | second)
            ]
        self._add_lost(lost, has_contexts(old, new))
        for part in ("setup", "settings"):
            if changed := differences(getattr(after.provenance, part), getattr(before.provenance, part)):
                self.notes.append(f"B's {part} against A's: {changed}")

    def _add_lost(self, lost: Collection[Drafting], with_context: bool) -> None:
        names = (_name(each, None, with_context) for each in lost)
        self.gaps += [f"B has nothing to set against A's {name}." for name in names]

    def add_acceptance(self, before: dict[Drafting, Traced], after: dict[Drafting, Traced]) -> list[str]:
        """Pairs the prompts of each two drafters, and returns the reasons why some cannot be paired."""
        both, with_context, obstacles = matched(before, after), has_contexts(before, after), []
        self._add_lost([each for each in before if each not in dict(both)], with_context)
        for each in after:
            if each not in (second for _, second in both):
                self.notes.append(f"{_name(None, each, with_context)} is only in B, and was not compared.")
        for old, new in both:
            self.notes += _unlike((old, before[old]), (new, after[new]))
            if obstacle := self._pair(_name(old, new, with_context), before[old], after[new]):
                obstacles.append(obstacle)
        return obstacles

    def _pair(self, name: str, before: Traced, after: Traced) -> str | None:
        by_row = not (before.identities and after.identities)
        if by_row and not (before.prompts_content and before.prompts_content == after.prompts_content):
            return "the prompt files differ, and an earlier release did not store which prompts it used"
        counts = {k: (before.at(k, by_row), after.at(k, by_row)) for k in before.depths if k in after.depths}
        if not counts:
            return f"A has k={listed(sorted(before.depths))}, and B has k={listed(sorted(after.depths))}"
        found = paired_changes({k: pairs_of(*both) for k, both in counts.items()})
        shared = max((each.prompts for each in found), default=0)
        old, new = (
            {prompt for both in counts.values() for each in both[side] for prompt in each.prompts}
            for side in (0, 1)
        )
        unlike = "the runs used different prompts: " * (old != new)
        sizes = (
            f"{unlike}A has {counted(len(old), 'prompt')}, B has {len(new):,}, and {shared:,} can be paired"
        )
        judged = {each.k for each in found if each.change.group == "depth" and each.change.spread is not None}
        if not judged:
            return f"{sizes}. It takes {LEAST_PAIRS} prompts, or batches of a server, with steps in both runs"
        self.acceptance[name] = found
        if unlike or shared < len(old):
            self.notes.append(f"{sizes[0].upper()}{sizes[1:]}. The figures are for those alone.")
        if left_out := sorted(set(before.depths) ^ set(after.depths)):
            self.notes.append(f"Acceptance at k={listed(left_out)} is in one run only, and was not compared.")
        if lost := [
            k for k, (own, _) in counts.items() if k not in judged and any(each.steps for each in own)
        ]:
            self.gaps.append(f"{name} has too few steps at k={listed(sorted(lost))} to be compared there.")
        return None


def _prompts_of(table: CostTable) -> str | None:
    """Returns the fingerprint of the prompt file. The table of a list has none, and format 1 had it elsewhere."""
    provenance = table.provenance
    return provenance.conditions.prompts_content or provenance.settings.get("inputs", {}).get("prompts")


def _measured_at(traces: dict[Drafting, Traced]) -> str:
    return max((each.provenance.get("time", "") for each in traces.values()), default="")


def compared(name: str, before: Run, after: Run) -> Comparison:
    """Takes the acceptance that B measured last, and if it can, A's of the same kind, which shares most prompts."""
    found, obstacles = Comparison(name), []
    is_full = _measured_at(after.full) > _measured_at(after.alone) or not after.alone
    old, new = (
        (before.full or before.alone, after.full) if is_full else (before.alone or before.full, after.alone)
    )
    if old and new:
        obstacles = found.add_acceptance(old, new)
    elif old or new:
        obstacles = [f"{'B' if old else 'A'} has no acceptance that was counted by prompt"]
    has_fallback = False
    if before.costs and after.costs:
        found.add_costs(before.costs, after.costs)
        files = {each.prompts_content for each in (*old.values(), *new.values())}
        files |= {_prompts_of(before.costs), _prompts_of(after.costs)}
        has_fallback = not found.acceptance and len(files - {None}) < 2
        for cell in found.cells:
            cell.note_changes(with_tokens=has_fallback)
        if not (found.acceptance or has_fallback or obstacles):
            obstacles = ["the prompt files differ"]
    elif before.costs or after.costs:
        found.notes.append(f"Only {'A' if before.costs else 'B'} has costs, so they were not compared.")
    for obstacle in obstacles:
        said = f"Acceptance cannot be paired: {obstacle}."
        if has_fallback:
            found.notes.append(f"{said} Only the cost tables' tokens per step were compared.")
        else:
            found.gaps.append(said)
    found.notes, found.gaps = list(dict.fromkeys(found.notes)), list(dict.fromkeys(found.gaps))
    return found
