"""What the pipeline itself costs, by the size of the grid.

    python scripts/benchmarks/scale.py [CELLS...]

The step does nothing, so all that is timed is overhead. The last stages are also timed alone, on records
with the usual 300 steps and with ten times as many.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from random import Random

from common import snakemake

from speccost.core.record import Result, Samples, read_cell, write_cell
from speccost.measuring.sweep import Sweep
from speccost.steps.request import Request
from speccost.subjects.config import parse_config
from speccost.timing.phases import PHASES

STEP = "def make(width, depth):\n    return lambda stages: __import__('time').sleep(1e-3) or width\n"
STAGES = ("validate", "cost_table", "distributions", "plan", "report", "show")


def fill(sweep, steps):
    """Give every cell samples like those of an engine."""
    rng, samples = Random(0), Samples()
    for index in range(steps):
        for stage in ("step", *PHASES):
            samples.add(index, stage, rng.random())
    for key in sweep.keys:
        cell = read_cell(sweep.cell_path(key))
        wall_ms = 6 + key.k + key.n * (key.k + 1) / 50
        cell.result = Result(
            steps=steps, wall_ms=wall_ms, draft_ms=key.k, tokens_per_step=key.k**0.6 + 1, samples_are="steps"
        )
        write_cell(sweep.cell_path(key), cell, samples.table(key, 1))


def time_stage(sweep, stage):
    folder = "results" if stage in ("report", "show") else sweep.folder
    began = time.perf_counter()
    job = subprocess.Popen(
        [sys.executable, "-m", "speccost.steps", stage, folder],
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{stage} failed")
    return f"{stage} {time.perf_counter() - began:.1f} s {usage.ru_maxrss / 1024:.0f} MiB"


def main(cells):
    depths = 4 if cells < 100 else 8
    config = {
        "subjects": [{"name": "s", "kind": "python", "factory": "step.py:make", "device": "cpu"}],
        "widths": list(range(1, cells // depths + 1)),
        "max_depth": depths - 1,
        "measure": {"min_steps": 2, "max_seconds": 1e-3, "warmup_seconds": 0, "max_contention": 1},
        "energy": "off",
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("step.py").write_text(STEP)
        dry, full, again = (snakemake(Path(folder), config, *flags) for flags in (["-n"], [], []))
        print(
            f"{cells} cells: dry run {dry:.1f} s, full run {full / cells:.2f} s a cell, no-op rerun {again:.1f} s"
        )
        replace(Request.read(), supervisor=None).write()  # a step ends when its run has
        for steps in (300, 3000):
            fill(sweep := Sweep(*parse_config(config).kinds()), steps)
            print(f"  {steps} steps: " + ", ".join(time_stage(sweep, stage) for stage in STAGES), flush=True)


if __name__ == "__main__":
    for size in sys.argv[1:] or (16, 200, 2000):
        main(int(size))
