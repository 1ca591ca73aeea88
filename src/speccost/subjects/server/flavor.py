"""What differs between servers: their flags, their requests and the names of their counters."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from speccost.core.errors import Refusal
from speccost.models.heads import ModelPair, drafter_kind
from speccost.subjects.server.client import Client, Metrics
from speccost.subjects.server.streams import CHAT, Stream

LOOPBACK, ADDRESS_FLAGS = "127.0.0.1", ("--host", "--port")
UNSERVED_MTP = ("minimax_m2",)  # its config.json counts modules for which no server has a class
Keys = dict[str, Any]  # a drafter in the server's own words, without its depth


class Tier(NamedTuple):
    """The widths from `first` to `last` run at depth `k`."""

    first: int
    last: int
    k: int


@dataclass(frozen=True)
class Totals:
    """The server's counters, which only grow. One that it lacks is None."""

    steps: float
    tokens: float
    token_rows: float | None = None  # the (sequence, step) pairs behind `tokens`; else steps times width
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
    cache_share: float | None = None  # of the KV cache, that the running sequences hold


@dataclass(frozen=True)
class ServerInfo:
    setup: dict[str, Any]  # with the name to request under "model"
    slots: int | None = None
    slot_tokens: int | None = None
    source: str | None = None  # the model's folder, file or hub name
    limits: dict[str, int | None] = field(default_factory=dict)  # max_width and cache_tokens, where it says


class Flavor(ABC):
    reserved: ClassVar[tuple[str, ...]]  # prefixes of the flags that speccost adds, so `launch` must not
    reserved_keys: ClassVar[tuple[str, ...]] = ()  # likewise for a `draft` mapping
    width_flag: ClassVar[str]  # what to raise for wider batches
    metrics_flag: ClassVar[str]  # how to turn /metrics on
    export_name: ClassVar[str | None]
    key_variable: ClassVar[str | None] = None  # from which the server takes an API key
    takes_key_in_file = False  # it does not read that variable, which then only holds the key for speccost
    cost_path: ClassVar[str] = CHAT
    position_counter: ClassVar[str | None] = None  # of accepted drafts, with a `position` from 0
    costs_lack_defaults = False  # `cost_path` ignores the sampling defaults that a chat gets
    no_top_k = 0
    gauges_lag = False
    needs_draft = True

    def drafter_keys(self, draft: str | Keys | None, download: bool = False) -> Keys:
        if isinstance(draft, str):
            return self.keys_of(drafter_kind(draft, download), draft)
        return dict(draft or {})

    @abstractmethod
    def keys_of(self, kind: str, name: str) -> Keys:
        """Return the server's settings for a drafter, whose `kind` comes from `drafter_kind`."""

    def check_drafter(self, keys: Keys) -> None:
        """Refuse settings that the server lacks, or that `flags` would override."""
        if taken := [key for key in self.reserved_keys if keys.get(key)]:
            raise Refusal(f"leave {taken[0]} out of `draft`: speccost sets each depth. List them in `depths`")

    def target(self, command: Sequence[str]) -> str | None:
        """Return the model that the command serves, or None if it does not name one in the usual way."""
        pairs = list(pairwise(part for word in command for part in word.split("=", 1)))
        named = (value for flag, value in pairs if flag in ("--model", "--model-path"))
        return next(named, None) or next((b for a, b in pairs if a == "serve" and b[:1] != "-"), None)

    def check_models(self, pair: ModelPair) -> None:
        """Refuse a drafter that the server would not load for this target, or would load as something else."""
        if pair.is_parallel_eagle:
            raise Refusal(
                f"{pair.draft} is a P-EAGLE head, which this server cannot run. Use an EAGLE-3 head"
            )
        if pair.kind == "model" and all(sizes := pair.vocabularies) and sizes[0] != sizes[1]:
            raise Refusal(
                f"this server needs equal vocabularies, but {pair.draft} has {sizes[0]:,} tokens and its target "
                f"{sizes[1]:,}. Use a drafter with the target's vocab_size"
            )
        if pair.kind == "mtp" and (
            pair.mtp_modules == 0 or pair.target_config.get("model_type") in UNSERVED_MTP
        ):
            raise Refusal(
                f"{pair.target} has no MTP module that this server can run. Use a head, a small model or ngram"
            )

    def environment(self, keys: Keys) -> list[str]:
        """Return the words to put before a command that loads this drafter."""
        return []

    @abstractmethod
    def flags(self, depth: int, keys: Keys) -> list[str]:
        """Return the flags that make it speculate at one depth. At 0 there are none: no drafter is loaded."""

    def measuring_flags(self, command: Sequence[str]) -> list[str]:
        """Return the flags that a measurement needs and a deployment does not."""
        return []

    def address(self, port: int) -> list[str]:
        return ["--host", LOOPBACK, "--port", str(port)]

    def takes_schedule(self, keys: Keys) -> bool:
        return False

    def graph_sizes(self, command: Sequence[str]) -> list[int]:
        """Return the batch sizes to which the server rounds a width up before it looks it up in a schedule."""
        return []

    def schedule_flags(self, tiers: Sequence[Tier], keys: Keys) -> list[str]:
        """Return the flags for a depth that varies by width. `export_name` in them stands for that file's path."""
        raise NotImplementedError

    def zero_tier_flags(self, deepest: int, keys: Keys, file: Path) -> list[str]:
        """Return flags that load the drafter but draft nothing at any width. They may write and name `file`."""
        raise NotImplementedError

    def adaptive_flags(self, depth: int, keys: Keys) -> list[str]:
        """Return the flags with which the server picks depths by itself, or none if it cannot."""
        return []

    def forcing(self, tokens: int, width: int) -> dict[str, Any]:
        """Return the request fields that make a stream write all its tokens, past any end token."""
        return {"ignore_eos": True}

    def decoded(self, grown: Totals, answers: int) -> tuple[float, float]:
        """Return the tokens and the (sequence, step) pairs of whole answers, without their prefill."""
        return grown.tokens, grown.token_rows or 0

    def accepted_by_position(self, metrics: Metrics, depth: int) -> list[float] | None:
        """Return how many steps have accepted each draft position so far, or None if the server does not count it."""
        if not (self.position_counter and metrics.series(self.position_counter)):
            return None
        return [metrics.count(self.position_counter, position=str(at)) for at in range(depth)]

    def request(self, nonce: str) -> dict[str, Any]:
        return {}

    def default_sampling(self, client: Client, model: str) -> dict[str, float] | None:
        """Return the settings that a chat gets where it gives none, or None if they cannot be found out."""
        return None

    def max_width(self, command: Sequence[str]) -> int | None:
        """Return the most sequences at once that the command allows, for servers that do not report it."""
        found = re.findall(r"--max[-_]num[-_]seqs[= ]([0-9]+)", " ".join(command))
        return int(found[-1]) if found else None

    def describe(self, client: Client) -> ServerInfo:
        model = client.json("/v1/models")["data"][0]
        return ServerInfo({"model": model["id"]}, None, model.get("max_model_len"), model.get("root"))

    @abstractmethod
    def read(self, metrics: Metrics, streams: Sequence[Stream], depth: int) -> Scrape: ...

    def need(self, metrics: Metrics, name: str) -> float:
        if (value := metrics.get(name)) is None:
            raise Refusal(
                f"the server's /metrics has no {name}. Check `flavor`; start it {self.metrics_flag}"
            )
        return value
