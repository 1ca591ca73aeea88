"""SGLang."""

import json
from collections.abc import Sequence
from pathlib import Path

from speccost.config.section import MOST_WIDTH
from speccost.core.errors import Refusal
from speccost.core.files import write_text
from speccost.subjects.server.client import Client, Metrics
from speccost.subjects.server.flavor import ADDRESS_FLAGS, Flavor, Keys, Scrape, ServerInfo, Tier, Totals
from speccost.subjects.server.streams import COMPLETIONS, Stream

PASSES, TOKENS = "sglang:cuda_graph_passes_total", "sglang:realtime_tokens_total"
ALGORITHMS = {"model": "STANDALONE", "mtp": "NEXTN", "assistant": "NEXTN"}  # the others keep their names
TREES = ("eagle-topk", "ngram-max-bfs-breadth")


def chain(depth: int) -> dict[str, int]:
    """Return the settings for a chain of drafts. Unless it gets all three, SGLang drafts a tree."""
    return {"num-steps": depth, "eagle-topk": 1, "num-draft-tokens": depth + 1}


def words(keys: Keys) -> list[str]:
    """Return SGLang's --speculative-KEY flags for these settings."""
    flags = []
    for key, value in keys.items():
        if value is not False:
            flags += [f"--speculative-{key}", *([] if value is True else [str(value)])]
    return flags


class Sglang(Flavor):
    reserved = ("--speculative", *ADDRESS_FLAGS)
    reserved_keys = ("num-steps", "num-draft-tokens", "adaptive", "adaptive-config")
    width_flag = "--max-running-requests (48 by default under speculation), or the KV cache"
    export_name = "sglang.json"
    metrics_flag = "with --enable-metrics"
    cost_path = COMPLETIONS
    no_top_k = -1
    gauges_lag = True  # they move every 40 steps

    def drafter_keys(self, draft: str | Keys | None, download: bool = False) -> Keys:
        keys = {key.replace("_", "-"): value for key, value in super().drafter_keys(draft, download).items()}
        # NGRAM takes its top-k from this, and by default drafts a tree.
        return {"ngram-max-bfs-breadth": 1} | keys if str(keys.get("algorithm")).upper() == "NGRAM" else keys

    def keys_of(self, kind: str, name: str) -> Keys:
        keys = {"algorithm": ALGORITHMS.get(kind, kind.upper())}
        return keys if kind in ("ngram", "mtp") else keys | {"draft-model-path": name}

    def check_drafter(self, keys: Keys) -> None:
        super().check_drafter(keys)
        if trees := [key for key in TREES if str(keys.get(key, 1)) != "1"]:
            raise Refusal(f"{trees[0]} must be 1: speccost measures chains of drafts, not trees")

    def flags(self, depth: int, keys: Keys) -> list[str]:
        return words(keys | chain(depth)) if depth else []

    def measuring_flags(self, command: Sequence[str]) -> list[str]:
        return ["--enable-metrics"]

    def takes_schedule(self, keys: Keys) -> bool:
        # With a draft model's path, NEXTN is Gemma's assistant, which runs another way.
        algorithm = str(keys.get("algorithm")).upper()
        return algorithm in ("EAGLE", "EAGLE3") or (algorithm == "NEXTN" and "draft-model-path" not in keys)

    def schedule_flags(self, tiers: Sequence[Tier], keys: Keys) -> list[str]:
        deepest = max(tier.k for tier in tiers)
        return self.flags(deepest, keys | {"adaptive": True, "adaptive-config": self.export_name})

    def zero_tier_flags(self, deepest: int, keys: Keys, file: Path) -> list[str]:
        schedule = {1: {"candidate_steps": [0]}, MOST_WIDTH + 1: {"candidate_steps": [deepest]}}
        write_text(file, json.dumps(schedule))
        return self.flags(deepest, keys | {"adaptive": True, "adaptive-config": file.absolute()})

    def describe(self, client: Client) -> ServerInfo:
        described, info = super().describe(client), client.json("/server_info")
        described.setup["server_version"] = info.get("version")
        state = (info.get("internal_states") or [{}])[0]
        described.limits["max_width"] = state.get("effective_max_running_requests_per_dp")
        described.limits["cache_tokens"] = info.get("max_total_num_tokens")
        return described

    def read(self, metrics: Metrics, streams: Sequence[Stream], depth: int) -> Scrape:
        metrics.refuse_replicas(PASSES, "dp_rank")
        # Every rank counts its passes, and only the first counts tokens.
        metrics = metrics.only(tp_rank="0", pp_rank="0")
        eager = metrics.count(PASSES, mode="decode_none")
        verified = metrics.count("sglang:realtime_spec_verify_calls_total")
        totals = Totals(
            steps=metrics.count(PASSES, mode="decode_cuda_graph") + eager,
            tokens=metrics.count(TOKENS, mode="decode"),
            token_rows=verified if depth else None,
            rows=verified if depth else None,
            drafting_rows=verified,
            prefilled=metrics.count(TOKENS, mode="prefill_compute"),
            preempted=metrics.count("sglang:num_retracted_requests_total"),
            cache_hits=metrics.count(TOKENS, mode="prefill_cache"),
            eager_steps=eager,
        )
        running, waiting = metrics.count("sglang:num_running_reqs"), metrics.count("sglang:num_queue_reqs")
        rows_checked = metrics.get("sglang:spec_num_draft_tokens")  # the one figure that every algorithm sets
        return Scrape(totals, running, waiting, stated_depth=rows_checked and rows_checked - 1)
