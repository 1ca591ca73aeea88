"""Sets predictions beside published figures: python scripts/benchmarks/prediction.py

No constant was set from the two papers or the verify fit. The last two tables are no check: DRAFT_LAYER_MS,
REJECTION_MS and DRAFT_PASS_MS were set from them. The papers give whole runs' throughput, prefills included, so
they are simulated. They do not give their requests' lengths: those below are guesses at each dataset's.
"""

import time
from typing import NamedTuple

from speccost import PredictedModel, simulate
from speccost.config.acceptance import flat_rate
from speccost.prediction.calibration import shipped
from speccost.prediction.deployment import Deployment, read_hardware

MT_BENCH, MATH500, HUMANEVAL = (200, 350), (100, 800), (150, 400)  # tokens in and out
# arXiv 2503.01840, table 3: SGLang 0.4.4, H100, Llama-3.1-8B, MT-Bench, a chain of 3.
EAGLE3 = {2: 1.81, 4: 1.82, 8: 1.62, 16: 1.48, 24: 1.39, 32: 1.32, 48: 1.38, 56: 1.34, 64: 1.38}
# arXiv 2602.06036, table 3: SGLang, B200, block 16. Tokens a step, then tokens a second without and with it.
DFLASH_WIDTHS = (1, 4, 8, 16, 32)
DFLASH = {
    "qwen3-8b": (MATH500, 8.01, (230, 861, 1666, 3133, 5694), (1175, 3884, 7485, 12268, 16076)),
    "qwen3-30b-a3b": (
        HUMANEVAL,
        8.09,
        (229, 686, 1068, 1681, 2713),
        (802, 2078, 3442, 5429, 8314),
    ),  # the Coder's shape
}
# vLLM's issue 20780: ms of a step by depth, for Llama-3.1-8B with EAGLE at n=1. The card is taken to be an H100.
EAGLE_STEPS = {0: 7.07, 2: 9.2, 3: 9.8, 4: 10.7, 5: 11.4, 6: 12.1, 7: 12.8}
CONTEXT = 512


class Speedup(NamedTuple):
    case: str
    n: int
    published: float
    predicted: float
    is_anchor: bool = False  # acceptance was taken from it


def model_of(card, target, draft, server, calibration=None):
    return PredictedModel(
        Deployment.of(read_hardware(card), target, draft),
        CONTEXT,
        None,
        server,
        calibration,
        max_num_seqs=1024,
    )


def tokens_per_second(model, lengths, n, k=0, tokens=1):
    model.acceptance = flat_rate(tokens, k)
    run = simulate(model, input_tokens=lengths[0], output_tokens=lengths[1], concurrency=n, k=k)
    return run.requests_per_second * lengths[1]


def speedup(model, lengths, n, k, tokens):
    return tokens_per_second(model, lengths, n, k, tokens) / tokens_per_second(model, lengths, n)


def speedups(calibration=None):
    model, tokens = model_of("h100", "llama-3.1-8b", "eagle3", "sglang", calibration), 2.0
    for _ in range(4):  # the paper gives no acceptance, so it is taken from n=2
        tokens *= EAGLE3[2] / speedup(model, MT_BENCH, 2, 3, tokens)
    found = [
        Speedup(
            f"EAGLE-3, {tokens:.2f} tokens a step",
            n,
            published,
            speedup(model, MT_BENCH, n, 3, tokens),
            n == 2,
        )
        for n, published in EAGLE3.items()
    ]
    for target, (lengths, tokens, plain, drafted) in DFLASH.items():
        model = model_of("b200", target, "dflash", "sglang", calibration)
        for n, without, with_it in zip(DFLASH_WIDTHS, plain, drafted, strict=True):
            found.append(
                Speedup(f"DFlash, {target}", n, with_it / without, speedup(model, lengths, n, 15, tokens))
            )
    return found


def vllm_verify_ms(n, k, context):
    """The fit in SpecDecode-Bench's simulator: H100, Llama-3.1-8B, n from 1 to 64."""
    return 5.886 + 0.02101 * n * (k + 1) + 0.0000393 * n * context


def table(title, rows):
    print(f"\n| {title} | Published | Predicted | Error |\n|---|---|---|---|")
    for name, published, predicted in rows:
        print(f"| {name} | {published:.4g} | {predicted:.4g} | {predicted / published - 1:+.0%} |")


def main():
    table("Speedup", [(f"{each.case}, n={each.n}", each.published, each.predicted) for each in speedups()])
    plain = [
        (f"{target}, n={n}", rate, tokens_per_second(model_of("b200", target, None, "sglang"), lengths, n))
        for target, (lengths, _, rates, _) in DFLASH.items()
        for n, rate in zip(DFLASH_WIDTHS, rates, strict=True)
    ]
    table("The DFlash paper's tokens a second without drafts", plain)
    model = model_of("h100", "llama-3.1-8b", "eagle", "vllm")
    cells = [(n, k) for n in (1, 16, 64) for k in (0, 3, 7)]
    fit = [vllm_verify_ms(n, k, CONTEXT) for n, k in cells]
    table(
        "vLLM's verify fit, ms",
        [(f"n={n} k={k}", ms, model.verify_ms(n, k)) for (n, k), ms in zip(cells, fit, strict=True)],
    )
    extra = [
        (f"k={k}", ms - EAGLE_STEPS[0], model.step_ms(1, k) - model.step_ms(1, 0))
        for k, ms in EAGLE_STEPS.items()
        if k
    ]
    table("What EAGLE adds to a step, ms (no check)", extra)
    # arXiv 2601.11580: vLLM 0.10.1, H100.
    model = model_of("h100", "qwen3-8b", "qwen3-0.6b", "vllm")
    table(
        "A draft pass over a target pass (no check)",
        [("Qwen3-0.6B, 8B", 0.375, model.draft_ms(1, 1) / model.verify_ms(1, 0))],
    )
    began = time.perf_counter()
    model = PredictedModel.of("b200", "gpt-oss-120b", "eagle3", acceptance=0.7)
    costs = [model.cost(2**power, k) for power in range(8) for k in range(8)]
    print(
        f"\n{len(costs)} cells in {1e3 * (time.perf_counter() - began):.0f} ms. {shipped().rows:,} rows were fitted."
    )


if __name__ == "__main__":
    main()
