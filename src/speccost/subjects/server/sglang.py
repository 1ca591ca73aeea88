"""SGLang."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from speccost.config.section import MOST_WIDTH
from speccost.core.errors import Refusal
from speccost.core.files import write_text
from speccost.models.checkpoint import generation_config
from speccost.models.heads import ModelPair
from speccost.subjects.server.client import Client, Metrics
from speccost.subjects.server.flavor import ADDRESS_FLAGS, Flavor, Keys, Scrape, ServerInfo, Tier, Totals
from speccost.subjects.server.streams import COMPLETIONS, Stream

PASSES, TOKENS = "sglang:cuda_graph_passes_total", "sglang:realtime_tokens_total"
ALGORITHMS = {"model": "STANDALONE", "mtp": "NEXTN", "assistant": "NEXTN"}  # the others keep their names
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
BLOCK_SIZES = ("dflash-block-size", "dspark-block-size", "dfly-block-size")
LEAST_VERSION = (1, 0, 1)
TREES = ("eagle-topk", "ngram-max-bfs-breadth")


def chain(depth: int, keys: Keys) -> dict[str, int]:
    """Return the settings with which this drafter drafts a chain of that depth."""
    if (algorithm := str(keys.get("algorithm")).upper()) == "DSPARK":
        return {"dspark-block-size": depth}
    if algorithm in ("DFLASH", "DFLY"):  # they draft a block in one step
        return {"num-draft-tokens": depth + 1}
    # Unless it gets all three, SGLang drafts a tree.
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
    reserved_keys = ("num-steps", "num-draft-tokens", "adaptive", "adaptive-config", *BLOCK_SIZES)
    width_flag = "--max-running-requests (48 by default under speculation), or the KV cache"
    export_name = "sglang.json"
    metrics_flag = "with --enable-metrics"
    key_variable = "SPECCOST_SGLANG_KEY"
    takes_key_in_file = True
    cost_path = COMPLETIONS
    costs_lack_defaults = True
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

    def check_models(self, pair: ModelPair) -> None:
        super().check_models(pair)
        config = pair.draft_config
        is_known = (
            "eagle" in str(config.get("architectures")).lower() and "speculators_model_type" not in config
        )
        if pair.kind in ("eagle", "eagle3") and config and not is_known:
            raise Refusal(
                f"SGLang cannot load {pair.draft} as a head, since it is in the layout of EAGLE's authors or of "
                "speculators. Use a copy for SGLang, whose architecture is such as LlamaForCausalLMEagle3, or use vLLM"
            )

    def environment(self, keys: Keys) -> list[str]:
        # Without it SGLang refuses a drafter that has fewer positions than its target, as most heads do.
        return ["env", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1"] if "draft-model-path" in keys else []

    def flags(self, depth: int, keys: Keys) -> list[str]:
        return words(keys | chain(depth, keys)) if depth else []

    def measuring_flags(self, command: Sequence[str]) -> list[str]:
        return ["--enable-metrics"]

    def takes_schedule(self, keys: Keys) -> bool:
        # With a draft model's path, NEXTN is Gemma's assistant, which runs another way.
        algorithm = str(keys.get("algorithm")).upper()
        return algorithm in ("EAGLE", "EAGLE3") or (algorithm == "NEXTN" and "draft-model-path" not in keys)

    def graph_sizes(self, command: Sequence[str]) -> list[int]:
        found = re.findall(r"--cuda-graph-bs-decode((?:[= ][0-9]+)+)", " ".join(command))
        return sorted(map(int, re.findall("[0-9]+", found[-1]))) if found else []

    def schedule_flags(self, tiers: Sequence[Tier], keys: Keys) -> list[str]:
        deepest = max(tier.k for tier in tiers)
        return self.flags(deepest, keys | {"adaptive": True, "adaptive-config": self.export_name})

    def zero_tier_flags(self, deepest: int, keys: Keys, file: Path) -> list[str]:
        schedule = {1: {"candidate_steps": [0]}, MOST_WIDTH + 1: {"candidate_steps": [deepest]}}
        write_text(file, json.dumps(schedule))
        return self.flags(deepest, keys | {"adaptive": True, "adaptive-config": file.absolute()})

    def describe(self, client: Client) -> ServerInfo:
        described, info = super().describe(client), client.json("/server_info")
        version = described.setup["server_version"] = info.get("version")
        release = tuple(map(int, re.findall("[0-9]+", str(version))[:3]))
        # A build from source without tags calls itself 0.0.0.
        if info.get("speculative_algorithm") and (0, 1) <= release < LEAST_VERSION:
            raise Refusal(
                f"this is SGLang {version}, which does not count its speculative steps as they happen. "
                f"Install {'.'.join(map(str, LEAST_VERSION))} or later"
            )
        state = (info.get("internal_states") or [{}])[0]
        described.limits["max_width"] = state.get("effective_max_running_requests_per_dp")
        described.limits["cache_tokens"] = info.get("max_total_num_tokens")
        return described

    def default_sampling(self, client: Client, model: str) -> dict[str, float] | None:
        info, config = client.json("/server_info"), dict[str, Any]()
        if info.get("sampling_defaults") == "model":
            if (found := generation_config(info["model_path"], info.get("revision"))) is None:
                return None
            config = found
        return {"temperature": 1} | {key: config[key] for key in SAMPLING_KEYS if config.get(key) is not None}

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
