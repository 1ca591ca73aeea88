"""A python subject whose behaviour a test sets through files in the working folder.

A file named like fail_n2_k1 affects that cell, and one named fail affects all. Every cell appends when it
held its device to trail.jsonl.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy  # noqa: F401  (for its thread pool)
from threadpoolctl import threadpool_info


def make(width, depth):
    threads = max(pool["num_threads"] for pool in threadpool_info())

    def flag(name):
        return Path(f"{name}_n{width}_k{depth}").exists() or Path(name).exists()

    def note(event):
        cell = {"n": width, "k": depth, "event": event, "at": time.time(), "pid": os.getpid()}
        cell["threads"] = threads
        with Path(os.environ.get("TRAIL", "trail.jsonl")).open("a") as trail:
            trail.write(json.dumps(cell | {"gpu": os.environ["CUDA_VISIBLE_DEVICES"]}) + "\n")

    note("start")
    if flag("fail"):
        raise RuntimeError("the cable is loose")
    if flag("exit"):
        sys.exit(0)
    if flag("huge"):
        raise MemoryError("too wide")
    if flag("hang"):
        time.sleep(600)
    tokens = width - 1 if flag("ended") else width * min(depth + 1, 2)

    def step(stages):
        if depth:
            with stages.measure("draft"):
                time.sleep(0.001 * depth)
        with stages.measure("verify"):
            time.sleep(0.004)
        note("step")
        return tokens

    return step
