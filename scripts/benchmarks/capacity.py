"""How long pricing a load takes: eight policies with their intervals and curves, in a fresh process each time.

python scripts/benchmarks/capacity.py
"""

import subprocess
import sys
import time

PRICE = """
from speccost import PredictedModel
from speccost.capacity.table import capacity
from speccost.config.load import Load

model = PredictedModel.of("h200", "qwen3-32b", "eagle3", acceptance=0.75)
policies = {{"off": 0, "plan": {{8: 5, 64: 3, 256: 1}}}} | {{f"k={{k}}": k for k in range(1, 7)}}
capacity(model, Load(**{load}, ms_per_token=30), {inputs}, {outputs}, policies)
"""
LOADS = (
    ({"requests_per_second": 5}, 2000, 400),
    ({"requests_per_second": 5000}, "range(50, 4000)", 2000),
    ({"concurrency": 1000}, 200, 100),
)

if __name__ == "__main__":
    for load, inputs, outputs in LOADS:
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", PRICE.format(load=load, inputs=inputs, outputs=outputs)], check=True
        )
        print(f"{load}, {inputs} in, {outputs} out: {time.perf_counter() - began:.2f} s")
