"""What kind of drafter a name stands for, and what its config.json and its target's say of the pair."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from speccost.core.errors import Refusal
from speccost.models import checkpoint
from speccost.models.keys import head_kind
from speccost.models.reading import MTP_KEYS, describe

BUILT_IN = ("ngram", "mtp")


def _config(name: str | None, download: bool) -> dict[str, Any]:
    if not name or name.lower().endswith(".gguf"):
        return {}
    if download:
        with suppress(Refusal, ValueError):
            checkpoint.fetch_config(name)
    with suppress(Refusal, ValueError):  # a name that only the server can resolve
        return checkpoint.cached(name).config
    return {}


def drafter_kind(name: str, download: bool = False) -> str:
    """Return one of BUILT_IN or keys.HEADS, or "model", judging by config.json or else by the name."""
    if name in BUILT_IN:
        return name
    return head_kind(_config(name, download), name) or "model"


def _text_key(config: dict[str, Any], *keys: str) -> int | None:
    parts = (config.get("text_config"), config.get("mtp_config"), config)
    values = (part.get(key) for part in parts if isinstance(part, dict) for key in keys)
    return next((value for value in values if isinstance(value, int)), None)


@dataclass(frozen=True)
class ModelPair:
    """A drafter and its target. A config is fetched when it is first needed, and is empty if it cannot be."""

    draft: str
    target: str | None
    download: bool = True

    @cached_property
    def kind(self) -> str:
        return drafter_kind(self.draft, self.download)

    @cached_property
    def draft_config(self) -> dict[str, Any]:
        return {} if self.draft in BUILT_IN else _config(self.draft, self.download)

    @cached_property
    def target_config(self) -> dict[str, Any]:
        return _config(self.target, self.download)

    @property
    def vocabularies(self) -> tuple[int | None, int | None]:
        """The drafter's and the target's."""
        return _text_key(self.draft_config, "vocab_size"), _text_key(self.target_config, "vocab_size")

    @property
    def is_parallel_eagle(self) -> bool:
        config = self.draft_config
        marks = str([config.get("architectures"), config.get("speculators_model_type")]).lower()
        return self.kind == "eagle3" and bool(config.get("parallel_drafting") or "peagle" in marks)

    @property
    def mtp_modules(self) -> int | None:
        """How many the target has, or None if that is not known."""
        if (stated := _text_key(self.target_config, *MTP_KEYS)) is not None:
            return stated
        with suppress(Refusal):
            return describe(self.target_config).mtp_modules
        return None
