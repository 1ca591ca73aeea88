"""Accepted runs: how many drafts a step keeps, by the position of its first draft in a text."""

from collections.abc import Sequence
from itertools import accumulate


def runs_of(matched: Sequence[bool]) -> list[int]:
    """Return the run of matches from each position, for a drafter whose draft there is the same in any step."""
    return list(accumulate(reversed(matched), lambda run, is_match: is_match * (run + 1), initial=0))[:0:-1]


def replay(runs: Sequence[int], depth: int) -> list[int]:
    """Return how many tokens each step emits when one text is decoded with `depth` drafts a step.

    The first token comes from the prefill. A step counts only if its drafts and bonus token are all inside
    the text, however many it keeps, or the text's end would favour the short steps.
    """
    steps, at = [], 1
    while at + depth < len(runs):
        kept = min(runs[at], depth)
        steps.append(kept + 1)
        at += kept + 1
    return steps
