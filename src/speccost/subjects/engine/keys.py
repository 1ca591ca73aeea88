"""The keys of an engine subject."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from speccost.config.acceptance import Acceptance
from speccost.config.sampling import Sampling
from speccost.config.section import Contexts, Drafters, Listed, Text, Whole, Word
from speccost.devices.cards import Hardware
from speccost.subjects.local import LocalSubject


class EngineSubject(LocalSubject):
    kind: Literal["engine"]
    target: Text
    draft: Drafters | None = None
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Word] = "auto"
    context: Contexts | None = None
    prompts: Text | None = None
    sampling: Sampling | None = None
    acceptance_prompts: Whole = Field(128, ge=1, le=1024)
    acceptance_tokens: Whole = Field(128, ge=2, le=32_768)
    weights: Annotated[Literal["checkpoint", "random"], Word] = "checkpoint"
    acceptance: Acceptance | None = None
    hardware: Hardware | None = None
    predict: Annotated[list[Hardware], Listed] = []

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_names(cls, dtype: Any) -> Any:
        return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(str(dtype).lower(), dtype)

    def check_depths(self, depths: list[int]) -> None:
        depth, drafts = max(depths), self.draft if isinstance(self.draft, list) else [self.draft]
        if "mtp" in drafts:
            raise ValueError(
                f"{self.name}: the engine drafts with a model, an EAGLE-3 head or ngram. "
                "For MTP, measure a server with `kind: server`, or price it with `kind: prediction`"
            )
        if depth and not self.draft:
            raise ValueError(f"{self.name} needs a draft (a model, a head or ngram) for depths above 0")
        if self.acceptance and len(drafts) > 1:
            raise ValueError(
                f"{self.name}: a given acceptance is one drafter's. Make each a subject of its own"
            )
