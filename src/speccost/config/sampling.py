"""How the target's tokens are drawn."""

from typing import Self

from pydantic import Field, model_validator

from speccost.config.section import Real, Section, Share, Whole


class Sampling(Section):
    """Temperature applies first, then top_k, then top_p.

    None means the server's default. In the engine it means a temperature of 1, or no filter.
    """

    temperature: Real | None = Field(None, ge=0, le=100)
    top_p: Share | None = Field(None, gt=0, le=1)
    top_k: Whole | None = Field(None, ge=-1, le=1 << 30)  # servers take 0 and -1 for no limit

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("needs temperature, top_p or top_k")
        return self

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def __str__(self) -> str:
        keys = self.model_dump(exclude_none=True).items()
        given = ", ".join(f"{name} {value:g}" for name, value in keys)
        if self.is_greedy:
            return "greedy"
        if self.temperature is None:
            return f"the default temperature, {given}" if given else "the server's default"
        return given


GREEDY, SERVER_DEFAULT = Sampling(temperature=0), Sampling.model_construct()
