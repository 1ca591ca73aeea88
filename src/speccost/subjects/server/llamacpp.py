"""llama.cpp's llama-server."""

import json
import re
from collections.abc import Sequence
from typing import Any

from speccost.core.errors import Refusal
from speccost.subjects.server.client import Client, Metrics
from speccost.subjects.server.flavor import ADDRESS_FLAGS, Flavor, Keys, Scrape, ServerInfo, Totals
from speccost.subjects.server.streams import Stream

TIMINGS = re.compile(rb'"timings":\s*(\{[^{}\n]*\})')
MODEL_FLAGS = ("-md", "--model-draft", "-hfd", "--hf-repo-draft", "--spec-draft-model", "--spec-draft-hf")
DEPTH_FLAGS = ("--spec-draft-n-", "--spec-draft-p", "--draft")
TYPES = {"model": "draft-simple", "assistant": "draft-mtp"}  # the other heads keep their names
NGRAM_MATCH, NGRAM_DEPTH = "--spec-ngram-simple-size-n", "--spec-ngram-simple-size-m"


def _last_whole_step(stream: Stream) -> dict[str, float]:
    """Return the timings of the last step but one, since the newest step's chunks may not all have come."""
    newest = None  # a step's chunks share one predicted_ms
    for found in reversed(TIMINGS.findall(stream.received[-(1 << 16) :])):
        timings: dict[str, float] = json.loads(found)
        if newest not in (None, timings["predicted_ms"]):
            return timings
        newest = timings["predicted_ms"]
    return {"predicted_n": 1}  # the prefill's token


class LlamaCpp(Flavor):
    reserved = ("--spec-type", *MODEL_FLAGS, *DEPTH_FLAGS, NGRAM_MATCH, NGRAM_DEPTH, *ADDRESS_FLAGS)
    width_flag = "-np (and -c, which the slots share)"
    export_name = None
    metrics_flag = "with --metrics"
    key_variable = "LLAMA_API_KEY"

    def keys_of(self, kind: str, name: str) -> Keys:
        if kind in ("ngram", "mtp"):
            return {"type": "ngram-simple" if kind == "ngram" else "draft-mtp"}
        return {"type": TYPES.get(kind, f"draft-{kind}"), "model": name}

    def check_drafter(self, keys: Keys) -> None:
        is_known = re.fullmatch("draft-.*|ngram-simple", str(keys.get("type")))
        if keys and (keys.keys() - {"type", "model"} or not is_known):
            raise Refusal(
                "a mapping in draft takes `type`, which is ngram-simple or one of the draft-* values of --spec-type, "
                "and `model`. speccost sets the depth, with a p-min of 0 so that every step drafts it. "
                "Put other flags in launch"
            )

    def flags(self, depth: int, keys: Keys) -> list[str]:
        # With a draft model loaded, no flag turns drafting off.
        if not depth:
            return []
        flags = [*(["-md", str(keys["model"])] if "model" in keys else []), "--spec-type", keys["type"]]
        if keys["type"] == "ngram-simple":
            # It drafts nothing where size-m is below size-n.
            return [*flags, NGRAM_MATCH, "1", NGRAM_DEPTH, str(depth)]
        fixed_depth = ["--spec-draft-n-min", "0", "--spec-draft-p-min", "0"]  # the default p-min varies it
        return [*flags, "--spec-draft-n-max", str(depth), *fixed_depth]

    def measuring_flags(self, command: Sequence[str]) -> list[str]:
        # Saving ended requests to the host's cache would only delay the next window.
        is_set = any(word.startswith(("--cache-ram", "-cram")) for word in command)
        return ["--metrics"] if is_set else ["--metrics", "--cache-ram", "0"]

    def decoded(self, grown: Totals, answers: int) -> tuple[float, float]:
        return grown.tokens - answers, (grown.token_rows or answers) - answers  # the prefill wrote one token

    def request(self, nonce: str) -> dict[str, Any]:
        return {"timings_per_token": True, "cache_prompt": False}

    def describe(self, client: Client) -> ServerInfo:
        props, setup = client.json("/props"), super().describe(client).setup
        setup |= {"server_version": props.get("build_info"), "slots": props["total_slots"]}
        slot_tokens = props["default_generation_settings"]["n_ctx"]
        return ServerInfo(setup, props["total_slots"], slot_tokens, props.get("model_path"))

    def default_sampling(self, client: Client, model: str) -> dict[str, float] | None:
        settings = client.json("/props")["default_generation_settings"].get("params", {})
        return {
            name: settings[name] for name in ("temperature", "top_p", "top_k", "min_p") if name in settings
        }

    def read(self, metrics: Metrics, streams: Sequence[Stream], depth: int) -> Scrape:
        # Its token counters move only when a request ends, so tokens and drafts come from the streams.
        timings = [_last_whole_step(stream) for stream in streams]
        tokens, drafted, accepted = (
            sum(each.get(key, 0) for each in timings)
            for key in ("predicted_n", "draft_n", "draft_n_accepted")
        )
        totals = Totals(
            steps=self.need(metrics, "llamacpp:n_decode_total"),
            tokens=tokens,
            token_rows=tokens - accepted,
            drafted=drafted,
            drafting_rows=tokens - accepted if drafted else 0,
            prefilled=metrics.get("llamacpp:prompt_tokens_total"),
        )
        running, waiting = (metrics.get(f"llamacpp:requests_{state}") for state in ("processing", "deferred"))
        return Scrape(totals, running, waiting)
