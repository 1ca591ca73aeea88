"""Finds where greedy text has fallen into a loop, which any drafter would predict too well."""

import re
from collections.abc import Sequence

import numpy as np

LOOP_TOKENS = 12


def loop_start(text: Sequence[int] | str, least: int = LOOP_TOKENS) -> int:
    """Return where the text starts to repeat itself back to back, or its length if it never does.

    A loop is `least` or more tokens that each equal the token one period earlier, and that go on for
    a whole period or to the end of the text.
    """
    items = np.array(list(map(ord, text)) if isinstance(text, str) else text)
    earliest, runs = len(items), re.compile(b"\1{%d,}" % least)
    for period in range(1, len(items) - least + 1):
        if period >= earliest:
            break
        for run in runs.finditer((items[period:] == items[:-period]).tobytes()):
            if len(run[0]) >= period or run.end() + period == len(items):
                earliest = min(earliest, run.start() + period)
                break
    return earliest
