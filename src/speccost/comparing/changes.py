"""A figure's change between two runs, and whether it is beyond the noise when many are looked at.

The rate of false alarms is for all the changes together. It is split evenly among the groups that have any, and then
evenly within each group, so that many categories or cells do not blunt the test of the overall acceptance. By
Bonferroni's inequality that holds however the figures depend on one another.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from speccost.timing.interval import t_quantile

FALSE_ALARM_RATE, FLOOR = 0.01, 0.01
Group = Literal["depth", "category", "cell"]


@dataclass
class Change:
    group: Group
    before: float
    after: float
    spread: float | None = None  # half the 95% interval of the ratio's logarithm; 0 if exact, None if unknown
    freedom: int = 1  # the degrees of freedom behind `spread`
    is_cost: bool = False  # so that more is worse
    noise: float | None = None  # the logarithm of the largest ratio that does not count, once it is judged

    @property
    def verdict(self) -> Literal["worse", "better", ""]:
        ratio = math.log(self.after / self.before)
        if self.noise is None or abs(ratio) <= self.noise:
            return ""
        return "worse" if (ratio > 0) == self.is_cost else "better"


def judge(
    changes: Iterable[Change], false_alarm_rate: float = FALSE_ALARM_RATE, floor: float = FLOOR
) -> None:
    """Sets the noise of each change that has an interval. Noise alone makes any of them "worse" at that rate."""
    from scipy.special import stdtrit  # slow to import

    known = [(each, each.spread) for each in changes if each.spread is not None]
    sizes = Counter(each.group for each, spread in known if spread)
    for each, spread in known:
        level = false_alarm_rate / (len(sizes) * sizes[each.group]) if spread else 0.5
        widening = -float(stdtrit(each.freedom, level)) / t_quantile(each.freedom)
        each.noise = max(spread * widening, math.log1p(floor))
