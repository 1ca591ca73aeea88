"""Metrale."""

from collections.abc import Sequence
from typing import Any

from speccost.core.errors import Refusal
from speccost.models.heads import ModelPair
from speccost.subjects.server.client import Metrics
from speccost.subjects.server.flavor import ADDRESS_FLAGS, LOOPBACK, Flavor, Keys, Scrape, Totals
from speccost.subjects.server.streams import Stream

PHASES = "metrale_sched_phase_seconds"
DRAFT_FLAGS = ("--speculative", "--num-drafts", "--spec-", "--mtp-gate", "--mtp-k-ladder", "--mtp-dcut")


class Metrale(Flavor):
    reserved = (*DRAFT_FLAGS, "--telemetry", "--bind", *ADDRESS_FLAGS)
    width_flag = "--max-num-seqs and --max-batch-size"
    export_name = "metrale.toml"
    metrics_flag = "with --telemetry basic"
    needs_draft = False  # it drafts with the model's own MTP head

    def keys_of(self, kind: str, name: str) -> Keys:
        return {} if kind == "mtp" else {"model": name}

    def check_drafter(self, keys: Keys) -> None:
        if keys:
            raise Refusal("Metrale is measured with the model's own MTP head: give `draft: mtp`, or no draft")

    def check_models(self, pair: ModelPair) -> None:
        """Which models' heads it can run is not known, so it is left to say so itself."""

    def flags(self, depth: int, keys: Keys) -> list[str]:
        # Left to itself it gates speculation, drafts less in wide batches, and prunes drafts.
        fixed = ["--mtp-gate", "force", "--mtp-k-ladder", f"32:{depth}", "--mtp-dcut-ratio", "1.0"]
        return ["--speculative", "--num-drafts", str(depth), *fixed] if depth else []

    def measuring_flags(self, command: Sequence[str]) -> list[str]:
        return ["--telemetry", "basic"]

    def forcing(self, tokens: int, width: int) -> dict[str, Any]:
        return {"min_tokens": tokens}  # it has no ignore_eos

    def decoded(self, grown: Totals, answers: int) -> tuple[float, float]:
        return grown.verified_tokens or 0, grown.drafting_rows or 0

    def accepted_by_position(self, metrics: Metrics, depth: int) -> list[float] | None:
        verified = metrics.series("metrale_spec_verify_steps_total")
        return [
            sum(each.value for each in verified if int(each.labels["accepted"]) > at) for at in range(depth)
        ]

    def address(self, port: int) -> list[str]:
        return ["--bind", LOOPBACK, "--port", str(port)]

    def request(self, nonce: str) -> dict[str, Any]:
        return {"reasoning_effort": "none"}  # it does not speculate while thinking

    def read(self, metrics: Metrics, streams: Sequence[Stream], depth: int) -> Scrape:
        tokens = self.need(metrics, "metrale_decoded_tokens_total")
        verified = metrics.series("metrale_spec_verify_steps_total")
        millijoules = metrics.get("metrale_gpu_energy_millijoules_total")
        plain_steps = tokens // max(len(streams), 1)  # they have no counter
        active = self.need(metrics, "metrale_sched_active") if depth else metrics.get("metrale_sched_active")
        totals = Totals(
            steps=metrics.count(f"{PHASES}_count", phase="step_mtp") if depth else plain_steps,
            tokens=tokens,
            drafted=sum(int(each.labels["drafts"]) * each.value for each in verified),
            drafting_rows=sum(each.value for each in verified),
            verified_tokens=sum((int(each.labels["accepted"]) + 1) * each.value for each in verified),
            prefilled=metrics.get("metrale_sched_batch_prefill_seqs_sum"),
            draft_s=metrics.get(f"{PHASES}_sum", phase="propose"),
            joules=millijoules and millijoules / 1e3,
        )
        running = active and active + metrics.count("metrale_sched_prefilling")
        waiting = active and metrics.count("metrale_sched_pending") + metrics.count("metrale_sched_swapped")
        return Scrape(totals, running, waiting)
