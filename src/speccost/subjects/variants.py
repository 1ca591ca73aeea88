"""A subject with a list of drafters or of contexts becomes plain subjects, one for each pair."""

import re
from itertools import product
from typing import Any, NamedTuple

from speccost.config.settings import BaseSubject
from speccost.core.files import digest

NAMING_KEYS = ("method", "algorithm", "type", "model", "draft_model_path", "draft-model-path")


class Variant(NamedTuple):
    """Where a plain subject stands in one that has a list of drafters or contexts."""

    whole: BaseSubject
    drafter: str  # a short name that can be a folder's
    context: int | None
    is_mixed: bool  # with other contexts, in one schedule

    @property
    def folder(self) -> str:
        return f"{self.drafter}-{self.context}" if self.context else self.drafter

    def __str__(self) -> str:
        return f"{self.drafter}, context {self.context}" if self.context else self.drafter


def label_of(draft: str | dict[str, Any] | None) -> str:
    names = (
        [str(draft[key]) for key in NAMING_KEYS if key in draft] if isinstance(draft, dict) else [draft or ""]
    )
    words = "-".join(name.rstrip("/").rpartition("/")[2] for name in names)
    return re.sub(r"[^A-Za-z0-9.+-]+", "_", words).strip("._+-")[:60] or "draft"


def variants_of(subject: BaseSubject) -> list[tuple[Any, Variant | None]]:
    """Returns each plain subject with its place. One that has no list is its own only variant, and needs no place."""
    given = [getattr(subject, key, None) for key in ("draft", "context")]
    if not any(isinstance(each, list) for each in given):
        return [(subject, None)]
    drafts, contexts = (each if isinstance(each, list) else [each] for each in given)
    plain = [label_of(draft) for draft in drafts]
    labels = [
        f"{label}-{digest(draft)[:4]}" if [each.lower() for each in plain].count(label.lower()) > 1 else label
        for label, draft in zip(plain, drafts, strict=True)
    ]
    return [
        (
            subject.model_copy(update={"draft": draft, "context": context}),
            Variant(subject, label, context, len(contexts) > 1),
        )
        for (draft, label), context in product(zip(drafts, labels, strict=True), contexts)
    ]
