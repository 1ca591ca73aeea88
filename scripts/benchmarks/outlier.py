"""A step of known cost, one of whose 27 visits is 3 times slower, through the real command with default settings.

python scripts/benchmarks/outlier.py [RUNS]
"""

import sys
import tempfile
from pathlib import Path

import polars as pl
from common import snakemake

STEP = """
import time
from pathlib import Path

def make(width, depth):
    made = Path(f"made_{width}_{depth}")
    made.write_text(visits := (made.read_text() if made.exists() else "") + "x")
    factor = 3 if (width, depth, len(visits)) == %r else 1

    def step(stages):
        until = time.perf_counter() + factor * (8 + width) * (1 + (0.6 if width < 4 else 1.2) * depth) / 1e3
        while time.perf_counter() < until:
            pass
        return width * min(depth + 1, 2)
    return step
"""
CONFIG = {
    "subjects": [{"name": "s", "kind": "python", "factory": "step.py:make", "device": "cpu"}],
    "widths": [1, 2, 4],
    "max_depth": 2,
}
SLOW = [(2, 1, 2), (1, 1, 1), (4, 2, 3), (1, 1, 3)]  # the width, the depth and the visit
VERDICTS = ["speculate", "speculate", "off"]
c = pl.col

if __name__ == "__main__":
    for slow in SLOW[: int(sys.argv[1]) if sys.argv[1:] else None]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step.py").write_text(STEP % (slow,))
            seconds = snakemake(Path(folder), CONFIG)
            table, plan = (
                pl.read_parquet(f"{folder}/results/s/{name}.parquet") for name in ("cost_table", "plan")
            )
        truth = 2 / (1 + pl.when(c("n") < 4).then(0.6).otherwise(1.2) * c("k"))
        error, width = (
            table.filter(c("k") > 0)
            .select((c("speedup") / truth - 1).abs().max(), (c("speedup_high") / c("speedup") - 1).max())
            .row(0)
        )
        right = sum(plan["verdict"] == pl.Series(VERDICTS))
        print(
            "n={} k={}, visit {}:".format(*slow),
            f"at worst {error:.2%} off and ±{width:.1%}, {right} of 3 verdicts right, in {seconds:.0f} s",
        )
