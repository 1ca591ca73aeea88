"""A subject as `speccost acceptance` measures it: with no cells, and on all of its prompts.

A full run holds prompts back, so neither may use the other's traces. Everything here lies in a folder of its own.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from speccost.core.store import find_stamp
from speccost.measuring.study import Study
from speccost.measuring.sweep import Sweep
from speccost.subjects.kind import RESULTS
from speccost.subjects.traffic import TrafficKind

FOLDER = "acceptance"
HAS_NO_PROMPTS = "answers no prompts. That takes the built-in engine with trained models, or a server"


class AcceptanceSweep(Sweep):
    """No cell supplies a missing file's fingerprint, so a checkpoint that is gone does not pass as unchanged."""

    answering: TrafficKind[Any]

    def __init__(self, kind: TrafficKind[Any], whole: Path) -> None:
        unmetered = kind.settings.model_copy(update={"energy": "off"})
        super().__init__(replace(kind, settings=unmetered, is_acceptance_only=True))
        self.folder = whole / kind.folder.relative_to(whole.parent)
        self.place, self.logs = str(self.folder.relative_to(RESULTS)), self.logs / FOLDER
        self.history, self.keys = whole / "history", []

    @property
    def shown_depths(self) -> list[int]:
        """A running server's other depths are left out, since another checkpoint may have stood behind them."""
        return [k for k in self.depths if k and (k in self.trace_depths or 0 in self.trace_depths)]

    @property
    def lacks_files(self) -> bool:
        """Whether a file that its trace was measured with is not on this machine."""
        stamp = find_stamp(self.path("acceptance"))
        stored = stamp.provenance["inputs"] if stamp else {}
        return any(name in stored and not found for name, found in self.inputs_here.items())


class AcceptanceStudy(Study):
    def __init__(self, study: Study) -> None:
        whole = study.folder / FOLDER
        self.variants = [AcceptanceSweep(each.answering, whole) for each in study.sweeps if each.answering]
        super().__init__([each.kind for each in self.variants], self.variants)
        self.folder, self.logs = whole, study.logs / FOLDER


def why_unmeasurable(study: Study) -> str | None:
    """Says why the subject's acceptance cannot be measured, or None if it can."""
    kind = study.kinds[0]
    reason = kind.why_untraced if isinstance(kind, TrafficKind) else HAS_NO_PROMPTS
    return reason and f"{study.name} {reason}"


def acceptance_studies(*studies: Study) -> list[AcceptanceStudy]:
    return [AcceptanceStudy(study) for study in studies if not why_unmeasurable(study)]
