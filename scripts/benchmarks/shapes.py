"""The parts of scripts/check-gpu on long contexts, wide batches, EAGLE-3 heads, experts and transformers.

On a CPU they run a few small cells, which shows only that they work.
"""

import json
import tempfile
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import polars as pl
from common import median_ms, snakemake
from engine import Contest
from prediction import EAGLE3, vllm_verify_ms

from speccost import PredictedModel, StageTimings
from speccost.devices.memory import release_memory
from speccost.engine.batch import Opening
from speccost.models.checkpoint import fetch_config

CUT_LAYERS, DEPTHS = 4, range(8)


class Row(NamedTuple):
    what: str
    figure: str
    target: str = ""
    verdict: str = ""


def judged(what, figure, target, is_met):
    return Row(what, figure, target, "met" if is_met else "missed")


def skipped(what, why):
    return Row(what, why, "", "skipped")


def contest_of(config, index, **keys):
    return Contest(config | {"subjects": [config["subjects"][index] | keys]})


def verify_ms(decoder, steps=9):
    stages, times = StageTimings(), []
    for _ in range(steps):
        decoder.step(stages)
        times.append(stages.take_totals_ms()["verify"])
    return median(times)


def bandwidth(contest, what, decoder, target):
    """Of the verify pass, on the weights and caches that it touches. A share above the peak is a fault."""
    ms = verify_ms(decoder)
    gb_s, experts = contest.bytes_touched(decoder) / ms / 1e6, decoder.experts_touched()
    figure = f"{ms:.2f} ms, {gb_s:.0f} GB/s" + (f", {experts:.1f} experts" if experts else "")
    if not contest.card:
        return Row(what, figure)
    share = gb_s / contest.peak_gb_s
    figure += f": {share:.0%} of peak"
    return judged(what, figure, f"{target:.0%}", target <= share <= 1) if target else Row(what, figure)


def large(config):
    """The long context is tried with 8 sequences, or with fewer if the card cannot hold them."""
    contest, openings = contest_of(config, 0, draft="ngram"), (Opening(), None)
    context, widths = (32_000, (8, 4, 2, 1)) if contest.on_cuda else (100, (2,))
    what = f"Verify at a context of {context}"
    if n := next((n for n in widths if not contest.shortfall(n, context)), None):
        for k in DEPTHS:
            yield bandwidth(
                contest, f"{what}, n={n} k={k}", contest.ours(n, k, context, openings=openings), 0.8
            )
            release_memory()
    else:
        yield skipped(what, contest.shortfall(1, context))
    widths = []
    for n in (1, 2, 4, 8, 16, 32, 64) if contest.on_cuda else (1, 2):
        if why := contest.shortfall(n):
            yield skipped(f"Verify time at n={n}", why)
        else:
            widths.append(n)
    if widths:
        yield from beside_vllm(contest, widths, openings)


def beside_vllm(contest, widths, openings):
    ours = {cell: verify_ms(contest.ours(*cell, openings=openings)) for cell in product(widths, DEPTHS)}
    ratios = {cell: ms / vllm_verify_ms(*cell, contest.subject.context) for cell, ms in ours.items()}
    for (n, k), ms in ours.items():
        print(f"n={n} k={k}: {ms:.2f} ms, {ratios[n, k]:.2f} of vLLM's fit")
    worst, what = max(ratios, key=ratios.get), f"Verify time over vLLM's fit for an H100, {len(ours)} cells"
    figure = f"median {median(ratios.values()):.2f}, worst {ratios[worst]:.2f} at {worst}"
    yield judged(what, figure, "1", ratios[worst] <= 1) if contest.card == "h100" else Row(what, figure)
    six, seven = ours[widths[-1], 6], ours[widths[-1], 7]
    what = f"Verify at n={widths[-1]}, k=6 and k=7"
    yield judged(what, f"{six:.2f} and {seven:.2f} ms", "in order, to 2%", six <= 1.02 * seven)


def head(config):
    """The paper gives no acceptance, so ours is the config's. Its runs include prefill, and ours do not."""
    contest, openings = contest_of(config, 0), (Opening(), Opening())
    tokens = contest.subject.acceptance.mean_length

    def speedup(decoder):
        return tokens * median_ms(decoder.plain().step, 0.15) / median_ms(decoder.step, 0.15)

    for n, published in EAGLE3.items() if contest.on_cuda else [(2, EAGLE3[2])]:
        what = f"EAGLE-3 at n={n} k=3, given {tokens} tokens a step"
        if why := contest.shortfall(n):
            yield skipped(what, why)
        else:
            yield Row(
                what, f"{speedup(contest.ours(n, 3, openings=openings)):.2f}x; the paper's {published}x"
            )


def expert_cells(contest):
    return list(product((1, 32 if contest.on_cuda else 2), (0, 3)))


def experts(config):
    """A whole model takes minutes to compile, so here the race is on a slice of its layers and vocabulary.

    That favours the engine, whose fixed costs are lower, so only `rival` judges the target.
    """
    contest = contest_of(config, 1)
    for n, k in expert_cells(contest):
        what = f"Experts: verify at n={n} k={k}"
        if why := contest.shortfall(n):
            yield skipped(what, why)
        else:
            yield bandwidth(contest, what, contest.ours(n, k), 0.7 if n > 1 else None)
    del contest
    release_memory()
    whole = fetch_config(config["subjects"][1]["target"]).config
    layers = min(CUT_LAYERS, whole["num_hidden_layers"])
    vocab = whole["vocab_size"] * layers // whole["num_hidden_layers"] // 64 * 64
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps(whole | {"num_hidden_layers": layers, "vocab_size": vocab})
        )
        for row in rival(config, f"Experts, on {layers} layers", target=folder):
            yield row if row.verdict == "skipped" else Row(row.what, row.figure)


def rival(config, name="Experts", **keys):
    """Neither side pays for drafts."""
    contest = contest_of(config, 1, draft="ngram", **keys)
    cells = expert_cells(contest)
    return race(contest, name, cells, cells if contest.on_cuda else [])


def dense(config):
    """Every cell compiles anew, so only two are compiled: plain decoding and the middle of the grid."""
    contest = Contest(config)
    return race(contest, "Dense", contest.grid, [contest.grid[0], contest.grid[len(contest.grid) // 2]])


def race(contest, name, cells, compiled_cells):
    """The engine runs first and then transformers, so that the card holds only one side's weights at a time."""
    import torch

    if contest.on_cuda and not torch.cuda.is_available():
        yield skipped(f"{name}: against transformers", "this torch has no CUDA")
        return
    for n in sorted({n for n, _ in cells}):
        if why := contest.shortfall(n):
            yield skipped(f"{name}: against transformers at n={n}", why)
    seconds = 0.15 if contest.on_cuda else 0.3
    ours = {
        cell: median_ms(contest.ours(*cell).step, seconds) for cell in cells if not contest.shortfall(cell[0])
    }
    if not ours:
        return
    del contest.session

    def ratio(cell, compiled):
        release_memory()
        ms, mode = contest.fastest_peer(*cell, compiled, seconds)
        print(f"{cell}: ours {ours[cell]:.2f} ms, {mode} {ms:.2f} ms")
        return ms / ours[cell], mode

    eager = {cell: ratio(cell, False) for cell in ours}
    mean = geometric_mean(each for each, _ in eager.values())
    yield Row(f"{name}: against eager transformers, {len(eager)} cells", f"{mean:.2f}x")
    for cell in filter(ours.__contains__, compiled_cells):
        found = sorted([eager[cell], ratio(cell, True)])
        figure = " and ".join(f"{each:.2f}x ({mode})" for each, mode in found)
        yield judged(f"{name}: against transformers' fastest mode at {cell}", figure, "2x", found[0][0] >= 2)


def examples(config, out, card):
    """Whole sweeps, which `speccost report` opens anywhere. The predictor prices vLLM's step, and not the engine's."""
    fitting = []
    for index, subject in enumerate(config["subjects"]):
        if why := contest_of(config, index).shortfall():
            yield skipped(f"{subject['name']}: its sweep", why)
        else:
            fitting.append(subject)
    if fitting:
        snakemake(out / "examples", config | {"subjects": fitting})
    for subject in fitting:
        if not card:
            yield skipped(
                f"{subject['name']}: the predictor's error", "the predictor does not know this card"
            )
            continue
        table = pl.read_parquet(out / f"examples/results/{subject['name']}/cost_table.parquet").filter(
            status="measured"
        )
        model = PredictedModel.of(card, subject["target"], subject["draft"], subject["context"])
        for what, column, predicted in (
            ("ms", "wall_ms", model.step_ms),
            (
                "ratios to k=0",
                "cost_ratio",
                lambda n, k, model=model: model.step_ms(n, k) / model.step_ms(n, 0),
            ),
        ):
            cells = table.filter(pl.col("k") >= (column == "cost_ratio")).select("n", "k", column).iter_rows()
            errors = [abs(predicted(n, k) / measured - 1) for n, k, measured in cells]
            figure = f"median {median(errors):.0%}, worst {max(errors):.0%}"
            yield Row(f"{subject['name']}: the predictor's error in {what}", figure)
