"""The engine through the real command, on the CPU and on a GPU or its stand-in."""

import os
import subprocess
import sys

import pytest
from support.project import QUICK, STEPS

from speccost.devices.discovery import visible_gpus

BOTH = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FAKE_UUID = "GPU-01000000-0000-0000-0000-000000000000"


def on(project, device):
    if device == "cuda":
        project.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return {"name": "s", "kind": "engine", "device": device}


@pytest.mark.parametrize("device", BOTH)
def test_a_checkpoint_is_swept_planned_and_confirmed(project, pair, device):
    (project / "prompts.txt").write_text("\n".join(f"Question {index}?" for index in range(8)))
    subject = on(project, device) | {
        "target": pair[0],
        "draft": pair[1],
        "context": 40,
        "prompts": "prompts.txt",
    }
    subject |= {"acceptance_tokens": 40, "hardware": {"name": "mine", "bandwidth_gb_s": 5000, "tflops": 1000}}
    project.config |= {"subjects": [subject | {"predict": ["H200"]}], "widths": [3], "max_depth": 1}
    project.config["measure"] = QUICK | {"prefill": True}
    project.run()
    table = project.table()
    assert table["acceptance_source"].to_list() == [None, "trace"]
    assert 1.2 < table["tokens_per_step"][1] < 2
    assert project.table("acceptance")["prompt"].unique().to_list() == list(range(6))
    assert table["draft_ms"][0] == 0 < table["draft_ms"][1] < table["wall_ms"][1]
    assert None not in project.table("phases").row(1)
    prefill = project.table("prefill")
    assert prefill.select("is_drafting", "tokens").rows() == [(False, 5), (False, 40), (True, 5), (True, 40)]
    assert (prefill["stall_ms"] < prefill["ms"]).all() and (prefill["ms_low"] < prefill["ms"]).all()
    roofline = project.table("roofline")
    assert roofline["hardware"].to_list() == ["mine", "mine", "h200", "h200"]
    assert 0 < roofline["share_of_limit"][0] < 1 and roofline["share_of_limit"][2] is None
    if device == "cuda" and table["step_j"][0] is not None:
        assert table["draft_j_source"][1] == "window" and 0 < table["draft_j"][1] < table["step_j"][1]

    # Only a plan that speculates can be confirmed, and on a model this small none is faster.
    project.plan_depth(1)
    assert "prediction error" in project.run("confirm")
    trials = project.table("confirm")
    assert trials.select("n", "k").rows() == [(3, 0), (3, 0), (3, 1), (3, 1)]
    assert "Tried: the planned depth" in (project / "results/report.html").read_text()


@pytest.mark.parametrize("device", BOTH)
def test_a_cell_too_large_for_the_device_is_infeasible(project, device):
    subject = {"target": "llama-3.1-8b", "weights": "random", "context": 100_000}
    project.config |= {"subjects": [on(project, device) | subject], "widths": [512], "max_depth": 0}
    project.run("results/s/cost_table.csv")
    assert project.table().select("status", "wall_ms").rows() == [("infeasible", float("inf"))]


@pytest.mark.slow
def test_random_weights_say_that_acceptance_was_given(project, pair):
    subject = {
        "target": pair[0],
        "draft": "NGRAM",
        "weights": "random",
        "context": 8,
        "acceptance": [0.5, 0.4],
    }
    project.config |= {"subjects": [on(project, "cpu") | subject], "widths": [2], "max_depth": 2}
    project.config["measure"] = QUICK | {"phases": False}
    assert "Acceptance is given" in project.run()
    assert project.table().select("tokens_per_step", "draft_ms").rows() == [(1, 0), (1.5, None), (1.7, None)]
    assert project.table("plan")["acceptance_source"].item() == "given"
    for file in ("s/cost_table.csv", "s/export/README.md", "report.html"):
        assert "given" in (project / "results" / file).read_text()


GPU_STEP = """
import cupy

def make(width, depth):
    code = 'extern "C" __global__ void spin() { for (int i = 0; i < 40; i++) __nanosleep(500000); }'
    busy = cupy.RawKernel(code, "spin")
    def step(stages):
        with stages.measure("verify"):
            busy((1,), (1,), ())
            assert not cupy.cuda.get_current_stream().done
        assert cupy.cuda.get_current_stream().done
        return width
    return step
"""
NEIGHBOUR = "import cupy, sys; cupy.zeros(1); print(flush=True); sys.stdin.read()"


@pytest.mark.gpu
def test_a_python_step_is_synchronized_and_shares_its_card_with_no_stranger(project):
    (project / "steps.py").write_text(GPU_STEP)
    project.env["CUDA_VISIBLE_DEVICES"] = (visible_gpus()[0].uuid if visible_gpus() else FAKE_UUID)[:16]
    project.config |= {"subjects": [STEPS], "widths": [1], "max_depth": 0}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], env=project.env, **pipes) as neighbour:
        neighbour.stdout.readline()
        assert "another process is using the GPU" in project.fail("results/s/records.parquet")
    project.run("results/s/records.parquet")
    assert project.table("records")["temperature_c"].item() > 0
