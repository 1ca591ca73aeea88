"""How the target's tokens are drawn."""

from pydantic import Field

from speccost.config.section import Real, Section, Share, Whole


class Sampling(Section):
    """Temperature applies first, then top_k, then top_p. None means the server's default, or no filter."""

    temperature: Real = Field(ge=0, le=100)
    top_p: Share | None = Field(None, gt=0, le=1)
    top_k: Whole | None = Field(None, ge=-1, le=1 << 30)  # servers take 0 and -1 for no limit

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def __str__(self) -> str:
        keys = self.model_dump(exclude_none=True).items()
        return "greedy" if self.is_greedy else ", ".join(f"{name} {value:g}" for name, value in keys)


GREEDY = Sampling(temperature=0)
