"""The rows of a table with commas, semicolons or tabs between its cells."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from speccost.core.errors import Refusal
from speccost.traffic.chats import Unusable, plain_name
from speccost.traffic.lines import LARGEST_PARSED_ROW, Rows
from speccost.traffic.request import KNOWN_KEYS, PROMPT_KEYS

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, whose commas are text


def read(path: Path, file: TextIO, head: str) -> Rows | None:
    """Return the file's rows, or None if it is not a table. `head` is the start of the file."""
    csv.field_size_limit(LARGEST_PARSED_ROW)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    starts = {delimiter: _first_rows(head, delimiter) for delimiter in DELIMITERS + NO_DELIMITER}
    for delimiter, rows in starts.items():
        for index, header in enumerate(rows[:10]):
            if (
                _is_header(header)
                and (len(header) == 1) == (delimiter == NO_DELIMITER)
                and all(_filled(title) < _filled(header) for title in rows[:index])
                and (is_table or _is_regular(rows[index:]))
            ):
                return _rows(path, file, delimiter, header)
    first_line = head.lstrip().partition("\n")[0]
    if is_table or any(_is_unnamed_table(rows, f"{mark} " in first_line) for mark, rows in starts.items()):
        raise Refusal(
            f"{path} is a table with no text: no column is named prompt, messages or request. "
            "Name the column of prompts in the first row"
        )
    return None


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _first_rows(head: str, delimiter: str) -> list[list[str]]:
    return list(islice(filter(_filled, _reader(io.StringIO(head), delimiter, strict=False)), 50))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_header(cells: list[str]) -> bool:
    has_data = any(len(cell) > 80 or re.fullmatch(r"\d+|.* .*[.?!]", cell.strip()) for cell in cells)
    return not has_data and not PROMPT_KEYS.isdisjoint(map(plain_name, cells))


def _is_regular(rows: list[list[str]]) -> bool:
    return sum(len(cells) == len(rows[0]) for cells in rows) >= 0.7 * len(rows)


def _is_unnamed_table(rows: list[list[str]], is_spaced: bool) -> bool:
    """Tell a table from prose, which may have commas but has no row of names and no index column."""
    if len(rows) < 2 or len(rows[0]) < 2 or not _is_regular(rows):
        return False
    most_words = 1 if is_spaced else 3
    names = [len(cell.split()) <= most_words and re.fullmatch(r"[\w ()-]{0,40}", cell) for cell in rows[0]]
    return all(names) or all(re.fullmatch(r"[\w-]*\d", cells[0]) for cells in rows)


def _rows(path: Path, file: TextIO, delimiter: str, header: list[str]) -> Rows:
    names = list(map(plain_name, header))
    while not names[-1]:
        names.pop()
    if twice := sorted(name for name in KNOWN_KEYS if names.count(name) > 1):
        raise Refusal(f"{path} has two columns named {twice[0]}; rename one")
    reader = _reader(iter(lambda: file.readline(2 * LARGEST_PARSED_ROW), ""), delimiter, strict=True)
    in_body = False
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # Within a cell of several lines, there is no telling where the next row starts.
            if reader.line_num > number or "limit" in str(error):
                raise Refusal(f"{path}, line {number}: {error}. Check the quotes of that row") from None
            yield number, Unusable("with a stray quote")
            continue
        if cells is None:
            return
        if cells and cells[1:] == header[1:] and cells[0].removeprefix("\ufeff") == header[0]:
            in_body = True
        elif in_body and _filled(cells):
            if len(cells) < len(names) or _filled(cells[len(names) :]):
                yield number, Unusable("with more or fewer cells than the header")
            else:
                values = (cell.strip(" \xa0") or None for cell in cells)
                yield number, dict(zip(names, values, strict=False))
