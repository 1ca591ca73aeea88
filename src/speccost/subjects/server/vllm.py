"""vLLM."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from speccost.config.section import MOST_WIDTH
from speccost.core.errors import Refusal
from speccost.models.heads import drafter_kind
from speccost.subjects.server.client import Client, Metrics
from speccost.subjects.server.flavor import ADDRESS_FLAGS, Flavor, Keys, Scrape, ServerInfo, Tier, Totals
from speccost.subjects.server.streams import COMPLETIONS, Stream

STEPS, LATENCIES = "vllm:iteration_tokens_total_count", "vllm:inter_token_latency_seconds"
STREAMED_WIDTH = 8  # about so many events a step
DEPTH, SCHEDULE = "num_speculative_tokens", "num_speculative_tokens_per_batch_size"
ADAPTIVE = "enable_adaptive_verification"
# The drafts of these methods, and what they cost, do not depend on the deepest tier of the schedule.
CHAINS = ("eagle", "eagle3", "draft_model", "model", "assistant", "ngram", "ngram_gpu", "suffix")


def follows_tiers(keys: Keys, mtp_modules: int | None) -> bool:
    """Say whether a tier costs what that fixed depth does. A block drafter runs its deepest block in every tier."""
    if not (method := keys.get("method") or ("model" in keys and drafter_kind(str(keys["model"])))):
        return True
    if str(method).endswith("mtp"):
        return "model" in keys or mtp_modules == 1
    return method in CHAINS


def schedule_config(tiers: Sequence[Tier], keys: Keys, deepest: int | None = None) -> Keys:
    return keys | {DEPTH: deepest or max(tier.k for tier in tiers), SCHEDULE: tiers}


def _flags(config: Keys) -> list[str]:
    return ["--speculative-config", json.dumps(config)]


class Vllm(Flavor):
    reserved = ("--speculative", "-sc", "--spec-", "--spec_", "--api-server-count", *ADDRESS_FLAGS)
    reserved_keys = (DEPTH, SCHEDULE, ADAPTIVE)
    width_flag = (
        "--max-num-seqs, --max-num-batched-tokens (to at least the batch size times k + 1), "
        "or the KV cache with --gpu-memory-utilization"
    )
    export_name = "vllm.json"
    metrics_flag = "without --disable-log-stats"
    key_variable = "VLLM_API_KEY"
    position_counter = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    # Some chat formats, such as gpt-oss's, fail on text past the end of the turn.
    cost_path = COMPLETIONS

    def keys_of(self, kind: str, name: str) -> Keys:
        if kind == "ngram":
            # Without prompt_lookup_min, vLLM matches only n-grams of the maximum length.
            return {"method": "ngram", "prompt_lookup_max": 4, "prompt_lookup_min": 1}
        if kind in ("mtp", "assistant"):
            return {"method": "mtp"} if kind == "mtp" else {"model": name}
        return {"method": "draft_model" if kind == "model" else kind, "model": name}

    def flags(self, depth: int, keys: Keys) -> list[str]:
        # vLLM refuses a depth of 0.
        return _flags(keys | {DEPTH: depth}) if depth else []

    def takes_schedule(self, keys: Keys) -> bool:
        return True

    def schedule_flags(self, tiers: Sequence[Tier], keys: Keys) -> list[str]:
        return _flags(schedule_config(tiers, keys))

    def zero_tier_flags(self, deepest: int, keys: Keys, file: Path) -> list[str]:
        return _flags(schedule_config([Tier(1, MOST_WIDTH, 0)], keys, deepest))

    def adaptive_flags(self, depth: int, keys: Keys) -> list[str]:
        # It needs the drafter's confidence in each token.
        has_confidence = not any(word in str(keys.get("method")) for word in ("ngram", "suffix"))
        return self.flags(depth, keys | {ADAPTIVE: True}) if has_confidence else []

    def forcing(self, tokens: int, width: int) -> dict[str, Any]:
        # An API process that is busy streaming admits requests so slowly that the first outgrow their context.
        return super().forcing(tokens, width) | {"stream_interval": max(width // STREAMED_WIDTH, 1)}

    def request(self, nonce: str) -> dict[str, Any]:
        return {"cache_salt": nonce}

    def describe(self, client: Client) -> ServerInfo:
        described = super().describe(client)
        described.setup["server_version"] = client.json("/version").get("version")
        return described

    def default_sampling(self, client: Client, model: str) -> dict[str, float] | None:
        # Only the Responses API says what a request was sampled with, and it leaves out top_k.
        with suppress(Refusal, LookupError, TypeError):
            body = {"model": model, "input": ".", "max_output_tokens": 1, "store": False}
            reply = client.json("/v1/responses", body)
            return {name: float(reply[name]) for name in ("temperature", "top_p")}
        return None

    def read(self, metrics: Metrics, streams: Sequence[Stream], depth: int) -> Scrape:
        metrics.refuse_replicas(STEPS, "engine")
        drafts, rows = metrics.get("vllm:spec_decode_num_drafts_total"), metrics.get(f"{LATENCIES}_count")
        totals = Totals(
            steps=self.need(metrics, STEPS),
            tokens=self.need(metrics, "vllm:generation_tokens_total"),
            token_rows=rows,
            rows=rows,
            # The counters move in the API process, which can fall behind. These are the engine's own times.
            sequence_s=metrics.get(f"{LATENCIES}_sum"),
            drafted=metrics.count("vllm:spec_decode_num_draft_tokens_total"),
            drafting_rows=drafts or 0,
            prefilled=metrics.get("vllm:prompt_tokens_total"),
            preempted=metrics.get("vllm:num_preemptions_total"),
            cache_hits=metrics.get("vllm:prefix_cache_hits_total"),
        )
        running, waiting = (metrics.get(f"vllm:num_requests_{state}") for state in ("running", "waiting"))
        # Its kv_cache_size_tokens holds only at max_model_len, since windows and recurrent states do not grow.
        share = metrics.get("vllm:kv_cache_usage_perc")
        return Scrape(totals, running, waiting, has_drafter=drafts is not None, cache_share=share)

    def decoded(self, grown: Totals, answers: int) -> tuple[float, float]:
        return grown.tokens - answers, grown.token_rows or 0  # the prefill wrote each answer's first token
