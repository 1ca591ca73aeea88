"""A text file's lines, read in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any, TextIO

from speccost.traffic.chats import Unusable
from speccost.traffic.request import LARGEST_ROW_BYTES, TOO_LONG

# Each row's number, and its value or the Unusable that says why it has none.
Rows = Iterator[tuple[int, Any]]
# A CSV or JSON parser cannot pass over a row without holding it, so a longer one ends the reading.
LARGEST_PARSED_ROW = 4 * LARGEST_ROW_BYTES


def numbered_lines(file: TextIO, parse: Callable[[str], Any] = str) -> Rows:
    """Yield the number and the parsed, stripped text of each line that is not blank."""
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_ROW_BYTES), ""), 1):
        if len(line) == LARGEST_ROW_BYTES:
            while line and not line.endswith("\n"):
                line = file.readline(LARGEST_ROW_BYTES)
            yield number, Unusable(TOO_LONG)
        # Files that were joined keep a byte-order mark each.
        elif line := line.removeprefix("\ufeff").strip():
            yield number, parse(line)
