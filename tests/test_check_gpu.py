"""scripts/check-gpu over the stand-in. Its figures mean nothing there, so only its rows and its skips are checked."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
import yaml
from benchmarks import peer
from support.project import ROOT

H100 = {"name": "NVIDIA H100 80GB HBM3"}
RTX_4090 = {"name": "NVIDIA GeForce RTX 4090", "memory_mib": 24_564, "capability": [8, 9]}


def check(project, driver, card, parts, *options, succeeds=True):
    """Return the summary."""
    project.fake_gpus(driver, card)
    project.env["FAKE_NAME"] = card["name"]
    command = [sys.executable, ROOT / "scripts/benchmarks/check_gpu.py", project / "out", *options]
    project.finish(project.start(command + [f"--part={part}" for part in parts]), succeeds)
    return (project / "out/summary.txt").read_text()


def rows(summary, pattern):
    return len(re.findall(rf"(?m)^  {pattern}", summary))


@pytest.mark.slow
def test_a_card_of_80_gb_gives_the_bandwidths(project, driver):
    summary = check(project, driver, H100, ["large", "experts"])
    assert rows(summary, r"Verify at a context of 32000, n=8 k=[0-7] .* of peak +80%") == 8
    assert rows(summary, r"Experts: verify at n=32 k=[03] .* of peak +70%") == 2
    assert "it needs" not in summary and "The rest of" not in summary


@pytest.mark.slow
def test_a_card_of_24_gb_skips_by_name_what_it_cannot_hold(project, driver):
    summary = check(project, driver, RTX_4090, ["engine", "head", "experts"])
    assert (
        rows(summary, r"Experts: verify at .* it needs 6\d\.\d GB, and the card has 24\.7 free +skipped") == 4
    )
    assert (
        rows(summary, r"Prefill of 32000 tokens.* skipped")
        == rows(summary, r"Prefill of 8000 tokens.* s$")
        == 1
    )
    assert rows(summary, r"EAGLE-3 at .* the paper's") == 9 and "The rest of" not in summary


@pytest.mark.slow
def test_a_part_that_fails_keeps_its_rows_and_the_next_part_runs(project, driver):
    """`head` fails for want of an acceptance, and `engine` runs out of memory at its first wide batch."""
    shapes = yaml.safe_load((ROOT / "config/gpu-shapes.yaml").read_text())
    del shapes["subjects"][0]["acceptance"]
    (project / "shapes.yaml").write_text(yaml.safe_dump(shapes))
    card = H100 | {"fails_above_mib": {"graph": 18_500}}
    summary = check(
        project, driver, card, ["head", "engine"], "--shapes", project / "shapes.yaml", succeeds=False
    )
    assert rows(summary, r"The rest of `head` .* see head.log +FAILED") == 1
    assert rows(summary, "n=1 k=0") == rows(summary, r"The rest of `engine` +out of memory.* skipped") == 1


@pytest.mark.parametrize(
    ("capability", "dtype", "experts", "mode"),
    [
        ((9, 0), torch.bfloat16, "grouped_mm", "reduce-overhead"),
        ((8, 9), torch.bfloat16, "grouped_mm", None),
        ((12, 0), torch.bfloat16, "grouped_mm", None),
        ((9, 0), torch.float16, "grouped_mm", None),
        ((8, 0), torch.bfloat16, "batched_mm", "reduce-overhead"),
    ],
)
def test_the_peer_uses_cuda_graphs_only_where_they_can_capture_it(
    monkeypatch, capability, dtype, experts, mode
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    config = SimpleNamespace(_experts_implementation=experts)
    assert peer.compile_mode(SimpleNamespace(device=torch.device("cuda"), dtype=dtype, config=config)) == mode
