"""A stored cost table, with what it holds for."""

from pathlib import Path
from typing import NamedTuple, Self

import polars as pl

from speccost.core.provenance import Provenance
from speccost.core.store import read_table
from speccost.tables.acceptance import BY_CATEGORY
from speccost.tables.cost import SCHEMA


def read_frame(path: Path) -> pl.DataFrame:
    return pl.DataFrame(read_table(path)[0])


class CostTable(NamedTuple):
    frame: pl.DataFrame
    provenance: Provenance

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads any format. A column that an older one lacks is null."""
        table, stamp = read_table(path)
        frame = pl.concat([SCHEMA.to_frame(), pl.DataFrame(table)], how="diagonal_relaxed")
        return cls(frame, Provenance.model_validate(stamp.provenance))

    @property
    def context(self) -> int:
        """The context of one variant's table, or 0 where it is not known."""
        return self.provenance.conditions.context or 0

    @property
    def by_category(self) -> pl.DataFrame:
        return pl.DataFrame(self.provenance.by_category, BY_CATEGORY, orient="row")


def labelled(frame: pl.DataFrame, context: int | None, draft: str | None) -> pl.DataFrame:
    return frame.with_columns(context=pl.lit(context or None, pl.Int64), draft=pl.lit(draft, pl.String))
