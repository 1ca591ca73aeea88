"""What the benchmarks share."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import yaml

ROOT = Path(__file__).resolve().parents[2]


def median_ms(step, seconds, least=3):
    step()
    times, until = [], time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < until:
        began = time.perf_counter()
        step()
        times.append((time.perf_counter() - began) * 1e3)
    return median(times)


def snakemake(folder, config, *arguments):
    """Run the real command in a folder, and give its seconds. Its output goes to snakemake.log there."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "snakemake", *arguments, "--cores", "8", "-s", ROOT / "Snakefile"]
    began = time.perf_counter()
    with (folder / "snakemake.log").open("w") as log:
        done = subprocess.run([*command, "--configfile", "config.yaml"], cwd=folder, stdout=log, stderr=log)
    if done.returncode:
        raise RuntimeError((folder / "snakemake.log").read_text()[-3000:])
    return time.perf_counter() - began
