"""How often `speccost compare --regressions-only` fails on noise, and the smallest loss of acceptance that it catches.

A trial draws prompts, with replacement, from the real counts that gate_counts.py measured for two drafters. The second
drafter's steps are scaled so that over all the prompts it equals the first, in each category and at each depth. Only
the real scatter between prompts is left. A loss then adds steps: in full at the deepest k, and in proportion below it.
"""

import argparse
import csv
from collections import Counter, defaultdict
from pathlib import Path
from random import Random
from typing import NamedTuple

from speccost.comparing.changes import FALSE_ALARM_RATE, FLOOR, judge
from speccost.comparing.pairing import Counted, paired_changes, pairs_of

COUNTS = Path(__file__).resolve().parents[2] / "tests/data/gate/counts.csv"
POWER = 0.8


def counts_of(draft):
    """Returns the category, tokens and steps by depth, and then by the prompt's row."""
    found = defaultdict(dict)
    with COUNTS.open() as file:
        for row in csv.DictReader(file):
            if row["draft"] == draft:
                found[int(row["k"])][row["row"]] = row["category"], int(row["tokens"]), int(row["steps"])
    return found


def lengths(counts):
    tokens, steps = Counter(), Counter()
    for category, *own in counts.values():
        tokens[category] += own[0]
        steps[category] += own[1]
    return {category: tokens[category] / steps[category] for category in tokens}


class Gate(NamedTuple):
    """The gate on the drafter `base` against another one that is made as good."""

    draft: str
    prompts: int = 100
    shares_answers: bool = True  # or else a prompt's two counts are as unlike as any two of its category
    rate: float = FALSE_ALARM_RATE
    floor: float = FLOOR

    def fails(self, trials, loss=0.0, only_in=None):
        """Returns the share of trials that fail. `only_in` keeps the loss to one category."""
        before, after, rng = counts_of("base"), counts_of(self.draft), Random(0)
        deepest, failed, alike = max(before), 0, defaultdict(list)
        for row, (category, *_) in before[deepest].items():
            alike[category].append(row)
        scales = {
            (k, category): length
            / lengths(before[k])[category]
            / (1 - loss * k / deepest * (only_in in (None, category)))
            for k in before
            for category, length in lengths(after[k]).items()
        }
        for _ in range(trials):
            rows = rng.choices(list(before[deepest]), k=self.prompts)
            categories = [before[deepest][row][0] for row in rows]
            others = rows if self.shares_answers else [rng.choice(alike[each]) for each in categories]
            sizes, by_depth = Counter(categories), {}
            for k in before:
                old, new = [], []
                for at, (row, other, category) in enumerate(zip(rows, others, categories, strict=True)):
                    named, (_, tokens, steps) = ((str(at),), category, sizes[category]), after[k][other]
                    old.append(Counted(*named, *before[k][row][1:]))
                    new.append(Counted(*named, tokens, steps * scales[k, category]))
                by_depth[k] = pairs_of(old, new)
            changes = [each.change for each in paired_changes(by_depth)]
            judge(changes, self.rate, self.floor)
            failed += any(each.verdict == "worse" for each in changes)
        return failed / trials

    def least_loss(self, trials, only_in=None):
        """Returns the loss that fails POWER of the trials, by bisection."""
        low, high = 0.0, 0.4
        for _ in range(9):
            middle = (low + high) / 2
            low, high = (low, middle) if self.fails(trials, middle, only_in) >= POWER else (middle, high)
        return high


CASES = {
    "a near checkpoint": Gate("near"),
    "a far checkpoint": Gate("far"),
    "another kind of drafter": Gate("ngram"),
    "a far checkpoint, with other answers": Gate("far", shares_answers=False),
    "a far checkpoint, 32 prompts": Gate("far", prompts=32),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000, help="for a rate of false alarms")
    trials = parser.parse_args().trials
    print(f"{'B is':38} false alarms  with no floor  loss caught {POWER:.0%} of the time  in one category")
    for name, gate in CASES.items():
        alarms = [each.fails(trials) for each in (gate, gate._replace(floor=0))]
        losses = [gate.least_loss(trials // 20, only_in) for only_in in (None, "code")]
        print(
            f"{name:38} {alarms[0]:12.2%} {alarms[1]:14.2%} {losses[0]:28.1%} {losses[1]:16.1%}", flush=True
        )


if __name__ == "__main__":
    main()
