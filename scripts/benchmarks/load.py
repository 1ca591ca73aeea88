"""The capacity model against a real server under Poisson arrivals, at 30, 60 and 85% of its capacity.

    python scripts/benchmarks/load.py vllm [SECONDS]       # needs `scripts/install-server vllm`
    python scripts/benchmarks/load.py llamacpp [SECONDS]   # in the folder of scripts/example-llamacpp

It sweeps the server, and then sends each load for SECONDS, without speculation and with serve.sh. Capacity is the
rate that keeps the server's batch full. The model is given the arrivals and lengths that the server got.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from common import ROOT, snakemake

from speccost import MeasuredModel, simulate
from speccost.core.store import read_table
from speccost.steps.confirm import beside_the_model
from speccost.subjects.config import parse_config
from speccost.subjects.trials import Confirming, ReplicaLoad

SHARES = (0.3, 0.6, 0.85)


def vllm():
    costs = {
        "BASE_MS": 15,
        "ROW_MS": 0.4,
        "PREFILL_MS": 0.08,
        "CACHED_MS": 2e-4,
        "DRAFT_MS": 1.5,
        "ACCEPT": 0.7,
    }
    launch = ["env", *(f"SIM_{name}={value}" for name, value in costs.items()), "SIM_END=100"]
    launch += [str(ROOT / "tests/servers/vllm-sim"), "--max-num-seqs", "16"]
    subject = {"launch": launch, "draft": str(ROOT / ".venv/servers/vllm-model")}
    return subject, [1, 4, 8, 16], 500, 100


def llamacpp():
    target, draft = (str(Path(f"smollm2-{size}.gguf").absolute()) for size in ("360M", "135M"))
    launch = ["llama-server", "-m", target, "-np", "4", "-c", "4096", "--offline"]
    return (
        {"launch": launch, "draft": draft, "acceptance_tokens": 32, "acceptance_steps": 200},
        [1, 2, 3, 4],
        48,
        32,
    )


def main(flavor, seconds=40):
    subject, widths, inputs, outputs = {"vllm": vllm, "llamacpp": llamacpp}[flavor]()
    subject |= {"name": "s", "flavor": flavor, "gpus": 0, "context": inputs + outputs // 2}
    config = {"subjects": [subject], "widths": widths, "depths": [2], "measure": {"max_seconds": 4}}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        snakemake(Path(folder), config)
        model = MeasuredModel.load("results/s/cost_table.parquet")
        schedule = Path("results/s/schedule.parquet")
        depths = {row["n"]: row["scheduled_k"] for row in read_table(schedule)[0].to_pylist()}
        is_schedule = json.loads(Path("results/recommendation.json").read_text())["policy"] == "plan"
        runs = {"plain": 0, "plan": depths if is_schedule else depths[1]}
        offers = {}
        for run, k in runs.items():
            full = simulate(model, input_tokens=inputs, output_tokens=outputs, concurrency=widths[-1], k=k)
            rates = [share * full.requests_per_second for share in SHARES]
            offers[run] = [ReplicaLoad(float(seconds), rate, None, inputs, outputs) for rate in rates]
        (kind,) = parse_config(config).kinds()
        asked = Confirming({1: depths[1]}, {kind.context: 1}, offers, Path("results/s/export"))
        served = kind.confirm(asked, 0, Path("logs")).served
    print(f"depths served: {depths}")
    for (run, offer), requests in served.items():
        found, share = beside_the_model(model, runs[run], requests), SHARES[offers[run].index(offer)]
        pairs = zip(("ms a token", "p95", "first token"), found["measured"], found["modelled"], strict=True)
        said = "; ".join(
            f"{name} {real:.1f}, model {ours:.1f} ({ours / real - 1:+.1%})" for name, real, ours in pairs
        )
        print(f"{run} at {share:.0%} ({offer.requests_per_second:.2f}/s, {len(requests)} requests): {said}")


if __name__ == "__main__":
    main(*sys.argv[1:])
