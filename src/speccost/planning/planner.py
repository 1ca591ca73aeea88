"""Chooses a depth for each width, from each depth's ratio to k=0.

A depth's score is the weighted mean of its metrics, each as a multiple of its value at k=0. Depths are taken in
order. One is committed if it keeps within every tolerance of k=0, beats k=0 by more than the noise, and lowers
the current choice's score by `min_gain`. A miss does not end the scan.

With none committed, the verdict is off only if none could gain `min_gain` at the best end of its interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from speccost.config.settings import Plan
from speccost.core.errors import REFUSED_DEPTH
from speccost.core.estimate import Estimate
from speccost.planning.decisions import METRICS, Candidate, Reason, Remark, Verdict

ROUNDING = 1e-9  # so that a figure exactly on a threshold is not decided by float error
LEAST_COST_RATIO = 0.95  # a step that drafts does all that a plain one does; kernels differ by a little
LACKING = {
    "latency": "the acceptance rate",
    "energy": "joules or the acceptance rate",
    "stall": "the time of single steps",
    "memory": "memory",
}
MORE_ACCEPTANCE = {
    "trace": "Add prompts, or raise acceptance_prompts",
    "server": "Add prompts, and raise acceptance_steps",
    "window": "Raise repeats or measure.min_steps",
    "recorded": "Record more runs",
}
UNMEASURED = {
    REFUSED_DEPTH: REFUSED_DEPTH,
    Reason.INFEASIBLE: "it does not fit",
    Reason.BUDGET_EXHAUSTED: "not measured: past plan.budget",
    Reason.NOT_CONTIGUOUS: "not measured: a shallower depth does not fit",
    Reason.SUBSUMED: "not measured: it could not win at its best case",
}


@dataclass(frozen=True)
class Decision:
    n: int
    candidates: Sequence[Candidate]
    after: Candidate | None  # None where there is no plan
    verdict: Verdict
    remarks: list[Remark]
    doubt: str | None  # why the verdict is inconclusive, and what would settle it

    @property
    def before(self) -> Candidate:
        return self.candidates[0]


class Contest(NamedTuple):
    """One depth against another. The noises are half a 95% interval of the logarithm of `ratio`."""

    ratio: float  # of the scores; below 1 is better
    step_noise: float
    token_noise: float

    @property
    def noise(self) -> float:
        return math.hypot(self.step_noise, self.token_noise)

    @property
    def possible_gain(self) -> float:
        """The gain at the best end of the interval."""
        return 1 - self.ratio * math.exp(-self.noise)

    @property
    def is_clear_gain(self) -> bool:
        return math.log(self.ratio) + self.noise < 0


@dataclass(frozen=True)
class Planner:
    settings: Plan

    def lacking(self, candidate: Candidate) -> str | None:
        for metric in self.settings.objective | self.settings.tolerance:
            if metric not in candidate.metrics:
                return f"the plan weighs {metric}, but {LACKING[metric]} was not measured"
        return None

    def contest(self, ours: Candidate, theirs: Candidate, base: Candidate) -> Contest:
        def parts(each: Candidate) -> dict[str, float]:
            weights = self.settings.objective.items()
            return {name: weight * each.metrics[name] / base.metrics[name] for name, weight in weights}

        own = parts(ours)
        shares = {name: own[name] / sum(own.values()) for name in ("latency", "energy") if name in own}
        steps = [
            share * math.hypot(ours.step_noise.get(name, 0), theirs.step_noise.get(name, 0))
            for name, share in shares.items()
        ]
        tokens = ours.token_noise_against.get(theirs.k, math.hypot(ours.token_noise, theirs.token_noise))
        ratio = sum(own.values()) / sum(parts(theirs).values())
        if theirs.k and ours.k and ours.is_predicted:  # its error is much the same at both depths
            return Contest(ratio, 0, 0)
        return Contest(ratio, sum(steps), tokens * sum(shares.values()) if shares else 0)

    def judge(self, candidate: Candidate, current: Candidate, base: Candidate) -> tuple[Reason, str]:
        if gap := candidate.gap:
            return Reason.INFEASIBLE if gap == REFUSED_DEPTH else Reason(gap), UNMEASURED[gap]
        if base.gap:
            return Reason.NO_IMPROVEMENT, "there is no k=0 to compare with"
        if why := self.lacking(candidate) or self.lacking(base):
            return Reason.NO_IMPROVEMENT, why
        for metric, allowed in sorted(
            self.settings.tolerance.items(), key=lambda item: list(METRICS).index(item[0])
        ):
            worse = candidate.metrics[metric] / base.metrics[metric] - 1
            if worse > allowed + ROUNDING:
                said = f"{metric} is {worse:.1%} worse than k=0; {allowed:.1%} is allowed"
                return Reason(f"regressed-{metric}"), said
        contest = self.contest(candidate, current, base)
        gain = 1 - contest.ratio
        said = f"{abs(gain):.1%} {'better' if gain >= 0 else 'worse'} than k={current.k}"
        if gain <= ROUNDING:
            return Reason.NO_IMPROVEMENT, said
        if gain < self.settings.min_gain - ROUNDING:
            return Reason.NO_IMPROVEMENT, f"{said}, under min_gain"
        if math.isinf(contest.noise):
            return Reason.NO_IMPROVEMENT, f"{said}, but on a single prompt"
        if not (against_plain := self.contest(candidate, base, base)).is_clear_gain:
            return Reason.NO_IMPROVEMENT, f"{said}, but within the noise of k=0, {against_plain.noise:.1%}"
        return Reason.COMMITTED, said if contest.is_clear_gain else f"{said}, which is a close call"

    def decide(self, n: int, candidates: Sequence[Candidate]) -> Decision:
        base, *drafting = candidates
        current, remarks, left, implausible = base, [], self.settings.budget, self.implausible(candidates)
        for candidate in drafting:
            if left and candidate.gap in (None, Reason.INFEASIBLE, REFUSED_DEPTH):
                left -= 1
            reason, detail = self.judge(candidate, current, base)
            if implausible and not candidate.gap:
                reason, detail = Reason.IMPLAUSIBLE, implausible
            both = candidate.metrics.keys() & current.metrics.keys()
            delta = {
                name: candidate.metrics[name] - current.metrics[name] if name in both else 0.0
                for name in METRICS
            }
            remarks.append(Remark(n, candidate.k, reason, current.k, delta, left, detail))
            if reason == Reason.COMMITTED:
                current = candidate
        if current.k:
            return Decision(n, candidates, current, Verdict.SPECULATE, remarks, None)
        unjudged = [self.lacking(each) for each in drafting if not each.gap]
        no_plan = "the batch does not fit" if base.gap else self.lacking(base)
        if no_plan := no_plan or (unjudged[0] if unjudged and all(unjudged) else None):
            return Decision(n, candidates, None, Verdict.INCONCLUSIVE, remarks, no_plan)
        note = implausible or self.doubt(drafting, base)
        return Decision(n, candidates, base, Verdict.INCONCLUSIVE if note else Verdict.OFF, remarks, note)

    def implausible(self, candidates: Sequence[Candidate]) -> str | None:
        """Names a step with drafts that was clearly cheaper than a plain one. That puts every gain in doubt."""
        (base, *drafting), words = candidates, {"latency": "time"}
        if "energy" in self.settings.objective | self.settings.tolerance:
            words["energy"] = "joules"
        for each, (metric, what) in product(drafting, words.items()):
            if (gain := each.gain(base, metric)) and each.tokens:
                ratio = each.tokens / gain.value
                if ratio * math.exp(each.step_noise[metric]) < LEAST_COST_RATIO:
                    return (
                        f"a step at k={each.k} took {ratio:.2f} of the {what} of a plain one, so its gain would "
                        "exceed its tokens per step. Find what slowed k=0, and measure that batch size again"
                    )
        return None

    def _may_keep_tolerances(self, candidate: Candidate, base: Candidate) -> bool:
        """Says whether it keeps them at the best end of its intervals."""
        return all(
            candidate.metrics[metric] / base.metrics[metric] * math.exp(-candidate.noise(metric)) - 1
            <= allowed + ROUNDING
            for metric, allowed in self.settings.tolerance.items()
        )

    def hopeful(
        self, drafting: Sequence[Candidate], choice: Candidate, base: Candidate
    ) -> list[tuple[Contest, Candidate]]:
        """Returns the other depths that would gain `min_gain` on the choice at the best end of their intervals."""
        contests = [
            (self.contest(each, choice, base), each)
            for each in drafting
            if not (each.k == choice.k or each.gap or self.lacking(each))
            and self._may_keep_tolerances(each, base)
        ]
        least = max(self.settings.min_gain - ROUNDING, ROUNDING)
        return [pair for pair in contests if pair[0].possible_gain >= least]

    def doubt(self, drafting: Sequence[Candidate], base: Candidate) -> str | None:
        """Says why some depth may pay after all, and what would settle it."""
        if not (hopeful := self.hopeful(drafting, base, base)):
            doubts = [
                f"at k={each.k}, {why}" for each in drafting if not each.gap and (why := self.lacking(each))
            ]
            if drafting and all(each.gap == REFUSED_DEPTH for each in drafting):
                doubts.append("the server started at none of the depths. Check the drafter, and `depths`")
            if any(each.gap == Reason.BUDGET_EXHAUSTED for each in drafting):
                doubts.append("plan.budget left depths unmeasured. Raise it")
            return next(iter(doubts), None) if drafting else "only k=0 was measured. Add depths"
        contest, best = min(hopeful, key=lambda pair: pair[0].ratio)
        said = f"k={best.k} gives {Estimate.around(1 / contest.ratio, contest.noise).as_gain}"
        if math.isinf(contest.noise):
            return f"{said}, but acceptance rests on a single prompt. Add prompts"
        if contest.is_clear_gain and (judged_as := self.judge(best, base, base))[0].startswith("regressed"):
            return f"{said}, but its {judged_as[1]}, which is within the noise. Raise repeats"
        if best.is_predicted:
            return f"{said}, which is within the prediction's error. Measure it"
        if contest.token_noise <= contest.step_noise:
            return f"{said}, and most of that range is timing noise. Raise repeats, or use a quieter machine"
        return f"{said}, and most of that range is acceptance. {MORE_ACCEPTANCE[best.acceptance_source or 'trace']}"

    def in_a_schedule(self, decision: Decision, tier: Candidate) -> Decision:
        """Where speculation does not pay, a schedule cannot unload the drafter. It runs what loses least.

        `tier` is k=0 with the drafter loaded.
        """
        base, best = decision.before, tier
        if decision.after is not base or self.lacking(tier):
            return decision
        for each, remark in zip(decision.candidates[1:], decision.remarks, strict=True):
            if remark.reason == Reason.NO_IMPROVEMENT and not self.lacking(each):
                contest = self.contest(each, best, base)
                if contest.is_clear_gain and 1 - contest.ratio >= self.settings.min_gain - ROUNDING:
                    best = each
        return replace(decision, after=best)
