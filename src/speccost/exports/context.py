"""What every export is made from."""

from dataclasses import dataclass
from typing import NamedTuple

from speccost.decision.drafter import DrafterCosts
from speccost.decision.option import SCHEDULE
from speccost.decision.recommend import Recommendation
from speccost.decision.traffic import Traffic


class Exported(NamedTuple):
    text: str | None  # None where the server would refuse or misread the file
    advice: str


@dataclass(frozen=True)
class Exporting:
    recommendation: Recommendation
    drafter: DrafterCosts  # the recommended one
    traffic: Traffic

    @property
    def depth(self) -> int | dict[int, int]:
        """The recommended depth or schedule. It is 0 for no speculation, and where nothing is recommended."""
        return self.recommendation.choice.depth if self.recommendation.choice else 0

    @property
    def fixed_depth(self) -> int:
        """The drafter's best single depth, for a server that cannot take the schedule."""
        own = (each for each in self.recommendation.options if each.draft == self.drafter.kind.drafter)
        return next(
            (max(each.depths.values()) for each in own if not each.ruled_out and each.policy != SCHEDULE), 0
        )

    @property
    def summary(self) -> str:
        found = self.recommendation
        return " ".join([found.headline, *found.doubts, *found.remarks])

    @property
    def origin(self) -> str:
        """What the figures hold for, on one line."""
        scenario, kind = self.recommendation.plain.scenario, self.drafter.kind.subject.kind
        said = [
            f"A prediction for subject {scenario.name} ({scenario.device}), not a measurement."
            if scenario.is_predicted
            else f"Measured on subject {scenario.name} ({kind}, {scenario.device}). Other engines and devices differ.",
            *(["Acceptance was given, not measured."] if self.drafter.acceptance_source == "given" else []),
            *scenario.conditions,
            *(caveat for each in self.drafter.tables for caveat in each.provenance.caveats),
        ]
        return " ".join(" ".join(dict.fromkeys(said)).split())
