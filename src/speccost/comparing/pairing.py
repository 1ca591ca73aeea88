"""Acceptance in two runs, prompt by prompt. Whatever makes a prompt easy or hard for both drafters cancels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from speccost.comparing.changes import Change, Group
from speccost.timing.interval import paired_margin

LEAST_PAIRS = 5  # fewer say too little of how prompts differ


class Counted(NamedTuple):
    """The tokens and steps of some prompts that were counted together, and usually of just one."""

    prompts: tuple[str, ...]  # their identities
    category: str | None
    share: float  # of that category in the traffic
    tokens: float
    steps: float


Pair = tuple[Counted, Counted]


def _joined(counts: Sequence[Counted]) -> Counted:
    prompts = tuple(sorted(prompt for each in counts for prompt in each.prompts))
    tokens, steps = sum(each.tokens for each in counts), sum(each.steps for each in counts)
    return counts[0]._replace(prompts=prompts, tokens=tokens, steps=steps)


def pairs_of(before: Sequence[Counted], after: Sequence[Counted]) -> list[Pair]:
    """Returns the smallest groups of prompts that both runs counted apart from all others.

    A server's batch in one run thus meets its single prompts in the other, and copies of a prompt count as one pair.
    """
    leaders: dict[str, str] = {}

    def leader(prompt: str) -> str:
        while (ahead := leaders.get(prompt, prompt)) != prompt:
            prompt = ahead
        return prompt

    for each in (*before, *after):
        for prompt in each.prompts[1:]:
            leaders[leader(prompt)] = leader(each.prompts[0])
    groups = defaultdict[str, tuple[list[Counted], list[Counted]]](lambda: ([], []))
    for side, counts in enumerate((before, after)):
        for each in counts:
            groups[leader(each.prompts[0])][side].append(each)
    both = [(_joined(old), _joined(new)) for old, new in groups.values() if old and new]
    return [(old, new) for old, new in both if old.prompts == new.prompts]


def _prompts_in(counts: Iterable[Counted]) -> int:
    return sum(len(each.prompts) for each in counts)


def change_of(pairs: Sequence[Pair], group: Group) -> Change | None:
    """Returns the change in acceptance length, or None if a run has no step. Categories count by their later shares."""
    sampled = Counter(new.category for _, new in pairs for _ in new.prompts)
    weights = [new.share / sampled[new.category] for _, new in pairs]
    old, new = (
        (
            [weight * pair[side].tokens for weight, pair in zip(weights, pairs, strict=True)],
            [weight * pair[side].steps for weight, pair in zip(weights, pairs, strict=True)],
        )
        for side in (0, 1)
    )
    if not (count := min(sum(map(bool, steps)) for _, steps in (old, new))):
        return None
    change = Change(group, sum(old[0]) / sum(old[1]), sum(new[0]) / sum(new[1]), freedom=max(count - 1, 1))
    change.spread = paired_margin(old, new) if count >= LEAST_PAIRS else None
    return change


class PairedChange(NamedTuple):
    k: int
    category: str | None  # None in the group "depth" stands for all the prompts
    prompts: int
    change: Change


def paired_changes(by_depth: dict[int, list[Pair]]) -> list[PairedChange]:
    """Returns the change at each depth, and each category's at the deepest, where a loss shows most."""
    found = [
        PairedChange(k, None, _prompts_in(new for _, new in pairs), change)
        for k, pairs in sorted(by_depth.items())
        if (change := change_of(pairs, "depth"))
    ]
    by_category = defaultdict[str | None, list[Pair]](list)
    for pair in sorted(by_depth[found[-1].k] if found else [], key=lambda pair: -pair[1].share):
        by_category[pair[1].category].append(pair)
    return found + [
        PairedChange(found[-1].k, category, _prompts_in(new for _, new in pairs), change)
        for category, pairs in by_category.items()
        if len(by_category) > 1 and (change := change_of(pairs, "category"))
    ]
