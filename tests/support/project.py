"""A user's folder, driven through the real snakemake command."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
import psutil
import yaml

from speccost.core.store import read_table, write_table

ROOT = Path(__file__).parents[2]
QUICK = {"min_steps": 5, "max_seconds": 0.05, "warmup_seconds": 0.01, "max_contention": 1}
QUICK |= {"prefill": False, "idle_seconds": 0.02, "extra_seconds": 0}
STEPS = {"name": "s", "kind": "python", "factory": "steps.py:make"}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


class Project:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("steps.py"), folder)
        self.config = {"subjects": [STEPS], "widths": [1, 2], "max_depth": 1, "measure": QUICK}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}

    def __truediv__(self, name):
        return self.folder / name

    def command(self, *arguments):
        if self.config is not None:
            (self / "my.yaml").write_text(yaml.safe_dump(self.config))
        return [
            sys.executable,
            "-m",
            "snakemake",
            *arguments,
            "--cores",
            "8",
            "--configfile",
            self / "my.yaml",
            "--directory",
            self.folder,
        ]

    def start(self, command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=ROOT, env=self.env, start_new_session=True, **pipes)

    def finish(self, process, succeeds=True):
        try:
            output = process.communicate(timeout=900)[0]
        finally:
            process.kill()
        assert (process.returncode == 0) == succeeds, output
        assert "Traceback" not in output, output
        return output

    def run(self, *arguments, succeeds=True):
        return self.finish(self.start(self.command(*arguments)), succeeds)

    def fail(self, *arguments):
        return self.run(*arguments, succeeds=False)

    def report(self, *arguments):
        self.command()
        return self.finish(self.start(["env", "-C", self.folder, "speccost", "report", *arguments]))

    def processes(self):
        """Those that work in this folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.folder):
                    found.append(process)
        return found

    def mend(self, output):
        """Run the command that a refusal printed."""
        return self.finish(self.start(shlex.split(re.search(r"(?:again|here): (snakemake .*)", output)[1])))

    def table(self, name="cost_table", subject="s"):
        return pl.read_parquet(self / f"results/{subject}/{name}.parquet")

    def plan_depth(self, depth):
        """Overrule the plan, which rests on times that a test cannot control."""
        table, stamp = read_table(path := self / "results/s/schedule.parquet")
        write_table(
            path, pl.DataFrame(table).with_columns(scheduled_k=pl.lit(depth, pl.Int64)).to_arrow(), stamp
        )

    def trail(self):
        file = Path(self.env.get("TRAIL", self / "trail.jsonl"))
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def take_measured(self):
        """The cells that ran since the last call, other than as references."""
        cells = sorted({(event["n"], event["k"]) for event in self.trail() if not event["is_reference"]})
        (self / "trail.jsonl").unlink(missing_ok=True)
        return cells

    def overlapping(self):
        """The GPUs of each pair of processes that measured at the same time."""
        spans = {}
        for event in self.trail():
            spans.setdefault(event["pid"], [event["at"], 0, event["gpu"]])[1] = event["at"]
        ordered = sorted(spans.values())
        return [(a[2], b[2]) for index, a in enumerate(ordered) for b in ordered[index + 1 :] if b[0] < a[1]]

    def fake_gpus(self, driver, *cards):
        (self / "gpus.new").write_text(json.dumps(cards))
        (self / "gpus.new").replace(self / "gpus.json")
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        paths = [str(Path(__file__).with_name("fake_gpu")), os.environ.get("PYTHONPATH")]
        self.env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "LD_LIBRARY_PATH": str(driver)}
        self.env["FAKE_GPUS"] = str(self / "gpus.json")
