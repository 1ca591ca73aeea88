"""Checks the CUDA path on this machine's card, with no network, and prints one table."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing import get_context
from pathlib import Path

import polars as pl
import shapes
import yaml
from common import ROOT, median_ms, snakemake
from contexts import CONTEXTS, DEPTH, prefill_ms
from engine import SAMPLED, Contest, card_here
from repeatability import apart, inside, pairs_of

from speccost.core.files import read_text
from speccost.devices.discovery import gpus_wanted, visible_gpus
from speccost.engine.batch import Opening
from speccost.report.grid import Grid
from speccost.report.terminal import print_grid

# Each part gives rows of: what, the figure, the target, and whether it was met (None if there is none).


def tests(config):
    on_cuda = gpus_wanted(config["subjects"][0]["device"])
    chosen = ["-m", "gpu"] if on_cuda else ["-k", "phases_switched_off and CpuOps"]
    files = [f"tests/test_{name}.py" for name in ("engine", "kernels", "sampling", "eagle", "experts")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
    done = subprocess.run([*command, *chosen], cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    if done.returncode or "skipped" in done.stdout:
        raise RuntimeError("a test failed or was skipped")
    return [("Tests", done.stdout.splitlines()[-1].split(",")[0], "all pass", True)]


def sweeps(config, out):
    """Of the narrowest, a middle and the widest width: two depths, which also compiles, and then all."""
    widths, subject = config["widths"], config["subjects"][0]["name"]
    some = config | {"widths": sorted({widths[0], widths[len(widths) // 2], widths[-1]})}
    frames, seconds = {"cost_table": [], "records": [], "visits": []}, []
    with tempfile.TemporaryDirectory() as scratch:
        for index in (1, 2):
            folder = Path(scratch, str(index))
            seconds.append(snakemake(folder, some | {"max_depth": 1} if index == 1 else some))
            print((folder / "snakemake.log").read_text())
            for name, runs in frames.items():
                runs.append(
                    pl.read_parquet(folder / f"results/{subject}/{name}.parquet").with_columns(sweep=index)
                )
        shutil.copy(folder / "results/report.html", out)
    for name in ("records", "visits"):
        pl.concat(frames[name]).write_csv(out / f"{name}.csv")
    pairs, records = pairs_of(frames["cost_table"]), frames["records"][1]
    drafting, each = pairs.filter(pl.col("k") > 0), seconds[1] / len(records)
    rows = [
        ("Seconds per cell, every visit and the whole pipeline included", f"{each:.2f}", "5.1", each <= 5.1)
    ]
    for what, cells, column, target in (
        ("Two sweeps, median difference in ms as a ratio to k=0", drafting, "cost_ratio", 0.001),
        ("The same in joules", drafting, "energy_ratio", 0.003),
        ("Two sweeps, median difference in ms", pairs, "wall_ms", None),
        ("The same in joules", pairs, "step_j", None),
        ("The same for the draft's joules", drafting, "draft_j", None),
        (
            "Counter against instant power, median",
            records.with_columns(counter_j_b="power_j"),
            "counter_j",
            None,
        ),
    ):
        if found := apart(cells, column):
            figure = "{:.2%} (worst {:.2%})".format(*found)
            rows.append((what, figure, target and f"{target:.2%}", target and found[0] <= target))
    for cells, column in (
        (pairs, "wall_ms"),
        (pairs, "step_j"),
        (drafting, "cost_ratio"),
        (drafting, "energy_ratio"),
    ):
        held, count = inside(cells, column)
        if count:
            rows.append(
                (
                    f"{column} inside the other sweep's interval",
                    f"{held} of {count}",
                    "90%",
                    held >= 0.9 * count,
                )
            )
    return rows


def engine(config):
    contest = Contest(config)
    ms, gb_s = contest.plain_step()
    rows = [("n=1 k=0", f"{ms:.3f} ms, {gb_s:.0f} GB/s", None, None)]
    if contest.card:
        share = gb_s / contest.peak_gb_s
        rows.append((f"Share of the peak {contest.peak_gb_s} GB/s", f"{share:.1%}", "75%", share >= 0.75))
    overhead, ratio = contest.phase_overhead(), contest.ratio(contest.grid)
    rows.append(("Phase timing, on against off", f"{overhead:+.2%}", "1%", overhead < 0.01))
    rows.append((f"Against eager transformers, {len(contest.grid)} cells", f"{ratio:.2f}x", "2x", ratio >= 2))
    return [*rows, *sampling(contest), *long_contexts(contest)]


def sampling(contest):
    for n, k in (contest.grid[0], contest.grid[-1]):
        greedy = median_ms(contest.ours(n, k).step, 0.3)
        for draw in (SAMPLED._replace(top_k=0), SAMPLED):
            more = median_ms(contest.ours(n, k, draw=draw).step, 0.3) - greedy
            what = f"Sampling at n={n} k={k}, top_p {draw.top_p} and top_k {draw.top_k}"
            yield what, f"{more:+.3f} ms ({more / greedy:+.1%})", None, None


def long_contexts(contest):
    longest = min(model.shape.limit for model in contest.models) - DEPTH
    for context in sorted({min(context, longest) for context in CONTEXTS}):
        openings = Opening(), Opening()
        fresh, again = (prefill_ms(contest, context, openings[0]) / 1e3 for _ in range(2))
        yield (
            f"Prefill of {context} tokens, and from its opening",
            f"{fresh:.2f} s, {again:.2f} s",
            None,
            None,
        )
        steps = (
            median_ms(contest.ours(1, k, context, ngram, openings=openings).step, 0.15)
            for k, ngram in ((0, False), (DEPTH, False), (DEPTH, True))
        )
        figure = "{:.2f}, {:.2f} and {:.2f} ms".format(*steps)
        yield f"Its step at n=1: k=0, and k={DEPTH} by model and by n-gram", figure, None, None


def compiled(config):
    """Every cell compiles anew, so only two are tried: plain decoding and the middle of the grid."""
    contest = Contest(config)
    cells = contest.grid[0], contest.grid[len(contest.grid) // 2]
    ratio = contest.ratio(cells, compiled=True)
    return [(f"Against torch.compile, at {' and '.join(map(str, cells))}", f"{ratio:.2f}x", "1x", ratio > 1)]


USUAL = ("tests", "sweeps", "engine", "compiled", "large", "head", "experts")


def logged(name, config, others, out):
    parts = {
        "tests": lambda: tests(config),
        "sweeps": lambda: sweeps(config, out),
        "engine": lambda: engine(config),
        "compiled": lambda: compiled(config),
        "large": lambda: shapes.large(config),
        "head": lambda: shapes.head(others),
        "experts": lambda: shapes.experts(others),
        "rival": lambda: shapes.rival(others),
        "examples": lambda: shapes.examples(
            others, out, others["subjects"][0].get("hardware") or card_here()
        ),
    }
    with (out / f"{name}.log").open("w", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        try:
            return list(parts[name]())
        except Exception:
            traceback.print_exc()
            raise


def main():
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument(
        "--part",
        choices=[*USUAL, "rival", "examples"],
        action="append",
        help="run only this; may be repeated",
    )
    parser.add_argument("--config", type=Path, default=ROOT / "config/gpu.yaml")
    parser.add_argument("--shapes", type=Path, default=ROOT / "config/gpu-shapes.yaml")
    options = parser.parse_args()
    config, others = (yaml.safe_load(read_text(file)) for file in (options.config, options.shapes))
    out = options.out.absolute()
    on_cuda = gpus_wanted(config["subjects"][0]["device"])
    if on_cuda and not visible_gpus():
        sys.exit("error: no NVIDIA GPU can be seen here")
    out.mkdir(parents=True, exist_ok=True)
    rows, began, broken = [], time.monotonic(), False
    for name in options.part or USUAL:
        print(f"{time.monotonic() - began:4.0f} s: {name}", flush=True)
        try:
            # A process each, so that a part frees the card and a crash ends only that part.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found = pool.submit(logged, name, config, others, out).result()
        except Exception as error:
            found, broken = [], True
            rows.append([name, f"{type(error).__name__}: see {name}.log", "", "FAILED"])
        rows += [
            [what, figure, target or "", {True: "met", False: "missed"}.get(met, "")]
            for what, figure, target, met in found
        ]
    title = f"{visible_gpus()[0].name if on_cuda else 'The CPU, not a GPU'}: {time.monotonic() - began:.0f} s"
    with (out / "summary.txt").open("w") as summary, redirect_stdout(summary):
        print_grid(title, Grid(["check", "figure", "target", ""], rows))
    print((out / "summary.txt").read_text())
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
