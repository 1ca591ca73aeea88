"""What a table was made from, and what its figures hold for. Whatever is None is not known."""

import platform
from datetime import UTC, datetime
from typing import Any

from speccost import __version__
from speccost.core.record import Part


def here_and_now() -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": platform.node(),
        "speccost": __version__,
        "python": platform.python_version(),
    }


class Conditions(Part):
    """The traffic under which one drafter was measured at one context."""

    context: int | None = None
    sampling: str | None = None
    prompts: str | None = None
    prompts_content: str | None = None  # a fingerprint
    acceptance: str | None = None  # where it comes from, to follow "Acceptance is"
    lengths: list[int] = []  # of the user's own prompts with half of their answers, in tokens
    prompt_tokens: list[int] = []  # of those prompts alone
    answer_tokens: float | None = None  # the mean of the answers, if most ran to their end
    remarks: list[str] = []  # on the prompt file


class PrefillCost(Part):
    tokens: int
    is_drafting: bool  # with the drafter loaded, which prefills too
    ms: float  # from the request to its first token, on an idle replica
    stall_ms: float | None = None  # that it holds up the sequences which are decoding
    joules: float | None = None  # over `ms`
    spread: float | None = None  # half the 95% interval of the logarithm of the times


class Replica(Part):
    """What a simulation of one replica needs beside the cost of a step, for one drafter at one context."""

    context: int | None = None
    draft: str | None = None
    gpus: int | None = None  # 0 on a CPU
    idle_w: float | None = None
    max_width: int | None = None  # the server's own limit
    max_tokens: int | None = None  # of a prompt with its answer
    cache_tokens: int | None = None  # that the KV cache holds without a drafter
    drafting_cache_tokens: int | None = None
    prefill: list[PrefillCost] = []


class Provenance(Part):
    """Every table that is derived from cells or from a prediction carries this record."""

    subject: str
    settings: dict[str, Any] = {}  # all that decides what a cell measures
    setup: dict[str, Any] = {}  # the device, its driver and the models
    facts: dict[str, Any] = {}  # what the subject's check found out
    instrument: str | None = None  # whose joules the table holds
    meter: str = "none"
    measured: list[str] = []  # the first and the last time
    caveats: list[str] = []
    conditions: Conditions = Conditions()
    replicas: list[Replica] = []
    # Two depths, and half the interval of the ratio of their tokens per step.
    between: list[tuple[int, int, float]] = []
    by_category: list[list[Any]] = []
    speccost: str = __version__

    def shared(self) -> "Provenance":
        """Returns the part that holds for all of a subject's drafters and contexts."""
        return Provenance(**self.model_dump(exclude={"conditions", "replicas", "between", "by_category"}))
