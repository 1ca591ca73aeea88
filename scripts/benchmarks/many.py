"""How long many predictions with a load take, through both commands, and how long the same run takes again.

python scripts/benchmarks/many.py 1 200
"""

import subprocess
import sys
import tempfile
import time
from itertools import cycle, product
from pathlib import Path

import yaml
from common import snakemake

LOAD = {"requests_per_second": 5, "ms_per_token": 30, "input_tokens": 1000, "output_tokens": 400}
CHOICES = {
    "acceptance": [0.6, 0.7, 0.8],
    "quantization": ["none", "fp8"],
    "tensor_parallel": [1, 2, 4],
    "hardware": ["h100", "h200", "b200"],
    "target": ["qwen3-8b", "qwen3-32b", "llama-3.1-8b", "qwen3-30b-a3b"],
}


def speccost(folder, config):
    (folder / "speccost.yaml").write_text(yaml.safe_dump(config))
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("speccost")], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    for count, command in product(map(int, sys.argv[1:]), (speccost, snakemake)):
        subjects = [
            {"name": f"p{index}", "kind": "prediction", "draft": "eagle3"}
            | dict(zip(CHOICES, own, strict=True))
            for index, own in zip(range(count), cycle(product(*CHOICES.values())))
        ]
        config = {"subjects": subjects, "widths": [1, 4, 16, 64], "load": LOAD}
        with tempfile.TemporaryDirectory() as folder:
            first, again = (command(Path(folder), config) for _ in range(2))
        print(f"{count} predictions through {command.__name__}: {first:.1f} s, and {again:.1f} s again")
