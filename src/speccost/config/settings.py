"""The keys that all subjects share, as config/README.md describes them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from speccost.config.load import Load
from speccost.config.section import (
    Depth,
    Depths,
    FreeKeys,
    PerMetric,
    Real,
    Section,
    Share,
    Text,
    Verbatim,
    Whole,
    Widths,
    Word,
)

DEPTH_KEYS = ("num_speculative_tokens", "max_draft_len", "draft_len_")  # of vLLM and TensorRT-LLM


class Measure(Section):
    # These keys do not change what a step costs, so changing them keeps the stored cells.
    free_keys: ClassVar = {
        *("timeout_seconds", "max_contention", "patience_seconds", "extra_seconds"),
        *("idle_seconds", "prefill", "load_seconds"),
    }

    precision: Share = Field(0.01, gt=0, lt=1)
    min_steps: Whole = Field(15, ge=2, le=1_000_000)
    max_seconds: Real | None = Field(None, ge=1e-3, le=3600)  # each kind of subject has its own default
    warmup_seconds: Real = Field(0.25, ge=0, le=3600)
    energy_seconds: Real = Field(1.2, ge=1e-3, le=3600)
    idle_seconds: Real = Field(10, ge=0, le=600)
    phases: bool = True
    prefill: bool = True
    load_seconds: Real = Field(60, ge=1e-3, le=86_400)
    max_contention: Share = Field(0.15, ge=0, le=1)
    patience_seconds: Real = Field(180, ge=0, le=86_400)
    extra_seconds: Real | None = Field(None, ge=0, le=86_400)  # by default it goes by the planned visits
    timeout_seconds: Real = Field(900, ge=1e-3, le=86_400)


class Plan(Section):
    objective: PerMetric = {"latency": 1.0}
    min_gain: Share = Field(0.01, ge=0, lt=1)
    tolerance: PerMetric = {}
    budget: Whole | None = Field(None, ge=0, le=1_000_000)

    @field_validator("objective", mode="before")
    @classmethod
    def _named_or_weighted(cls, given: Any) -> Any:
        return {given: 1.0} if isinstance(given, str) else given

    @field_validator("objective")
    @classmethod
    def _without_zeros(cls, weights: dict[str, float]) -> dict[str, float]:
        if not any(weights.values()):
            raise ValueError("needs a weight above 0")
        return {metric: weight for metric, weight in weights.items() if weight}


class MetraleKey(Section):
    box_class: Text
    recipe: Text
    plan_digests: dict[Verbatim, Verbatim]


class Export(Section):
    vllm: FreeKeys = {}
    trtllm: FreeKeys = {}
    sglang_graph_sizes: Widths | None = None
    metrale: MetraleKey | None = None

    @field_validator("vllm", "trtllm")
    @classmethod
    def _without_depths(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if taken := [key for key in keys if key.startswith(DEPTH_KEYS)]:
            raise ValueError(f"leave {taken[0]} out: the plan sets it")
        return keys


class BaseSubject(Section):
    name: Verbatim
    export: Export = Export()
    load: Load | None = None
    depths: Depths | None = None

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        plain = all(letter.isalnum() or letter in "._-+" for letter in name)
        if not (plain and name[:1].isalnum() and len(name.encode()) <= 100):
            rule = "up to 100 letters, digits and . _ - +, starting with a letter or digit"
            raise ValueError(f"{name!r} must name a folder: {rule}")
        if name.lower().endswith((".parquet", ".html")):
            raise ValueError(f"{name!r} could be taken for one of the result files")
        return name


def check_one_way_to_depths(depths: list[int] | None, max_depth: int | None) -> None:
    if depths and max_depth not in (None, max(depths)):
        raise ValueError("give either depths or max_depth")


class Settings(Section):
    """Every top-level key but `subjects`."""

    widths: Widths = [1, 2, 4, 8]
    max_depth: Depth = 3
    depths: Depths | None = None
    repeats: Whole = Field(1, ge=1, le=100)
    energy: Annotated[Literal["auto", "required", "off"], Word] = "auto"
    energy_instrument: Annotated[Literal["auto", "counter", "power"], Word] = "auto"
    search: Annotated[Literal["full", "pruned"], Word] = "full"
    seed: Whole = Field(0, ge=0, lt=1 << 13)
    measure: Measure = Measure()
    plan: Plan = Plan()
    load: Load | None = None
    keep_text: bool = False  # lets text that may quote a prompt or an answer into results/ and logs/

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_one_way_to_depths(self.depths, None if self.max_depth == 3 else self.max_depth)
        if self.plan.budget is not None and self.search == "full":
            raise ValueError("plan.budget applies only with `search: pruned`")
        if self.energy == "off" and "energy" in self.plan.objective | self.plan.tolerance:
            raise ValueError("plan.objective or plan.tolerance names energy, but energy is off")
        return self
