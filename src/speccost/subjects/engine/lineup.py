"""The models of an engine subject: where they are, and what kind they are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from speccost.core.errors import Refusal
from speccost.core.files import digest, fingerprint
from speccost.models import checkpoint, drafter, eagle
from speccost.models.checkpoint import Checkpoint

ASSUMED_ROUTING = (
    "The weights are random, so routing was assumed: experts differ in popularity, and neighbouring tokens choose "
    "alike, as much as in Granite 3.1 1B. The real model may touch more or fewer than `experts_touched`."
)
ROUTED_PREFILL = (
    "The engine's kernels for experts are made for decoding. On a GPU a server prefills faster, so for a load "
    "take the first token and the replicas from a server or a prediction."
)


@dataclass
class Lineup:
    target: str
    draft: str | None
    has_weights: bool

    def _find(self, find: Callable[[str], Checkpoint]) -> list[Checkpoint]:
        target, draft = find(self.target), self.draft
        if not draft or draft == "ngram":
            return [target]
        if draft.lower() not in drafter.USUAL or checkpoint.local(draft):
            return [target, eagle.as_drafter(find(draft), target)]
        head = eagle.usual_for(target, draft.lower())
        if self.has_weights:
            raise Refusal(
                f"`draft: {draft}` names a kind of head, which has no weights. "
                "Name a head that was trained for this target, or set `weights: random`"
            )
        return [target, head]

    def fetch_configs(self) -> list[Checkpoint]:
        return self._find(checkpoint.fetch_config)

    @cached_property
    def models(self) -> list[Checkpoint]:
        """The target, then the draft model or head if there is one."""
        return self._find(checkpoint.cached)

    @property
    def has_head(self) -> bool:
        return isinstance(self.models[-1], eagle.EagleCheckpoint)

    @property
    def has_experts(self) -> bool:
        return any(model.shape.routing for model in self.models)

    def fingerprints(self) -> dict[str, str | None]:
        """Return a digest of the target's files and of the draft's, or None for a model that is not local."""
        found: dict[str, str | None] = {}
        for role, name in (("target", self.target), ("draft", self.draft)):
            if name and name != "ngram":
                model = checkpoint.local(name)
                files = [] if model is None else model.files() if self.has_weights else [model.config_file]
                found[role] = digest({file.name: fingerprint(file) for file in files}) if files else None
        return found

    def caveats(self, has_prefill: bool) -> list[str]:
        last, found = self.models[-1], [ASSUMED_ROUTING] if self.has_experts and not self.has_weights else []
        if self.has_experts and has_prefill:
            found.append(ROUTED_PREFILL)
        return found + (last.caveats if isinstance(last, eagle.EagleCheckpoint) and self.has_weights else [])
