"""Checks the CUDA path on this machine's first card, with no network, and prints one table.

What the card cannot hold is skipped by name. Each row is stored as it comes, so a crash loses none.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import polars as pl
import shapes
import yaml
from common import ROOT, median_ms, snakemake
from contexts import CONTEXTS, DEPTH, prefill_ms
from engine import SAMPLED, Contest, card_here
from repeatability import apart, inside, pairs_of
from shapes import Row, judged, skipped

from speccost.core.files import read_text
from speccost.core.record import read_cell
from speccost.devices.discovery import gpus_wanted, visible_gpus
from speccost.devices.memory import is_out_of_memory
from speccost.engine.batch import Opening
from speccost.report.grid import Grid
from speccost.report.terminal import print_grid

USUAL = ("tests", "confirm", "sweeps", "engine", "large", "head", "dense", "experts")
WORKFLOW_TESTS = ROOT / "tests/test_workflow_engine.py"


def on_cuda(config):
    return bool(gpus_wanted(config["subjects"][0]["device"]))


def tested(what, *arguments):
    command = [sys.executable, "-m", "pytest", "--all", "-q", "--tb=short", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    counts = done.stdout.rstrip().rpartition("\n")[2]
    return Row(what, counts, "all pass", "FAILED" if done.returncode or "skipped" in counts else "met")


def tests(config):
    """Only the files that have GPU tests are read, since the others import tools that this machine may lack."""
    files = [file for file in sorted(ROOT.glob("tests/test_*.py")) if "mark.gpu" in file.read_text()]
    files.remove(WORKFLOW_TESTS)
    chosen = ["-m", "gpu"] if on_cuda(config) else ["-k", "phases_switched_off and CpuOps"]
    yield tested("The kernels and the engine", *files, *chosen)


def confirm(config):
    """These run the real command, on a tiny checkpoint that needs no download."""
    for what, chosen in (
        ("A sweep, a trace, a plan and `confirm`", "confirmed"),
        ("A cell that does not fit, and a Python step", "not confirmed"),
    ):
        yield (
            tested(what, WORKFLOW_TESTS, "-m", "gpu", "-k", chosen)
            if on_cuda(config)
            else skipped(what, "no GPU")
        )


def sweeps(config, out):
    """Of the narrowest, a middle and the widest width: two depths, which also compiles, and then all."""
    if why := Contest(config).shortfall():
        yield skipped("Two sweeps", why)
        return
    widths, subject = config["widths"], config["subjects"][0]["name"]
    some = config | {"widths": sorted({widths[0], widths[len(widths) // 2], widths[-1]})}
    some["measure"] = config.get("measure", {}) | {"idle_seconds": 0, "prefill": False}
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
        stored = [read_cell(file) for file in folder.glob(f"results/{subject}/cells/*.parquet")]
    for name in ("records", "visits"):
        pl.concat(frames[name]).write_csv(out / f"{name}.csv")
    pairs, records = pairs_of(frames["cost_table"]), frames["records"][1]
    drafting = pairs.filter(pl.col("k") > 0)
    each = fmean(cell.run["seconds"] for cell in stored if cell.result.status == "measured")
    yield judged("Device seconds a cell, without idle power and prefill", f"{each:.2f}", "5.1", each <= 5.1)
    yield Row("The same with the whole pipeline", f"{seconds[1] / len(records):.2f}")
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
            yield judged(what, figure, f"{target:.2%}", found[0] <= target) if target else Row(what, figure)
        else:
            yield skipped(what, "the sweeps have no such figure")
    for cells, column in (
        (pairs, "wall_ms"),
        (pairs, "step_j"),
        (drafting, "cost_ratio"),
        (drafting, "energy_ratio"),
    ):
        held, count = inside(cells, column)
        if count:
            what = f"{column} inside the other sweep's interval"
            yield judged(what, f"{held} of {count}", "90%", held >= 0.9 * count)


def engine(config):
    contest = Contest(config)
    if why := contest.shortfall():
        yield skipped("The engine's step", why)
        return
    ms, gb_s = contest.plain_step()
    yield Row("n=1 k=0", f"{ms:.3f} ms, {gb_s:.0f} GB/s")
    if contest.card:
        share = gb_s / contest.peak_gb_s
        yield judged(f"Share of the peak {contest.peak_gb_s} GB/s", f"{share:.1%}", "75%", 0.75 <= share <= 1)
    overhead = contest.phase_overhead()
    yield judged("Phase timing, on against off", f"{overhead:+.2%}", "1%", overhead < 0.01)
    yield from sampling(contest)
    yield from long_contexts(contest)


def sampling(contest):
    for n, k in (contest.grid[0], max(cell for cell in contest.grid if not contest.shortfall(cell[0]))):
        greedy = median_ms(contest.ours(n, k).step, 0.3)
        for draw in (SAMPLED._replace(top_k=0), SAMPLED):
            more = median_ms(contest.ours(n, k, draw=draw).step, 0.3) - greedy
            what = f"Sampling at n={n} k={k}, top_p {draw.top_p} and top_k {draw.top_k}"
            yield Row(what, f"{more:+.3f} ms ({more / greedy:+.1%})")


def long_contexts(contest):
    longest = min(shape.limit for shape in contest.shapes) - DEPTH
    for context in sorted({min(context, longest) for context in CONTEXTS}):
        what, openings = f"Prefill of {context} tokens, and from its opening", (Opening(), Opening())
        if why := contest.shortfall(1, context):
            yield skipped(what, why)
            continue
        fresh, again = (prefill_ms(contest, context, openings[0]) / 1e3 for _ in range(2))
        yield Row(what, f"{fresh:.2f} s, {again:.2f} s")
        steps = (
            median_ms(contest.ours(1, k, context, ngram, openings=openings).step, 0.15)
            for k, ngram in ((0, False), (DEPTH, False), (DEPTH, True))
        )
        figure = "{:.2f}, {:.2f} and {:.2f} ms".format(*steps)
        yield Row(f"Its step at n=1: k=0, and k={DEPTH} by model and by n-gram", figure)


def send_rows(name, config, others, out, parent):
    parts = {
        "tests": lambda: tests(config),
        "confirm": lambda: confirm(config),
        "sweeps": lambda: sweeps(config, out),
        "engine": lambda: engine(config),
        "large": lambda: shapes.large(config),
        "head": lambda: shapes.head(others),
        "dense": lambda: shapes.dense(config),
        "experts": lambda: shapes.experts(others),
        "rival": lambda: shapes.rival(others),
        "examples": lambda: shapes.examples(
            others, out, others["subjects"][0].get("hardware") or card_here()
        ),
    }
    with (out / f"{name}.log").open("w", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        try:
            for row in parts[name]():
                parent.send(row)
        except Exception as error:
            traceback.print_exc()
            said = "out of memory" if is_out_of_memory(error) else type(error).__name__
            verdict = "skipped" if is_out_of_memory(error) else "FAILED"
            parent.send(Row(f"The rest of `{name}`", f"{said}: see {name}.log", "", verdict))


def rows_of(name, *arguments):
    """A part has a process of its own, so that it frees the card and a crash ends only that part."""
    context = get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    with theirs:
        (process := context.Process(target=send_rows, args=(name, *arguments, theirs))).start()
    with ours, suppress(EOFError):
        while True:
            yield ours.recv()
    process.join()
    if process.exitcode:
        yield Row(f"The rest of `{name}`", f"its process ended with status {process.exitcode}", "", "FAILED")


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
    out, device = options.out.absolute(), "The CPU, not a GPU"
    if on_cuda(config):
        if not visible_gpus():
            sys.exit("error: no NVIDIA GPU can be seen here")
        device, os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus()[0].name, visible_gpus()[0].uuid
    out.mkdir(parents=True, exist_ok=True)
    rows, began = [], time.monotonic()
    for name in options.part or USUAL:
        print(f"{time.monotonic() - began:4.0f} s: {name}", flush=True)
        for row in rows_of(name, config, others, out):
            rows.append(row)
            print(f"        {row.what}: {row.figure}", flush=True)
            with (out / "summary.txt").open("w") as summary, redirect_stdout(summary):
                title = f"{device}: {time.monotonic() - began:.0f} s"
                print_grid(title, Grid(["check", "figure", "target", ""], list(map(list, rows))))
    print((out / "summary.txt").read_text())
    return int(any(row.verdict == "FAILED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
