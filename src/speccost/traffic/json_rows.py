"""The rows of JSON Lines, and of a JSON document."""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

import ijson

from speccost.core.errors import Refusal
from speccost.core.files import TOO_DEEP, Nesting, is_too_deep
from speccost.traffic.chats import parsed, plain_name
from speccost.traffic.lines import LARGEST_PARSED_ROW, Rows, numbered_lines
from speccost.traffic.request import PROMPT_KEYS

# The keys under which one object may hold all the rows.
LISTS = (
    "data",
    "rows",
    "items",
    "records",
    "examples",
    "instances",
    "requests",
    "questions",
    "prompts",
    "prompt",
)


def is_json(lines: list[str]) -> bool:
    opening = re.match(r"""\s*(\{\s*["']|\[\s*[\[{"\]])""", "".join(lines[:2]))
    return bool(opening) or 2 * sum(isinstance(parsed(line), dict | list) for line in lines) > len(lines)


def read(path: Path, file: TextIO, lines: list[str], head: str) -> tuple[str, Rows]:
    """Return the rows as `open_rows` does. `head` is the file's start, and `lines` are its first lines."""
    whole = [isinstance(parsed(line), dict | list) for line in lines]
    if len(lines) == 1 or not (whole[0] or 2 * sum(whole) > len(lines)):
        if is_too_deep(head):
            if path.suffix.lower() not in (".jsonl", ".ndjson"):  # which lose only that row
                raise Refusal(f"{path} is {TOO_DEEP}")
        elif prefix := _rows_prefix(head):
            return "row", _items(path, file, prefix)
        elif len(lines) > 1 and (re.fullmatch(r"[\[{\s]+", lines[0]) or (is_json(lines) and not any(whole))):
            return "row", _items(path, file, "")
    return "line", numbered_lines(file, parsed)


def _rows_prefix(head: str) -> str | None:
    """Return ijson's path to the document's rows, or None if the document is one chat or one request."""
    found = None
    keys: defaultdict[str | None, set[str]] = defaultdict(set)
    with suppress(ijson.JSONError, ValueError):
        for prefix, event, value in islice(ijson.parse(head.encode()), 1000):
            if found is None and event == "start_array" and plain_name(prefix) in ("", *LISTS):
                found = f"{prefix}.item".removeprefix(".")
            elif event == "map_key":
                keys[prefix].add(plain_name(value))
    is_chat = keys[found] >= {"role", "content"} or keys[found] >= {"from", "value"}
    is_request = (keys[""] & PROMPT_KEYS) - {plain_name(str(found)).removesuffix(".item")}
    return None if is_chat or is_request else found


class _BoundedFile:
    """The file as ijson reads it. It refuses a row whose size or nesting would fill the memory."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._nesting, self.in_row = file, Nesting(), 0

    def read(self, size: int) -> bytes:
        self.in_row += size
        if self.in_row > LARGEST_PARSED_ROW:
            raise Refusal(f"{self._file.name} has a row over the limit of {LARGEST_PARSED_ROW >> 20} MiB")
        if self._nesting.exceeds_limit(piece := self._file.read(size).encode()):
            raise Refusal(f"{self._file.name} is {TOO_DEEP}")
        return piece


def _items(path: Path, file: TextIO, prefix: str) -> Rows:
    source, number = _BoundedFile(file), 0
    try:
        for number, item in enumerate(ijson.items(source, prefix, use_float=True, multiple_values=True), 1):
            source.in_row = 0
            yield number, item
    except UnicodeDecodeError:
        raise
    except (ijson.JSONError, ValueError):  # the parser's message quotes the text around the fault
        raise Refusal(f"{path} is not valid JSON at row {number + 1}") from None
