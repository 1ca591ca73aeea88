"""Tells a prompt file's format, and streams its rows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from speccost.core.errors import Refusal
from speccost.traffic import delimited, json_rows
from speccost.traffic.chats import plain_name
from speccost.traffic.lines import Rows, numbered_lines
from speccost.traffic.request import KNOWN_KEYS

HEAD_CHARACTERS = 1 << 18
PARQUET_BATCH_BYTES = 2 << 20
FORMATS = "JSON Lines, JSON, CSV, Parquet, or plain text with one prompt a line"
SIGNATURES = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "is compressed; unpack it",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is a spreadsheet or an archive; save it as CSV, or unpack it",
    rb"\xff\xfe|\xfe\xff": "is not UTF-8 text; save it as UTF-8",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml|<!doctype|<html|\{\\rtf|%PDF)": f"is a document; give {FORMATS}",
    rb"[^\0]*\0": f"is not UTF-8 text; give {FORMATS}",
}
OTHER_SUFFIXES = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML", ".xml": "XML"}


@contextmanager
def open_rows(path: Path) -> Iterator[tuple[str, Rows]]:
    """Yield what the rows' numbers count, "line" or "row", and the rows."""
    with path.open("rb") as file:
        start = file.read(512)
        if start.startswith(b"PAR1") and b"\0" in start:
            yield "row", _parquet_rows(path, file)
            return
    for signature, cause in SIGNATURES.items():
        if re.match(signature, start):
            raise Refusal(f"{path} {cause}")
    try:
        with path.open(encoding="utf-8-sig") as text:
            yield _text_rows(path, text)
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _text_rows(path: Path, file: TextIO) -> tuple[str, Rows]:
    head, suffix = file.read(HEAD_CHARACTERS), path.suffix.lower()
    file.seek(0)
    # Not splitlines(), which also breaks at separators that a JSON string may hold.
    lines = [line for line in head.split("\n") if line.strip()][:100]
    if suffix in OTHER_SUFFIXES or _is_yaml(lines):
        raise Refusal(f"{path} looks like {OTHER_SUFFIXES.get(suffix, 'YAML')}; give {FORMATS}")
    if lines and (suffix in (".jsonl", ".ndjson", ".json") or json_rows.is_json(lines)):
        return json_rows.read(path, file, lines, head)
    if lines and (rows := delimited.read(path, file, head)):
        return "line", rows
    return "line", numbered_lines(file)


def _is_yaml(lines: list[str]) -> bool:
    """Recognise YAML by a list or by nesting, since lines such as `Question: why?` are prompts too."""
    lines = [line for line in lines if not line.startswith(("#", "---", "..."))]
    return (
        all(re.match(r"\s|-( |$)|[\w-]+:( |$)", line) for line in lines)
        and any(re.match(r"\s*-( |$)|[\w-]+: *[|>]?-?$|\s+[\w-]+: ", line) for line in lines)
        and bool(re.match(r"\s*(-|[\w-]+:)( |$)", lines[0]))
    )


def _parquet_rows(path: Path, file: BinaryIO) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = [name for name in names if plain_name(name) in KNOWN_KEYS] or names[:1]
        number = 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            count = min(256, 1 + PARQUET_BATCH_BYTES * group.num_rows // (group.total_byte_size + 1))
            for batch in table.iter_batches(count, [index], columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    yield number, _without_nulls(row)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        # The library's message may quote a value.
        raise Refusal(f"{path} is not valid Parquet, or is cut short ({type(error).__name__})") from None


def _without_nulls(value: Any) -> Any:
    """Drop the nulls with which Parquet gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
