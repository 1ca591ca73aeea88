"""What a folder holds of each subject: its cost table and its acceptance, in any format.

Only tables are trusted to be current, since a run moves the stale ones aside and leaves a stale trace in its place.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from speccost.comparing.pairing import Counted
from speccost.core.errors import Refusal
from speccost.core.store import find_stamp, read_stamp
from speccost.measuring.acceptance_only import FOLDER
from speccost.tables.acceptance import counts_of, from_batches
from speccost.tables.table import CostTable, read_frame

COSTS, BY_PROMPT, BY_DEPTH = "cost_table.parquet", "by_prompt.parquet", "by_depth.parquet"
c = pl.col


class Drafting(NamedTuple):
    """One drafter at one context."""

    draft: str | None
    context: int | None

    def rows_of(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.filter(c("draft").eq_missing(self.draft), c("context").eq_missing(self.context))


def draftings_in(frame: pl.DataFrame) -> list[Drafting]:
    return [Drafting(*row) for row in frame.select(Drafting._fields).unique(maintain_order=True).rows()]


@dataclass(frozen=True)
class Traced:
    """The acceptance of one drafter at one context."""

    counts: pl.DataFrame  # k, rows, category, share, tokens, steps
    depths: Collection[int]  # that were asked for, whether or not they gave a figure
    identities: Mapping[int, str]  # by row. Earlier releases stored none
    provenance: dict[str, Any]

    @property
    def prompts_content(self) -> str | None:
        found: str | None = self.provenance.get("settings", {}).get("prompts_content")
        return found

    def at(self, depth: int, by_row: bool) -> list[Counted]:
        """`by_row` names each prompt by its row, which identifies it in a file with the same content."""
        own = self.counts.filter(c("k") == depth).select("rows", "category", "share", "tokens", "steps")
        return [
            Counted(tuple(str(row) if by_row else self.identities[row] for row in rows), *figures)
            for rows, *figures in own.iter_rows()
        ]


class Run(NamedTuple):
    costs: CostTable | None
    full: dict[Drafting, Traced]  # the acceptance behind those costs
    alone: dict[Drafting, Traced]  # of `speccost acceptance`


def _alone(folder: Path) -> dict[Drafting, Traced]:
    if not (folder / BY_PROMPT).exists():
        return {}
    by_prompt, by_depth, found = read_frame(folder / BY_PROMPT), read_frame(folder / BY_DEPTH), {}
    for variant in read_stamp(folder / BY_PROMPT).provenance["variants"]:
        drafting = Drafting(variant["draft"], variant["context"])
        own, depths = drafting.rows_of(by_prompt), drafting.rows_of(by_depth)["k"].to_list()
        identities = dict(own.select("row", "prompt").iter_rows())
        found[drafting] = Traced(
            own.with_columns(rows=pl.concat_list("row")), depths, identities, variant["trace"]
        )
    return found


def _behind(table: pl.DataFrame, path: Path) -> Traced | None:
    """Returns the trace, if it names its prompts and gives the tokens per step that the table has."""
    measured = table.filter(c("acceptance_source").is_in(["trace", "server"]))
    lengths = dict(measured.select("k", "tokens_per_step").iter_rows())
    if not (lengths and (stamp := find_stamp(path))):
        return None
    counts = counts_of(read_frame(path), max(lengths))
    if counts.is_empty() or counts["rows"].list.first().has_nulls():
        return None
    traced = dict(from_batches(counts).frame.select("k", "tokens_per_step").iter_rows())
    if not all(math.isclose(traced.get(k) or 0, length, rel_tol=1e-9) for k, length in lengths.items()):
        return None
    return Traced(
        counts, set(table["k"]) - {0}, dict(stamp.provenance.get("identities", [])), stamp.provenance
    )


def _full(folder: Path, costs: CostTable) -> Iterator[tuple[Drafting, Traced]]:
    """The folders of drafters that have left the list are still there, and are passed over."""
    places = {
        drafting: file.parent
        for file in folder.glob(f"variants/*/{COSTS}")
        for drafting in draftings_in(CostTable.read(file).frame)
    }
    for drafting in draftings_in(costs.frame):
        for place in (folder, places.get(drafting)):
            if place and (traced := _behind(drafting.rows_of(costs.frame), place / "acceptance.parquet")):
                yield drafting, traced
                break


def _run_in(folder: Path) -> Run:
    costs = CostTable.read(folder / COSTS) if (folder / COSTS).exists() else None
    return Run(costs, dict(_full(folder, costs)) if costs else {}, _alone(folder) or _alone(folder / FOLDER))


def is_a_subjects(folder: Path) -> bool:
    return any((folder / name).exists() for name in (COSTS, BY_PROMPT, f"{FOLDER}/{BY_PROMPT}"))


def runs_in(folder: Path) -> dict[str, Run]:
    """Returns by subject what is in a subject's folder, a results folder, or the folder that holds one."""
    if is_a_subjects(folder):
        own = folder.resolve()
        return {
            (own.parent if own.name == FOLDER and (own / BY_PROMPT).exists() else own).name: _run_in(folder)
        }
    # A subject that has no current table must not be read from its outdated/.
    if not any((folder / name).exists() for name in ("cells", "variants", "history", f"{FOLDER}/history")):
        for pattern in ("results/*", "*"):
            if found := list(filter(is_a_subjects, sorted(folder.glob(pattern)))):
                return {each.name: _run_in(each) for each in found}
    raise Refusal(
        f"there is no {COSTS} or {FOLDER}/{BY_PROMPT} in {folder} or its subjects' folders. "
        "A run that fails leaves none"
    )


def has_contexts(*sides: Collection[Drafting]) -> bool:
    """Says whether any of these runs has a list of contexts."""
    return any(len({each.context for each in side}) > 1 for side in sides)


def matched(before: Collection[Drafting], after: Collection[Drafting]) -> list[tuple[Drafting, Drafting]]:
    """Returns what to set against what. Drafters of one name go together, and the others in the order of their lists.

    If only one of the earlier drafters is left, each later one that is left is set against it.
    """
    old, new = (list(dict.fromkeys(each.draft for each in side)) for side in (before, after))
    drafts = {(draft, draft) for draft in old if draft in new}
    old, new = [each for each in old if each not in new], [each for each in new if each not in old]
    old = old * len(new) if len(old) == 1 else old
    drafts |= set(zip(old, new, strict=True)) if len(old) == len(new) else set()
    has_lists = has_contexts(before, after)
    return [
        (first, second)
        for second in after
        for first in before
        if (first.draft, second.draft) in drafts and (first.context == second.context or not has_lists)
    ]
