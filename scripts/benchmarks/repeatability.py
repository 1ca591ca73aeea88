"""Whether a sweep's figures hold on a second run, and how long it takes.

    python scripts/benchmarks/repeatability.py [--runs 3] [--busy 3] [--config FILE] [--beside OTHER_CHECKOUT]

Each run is `scripts/run` in an empty folder. With --beside, the two checkouts take turns. Run each once first,
so that neither installs, downloads or compiles. --busy adds runs beside a program that takes one core for a minute,
from moments that are spread over a quiet run's length, and compares them with the quiet runs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import combinations, product
from pathlib import Path
from statistics import median

import polars as pl
from common import ROOT

c = pl.col
HOG = "import time\ntime.sleep({})\nend = time.time() + 60\nwhile time.time() < end: pass"


def with_speedup(table):
    """Format 1 has none in its table."""
    if "speedup" in table.columns:
        return table
    return table.with_columns(speedup=c("tokens_per_step") * c("wall_ms").first().over("n") / c("wall_ms"))


def pairs_of(tables, others=None):
    pairs = product(tables, others) if others else combinations(tables, 2)
    measured = ([with_speedup(table).filter(status="measured") for table in pair] for pair in pairs)
    return pl.concat(a.join(b, ["n", "k"], suffix="_b") for a, b in measured)


def apart(pairs, column):
    """The median and the worst difference between two runs. None where the column is empty."""
    shares = pairs.select((c(column) / c(f"{column}_b") - 1).abs().fill_nan(None)).to_series()
    return None if shares.median() is None else (shares.median(), shares.max())


def inside(pairs, column):
    """How many figures lie inside the other run's interval, and of how many."""
    tests = [
        c(f"{column}{theirs}").is_between(f"{column}_low{ours}", f"{column}_high{ours}")
        for ours, theirs in (("", "_b"), ("_b", ""))
    ]
    found = pl.concat(pairs.select(test.alias("inside")) for test in tests)["inside"].drop_nulls()
    return found.sum(), len(found)


def run(checkout, config):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        arguments = ["--configfile", config] if config else []
        subprocess.run([checkout / "scripts/run", *arguments], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began, pl.read_parquet(
            next(Path(folder).glob("results/*/cost_table.parquet"))
        )


def run_busy(checkout, config, moment):
    """None if it made no table."""
    with subprocess.Popen([sys.executable, "-c", HOG.format(moment)]) as hog:
        try:
            return run(checkout, config)
        except subprocess.CalledProcessError:
            return None
        finally:
            hog.kill()


def summarise_busy(checkout, config, count, seconds, tables):
    runs = [run_busy(checkout, config, median(seconds) * index / count) for index in range(count)]
    done = list(filter(None, runs))
    print(f"  beside a busy core: {len(done)} of {count} tables, in {[round(each) for each, _ in done]} s")
    if done:
        pairs = pairs_of([table for _, table in done], tables).filter(c("k") > 0)
        print(
            "  their speedups from a quiet run's: median {:.1%}, worst {:.1%}".format(
                *apart(pairs, "speedup")
            )
        )


def summarise(checkout, seconds, tables):
    pairs = pairs_of(tables)
    drafting = pairs.filter(c("k") > 0)
    print(f"{checkout}: {median(seconds):.0f} s ({min(seconds):.0f} to {max(seconds):.0f})")
    print("  speedups between two runs: median {:.1%}, worst {:.1%}".format(*apart(drafting, "speedup")))
    print("  ms between two runs: median {:.1%}, worst {:.1%}".format(*apart(pairs, "wall_ms")))
    print("  ms inside the other run's interval: {} of {}".format(*inside(pairs, "wall_ms")))
    overlap = (c("wall_ms_low") <= c("wall_ms_high_b")) & (c("wall_ms_low_b") <= c("wall_ms_high"))
    print(f"  ms whose two intervals overlap: {len(pairs.filter(overlap))} of {len(pairs)}")
    if "cost_ratio" in pairs.columns:
        for column in ("cost_ratio", "speedup"):
            width = (drafting[f"{column}_high"] / drafting[column] - 1).median()
            print(
                "  {} inside it: {} of {}".format(column, *inside(drafting, column))
                + f", at a median of ±{width:.1%}"
            )
        further = pl.concat(tables).filter(c("k") > 0).group_by(c("visits") > c("visits").min())
        for is_further, count, width in further.agg(
            pl.len(), (c("cost_ratio_high") / c("cost_ratio") - 1).median()
        ).rows():
            print(
                f"  {count} cells {'with' if is_further else 'without'} further visits: cost_ratio ±{width:.1%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--busy", type=int, default=0)
    parser.add_argument("--config", type=lambda name: Path(name).absolute())
    parser.add_argument("--beside", type=lambda name: Path(name).absolute())
    options = parser.parse_args()
    checkouts = list(filter(None, (ROOT, options.beside)))
    runs = [[run(checkout, options.config) for checkout in checkouts] for _ in range(options.runs)]
    for checkout, own in zip(checkouts, zip(*runs, strict=True), strict=True):
        seconds, tables = zip(*own, strict=True)
        summarise(checkout, seconds, tables)
        if options.busy:
            summarise_busy(checkout, options.config, options.busy, seconds, tables)
