"""Measures the counts by prompt on which gate.py rests: SmolLM2-360M with its 135M drafter, and with other drafters.

Two copies of the drafter with noise in their weights stand for other checkpoints. The prompts are model-written.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import polars as pl
import torch
from common import ROOT, snakemake
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
NOISE = {"near": 0.02, "far": 0.08}  # as a share of each matrix's standard deviation
COUNTS = ROOT / "tests/data/gate/counts.csv"
# Each category's tasks, and the subjects that each task is asked about.
TASKS = {
    "code": (
        "Write a Python function that {}.|Write a JavaScript function that {}, with comments.|"
        "Describe in words an algorithm that {}.",
        "reverses a string|finds the median of a list|checks a year for being a leap year|counts the words in a file|"
        "removes duplicates from a list|converts a number to Roman numerals|flattens a nested list|"
        "validates an email address|multiplies two matrices|finds the longest common prefix of two strings",
    ),
    "facts": (
        "Explain {} to a child.|Give three little-known facts about {}.|Write an encyclopedia entry on {}.",
        "volcanoes|the printing press|inflation|vaccines|the Silk Road|black holes|jazz|coral reefs|"
        "the Olympic Games|electric cars",
    ),
    "writing": (
        "Write a short story about {}.|Write a poem about {}.|Write a letter to a friend about {}.",
        "a lost dog|the first snow|a night train|an old piano|moving house|a failed cake|a storm at sea|"
        "a new job|a secret garden|a long walk home",
    ),
    "advice": (
        "How do I {}?|List the common mistakes of people who try to {}.|Make a one-week plan to {}.",
        "sleep better|save money|learn Spanish|train for a race|grow tomatoes|prepare for an interview|"
        "tidy a small flat|read more books|stop procrastinating|plan a wedding",
    ),
}


def blurred(folder, amount):
    shutil.copytree(Path(try_to_load_from_cache(DRAFT, "config.json")).parent, folder)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if weight.ndim == 2:
            exact = weight.float()
            weights[name] = (exact + amount * exact.std() * torch.randn_like(exact)).to(weight.dtype)
    save_file(weights, folder / "blurred")
    (folder / "blurred").replace(folder / "model.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=COUNTS)
    out = parser.parse_args().out
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = (
            {"prompt": task.format(subject), "category": category}
            for category, (tasks, subjects) in TASKS.items()
            for task in tasks.split("|")
            for subject in subjects.split("|")
        )
        (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for name, amount in NOISE.items():
            blurred(folder / name, amount)
        subject = {
            "name": "s",
            "target": TARGET,
            "draft": [DRAFT, *NOISE, "ngram"],
            "prompts": "prompts.jsonl",
        }
        print(f"{snakemake(folder, {'subjects': [subject]}, 'acceptance_only'):.0f} s")
        print((folder / "snakemake.log").read_text())
        counts = pl.read_parquet(folder / "results/s/acceptance/by_prompt.parquet")
    out.parent.mkdir(parents=True, exist_ok=True)
    draft, numbers = pl.col("draft").replace(DRAFT, "base"), pl.col("tokens", "steps").cast(int)
    counts.select(draft, "k", "row", "category", numbers).write_csv(out)


if __name__ == "__main__":
    main()
