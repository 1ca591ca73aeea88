"""What differs between servers: their flags, their requests and the names of their counters."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from speccost.core.errors import Refusal
from speccost.models.heads import drafter_kind
from speccost.subjects.server.client import Client, Metrics
from speccost.subjects.server.streams import CHAT, Stream

LOOPBACK = "127.0.0.1"
Keys = dict[str, Any]  # a drafter in the server's own words, without its depth


class Tier(NamedTuple):
    """The widths from `first` to `last` run at depth `k`."""

    first: int
    last: int
    k: int


@dataclass(frozen=True)
class Totals:
    """Counters, which only grow. One that the server lacks is None."""

    steps: float
    tokens: float
    token_rows: float | None = (
        None  # the (sequence, step) pairs that emitted `tokens`; else steps times width
    )
    rows: float | None = None  # the (sequence, step) pairs in `steps`
    sequence_s: float | None = None  # the time of `rows`, by the engine's own clock
    drafted: float | None = None
    drafting_rows: float | None = None  # the pairs that verified `drafted`
    verified_tokens: float | None = None  # the part of `tokens` that speculative steps emitted
    prefilled: float | None = None
    preempted: float | None = None
    cache_hits: float | None = None
    eager_steps: float | None = None
    draft_s: float | None = None
    joules: float | None = None


@dataclass(frozen=True)
class Scrape:
    totals: Totals
    running: float | None
    waiting: float | None
    has_drafter: bool | None = None
    stated_depth: float | None = None


@dataclass(frozen=True)
class Description:
    setup: dict[str, Any]  # with the name to request under "model"
    slots: int | None = None
    slot_tokens: int | None = None
    source: str | None = None  # the model's folder, file or hub name
    limits: dict[str, int | None] = field(default_factory=dict)  # max_width and cache_tokens, where it says


class Flavor(ABC):
    reserved: ClassVar[tuple[str, ...]]  # the starts of the flags that `flags` adds
    width_flag: ClassVar[str]
    metrics_flag: ClassVar[str]
    export_name: ClassVar[str | None]
    key_variable: ClassVar[str | None] = None  # from which the server takes an API key
    cost_path: ClassVar[str] = CHAT
    no_top_k = 0
    gauges_lag = False
    needs_draft = True

    def drafter_keys(self, draft: str | Keys | None, download: bool = False) -> Keys:
        return (
            self.keys_of(drafter_kind(draft, download), draft)
            if isinstance(draft, str)
            else dict(draft or {})
        )

    @abstractmethod
    def keys_of(self, kind: str, name: str) -> Keys:
        """`kind` is as `drafter_kind` gives it."""

    @abstractmethod
    def check_drafter(self, keys: Keys) -> None:
        """Refuse what the server lacks, and what `flags` would override."""

    @abstractmethod
    def flags(self, depth: int, keys: Keys) -> list[str]:
        """Those that make it speculate at one depth. None at 0, where no drafter is loaded."""

    def measuring_flags(self, command: Sequence[str]) -> list[str]:
        """Those that only a measurement needs."""
        return []

    def address(self, port: int) -> list[str]:
        return ["--host", LOOPBACK, "--port", str(port)]

    def takes_schedule(self, keys: Keys) -> bool:
        return False

    def schedule_flags(self, tiers: Sequence[Tier], keys: Keys) -> list[str]:
        """`export_name` stands for the path of that export."""
        raise NotImplementedError

    def zero_tier_flags(self, deepest: int, keys: Keys, file: Path) -> list[str]:
        """A schedule that loads the drafter and gives every width 0 drafts. It may be written to `file`."""
        raise NotImplementedError

    def adaptive_flags(self, depth: int, keys: Keys) -> list[str]:
        """Those with which the server picks depths by itself, if it can."""
        return []

    def forcing(self, tokens: int, width: int) -> dict[str, Any]:
        """What makes a request of a cost window write all its tokens."""
        return {"ignore_eos": True}

    def decoded(self, grown: Totals, answers: int) -> tuple[float, float]:
        """The tokens and the (sequence, step) pairs of whole answers, without their prefill."""
        return grown.tokens, grown.token_rows or 0

    def request(self, nonce: str) -> dict[str, Any]:
        return {}

    def max_width(self, command: Sequence[str]) -> int | None:
        """Where only its command says how many sequences it runs at once."""
        found = re.findall(r"--max[-_]num[-_]seqs[= ]([0-9]+)", " ".join(command))
        return int(found[-1]) if found else None

    def describe(self, client: Client) -> Description:
        model = client.json("/v1/models")["data"][0]
        return Description({"model": model["id"]}, None, model.get("max_model_len"), model.get("root"))

    @abstractmethod
    def read(self, metrics: Metrics, streams: Sequence[Stream], depth: int) -> Scrape: ...

    def need(self, metrics: Metrics, name: str) -> float:
        if (value := metrics.get(name)) is None:
            raise Refusal(
                f"the server's /metrics has no {name}. Check the flavor, and start it {self.metrics_flag}"
            )
        return value
