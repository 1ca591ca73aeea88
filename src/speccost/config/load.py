"""The load to size a deployment for."""

from typing import Self

from pydantic import Field, model_validator

from speccost.config.section import MOST_CONTEXT, Real, Section, Whole


class Load(Section):
    requests_per_second: Real | None = Field(None, ge=1e-6, le=1e6)
    concurrency: Whole | None = Field(None, ge=1, le=10_000_000)
    input_tokens: Whole | None = Field(None, ge=1, le=MOST_CONTEXT)
    output_tokens: Whole | None = Field(None, ge=2, le=MOST_CONTEXT)
    ms_per_token: Real | None = Field(None, ge=1e-3, le=1e6)  # 95% of requests must average no more
    gpu_hour_price: Real | None = Field(None, ge=0, le=1e9)

    @model_validator(mode="after")
    def _one_kind_of_arrivals(self) -> Self:
        if (self.requests_per_second is None) == (self.concurrency is None):
            raise ValueError("needs either requests_per_second or concurrency")
        if self.input_tokens and not self.output_tokens:
            raise ValueError("needs output_tokens beside input_tokens, since the two set the context")
        return self
