"""Real vLLM over a simulated model, whose own log of steps is the reference."""

import json
import shlex
import urllib.error
import urllib.request
from contextlib import suppress
from statistics import median

import polars as pl
import psutil
import pytest
from support.project import wait_for
from support.servers import INSTALLED, VLLM, free_port, needs, serving, simulated_steps, subject_of

from speccost.tables.table import CostTable

pytestmark = [needs("vllm"), pytest.mark.slow]
TABLE, MODEL = "results/s/cost_table.csv", str(INSTALLED / "vllm-model")


def simulated(project, measure=(), launch=(), **settings):
    variables = [f"SIM_{name.upper()}={value}" for name, value in (settings | {"log": "steps.csv"}).items()]
    return subject_of(
        project, "vllm", ["env", *variables, VLLM, *launch], measure, draft=MODEL, gpus=0, context=400
    )


def assert_true_to_the_log(project):
    """A busy machine slows the simulation too, so a visit must match some stretch of its log.

    The load changes between two visits to a cell, so only the whole table is held to the log's means.
    """
    steps, shares = simulated_steps(project / "steps.csv").filter("is_window"), []
    for n, k, count, ms in project.table("visits").select("n", "k", "steps", "wall_ms").iter_rows():
        own = steps.filter(n=n, k=k, is_loaded=k > 0)["ms"].drop_nulls()
        means = own.rolling_mean(min(max(count // 8, 2), len(own))).drop_nulls()
        assert 0.95 * means.min() <= ms <= 1.05 * means.max(), (n, k)
        shares.append(ms / own.mean())
    assert 0.75 < median(shares) < 1.25


def test_fast_steps_from_1_to_256_sequences(project, driver):
    measure = {"max_seconds": 1.5, "energy_seconds": 1.2, "warmup_seconds": 0.1}
    subject = simulated(project, measure, base_ms=2, row_ms=0.02, draft_ms=0.2, accept=0.6, end=400)
    subject |= {"gpus": 1, "context": 1000, "acceptance_steps": 5000, "depths": [2]}
    project.fake_gpus(driver, {})
    project.config["widths"] = [1, 16, 256]
    project.run(TABLE)
    assert_true_to_the_log(project)
    table, records = project.table(), project.table("records")
    assert table.filter(k=2)["tokens_per_step"].to_list() == pytest.approx([1 + 0.6 + 0.36] * 3, rel=0.03)
    counted = project.table("acceptance").select("prompts", "tokens").sum().row(0, named=True)
    assert counted["prompts"] == 30 and counted["tokens"] >= 30 * 400
    accepted, steps = project.table("acceptance").select("accepted", "steps")
    assert [accepted.list.get(at).sum() / steps.sum() for at in (0, 1)] == pytest.approx(
        [0.6, 0.36], abs=0.03
    )

    # Every cell had its whole energy window, and the narrow ones their context whatever the depth.
    assert (records["steps"] * records["wall_ms"]).min() >= 1150 and records["step_j"].null_count() == 0
    assert table.filter(pl.col("n") < 256)["context_tokens"].to_list() == pytest.approx([1000] * 4, rel=0.12)


def test_serve_sh_runs_the_schedule_and_its_tier_of_0_has_its_real_cost(project):
    """k=2 pays at n=1. At n=24 it loses, and so does a tier of 0, by less."""
    simulated(
        project,
        {"max_seconds": 1},
        base_ms=20,
        row_ms=2,
        draft_ms=0.5,
        loaded_ms=5,
        prefill_ms=0.5,
        accept=0.7,
        end=60,
    )
    project.config |= {"widths": [1, 24], "depths": [2], "max_depth": None}
    project.config["subjects"][0] |= {"acceptance_steps": 100, "context": 64}
    project.config["measure"] |= {"prefill": True}
    assert "k=2 up to batch size 1, then off" in project.run()
    prefill = project.table("prefill").filter(pl.col("tokens") > 40)
    assert prefill["stall_ms"].to_list() == pytest.approx((prefill["tokens"] * 0.5).to_list(), rel=0.5)
    plan = project.table("plan")
    assert plan.select("k", "verdict").rows() == [(2, "speculate"), (0, "off")]
    assert (
        plan["speedup"].to_list() == pytest.approx([2.19 * 22 / 32, 68 / 73], rel=0.1)
        and plan["speedup"][1] < 1
    )
    words = shlex.split((project / "results/s/export/serve.sh").read_text().splitlines()[-1])
    assert words[1:-3] == project.config["subjects"][0]["launch"]
    assert json.loads(words[-2]) == json.loads((project / "results/s/export/vllm.json").read_text())

    (project / "steps.csv").unlink()
    output = project.run("confirm")
    assert "confirm, plan at n=24" in output and "did not run with adaptive verification" in output
    steps = simulated_steps(project / "steps.csv").filter("is_loaded", pl.col("ms").is_not_null())
    assert [steps.filter(n=n)["k"].mode().item() for n in (1, 24)] == [2, 0]
    trials = (
        project.table("confirm").filter(n=1).group_by("run").agg(pl.col("ms").sum() / pl.col("tokens").sum())
    )
    by_run = dict(trials.iter_rows())
    assert by_run["plain"] / by_run["plan"] == pytest.approx(plan["speedup"][0], rel=0.2)


def test_what_the_server_cannot_run_is_infeasible_and_only_its_user_may_ask(project):
    subject = simulated(project, launch=["--max-model-len", "2048"], base_ms=5, blocks=200)
    subject |= {
        "draft": {"method": "draft_model", "model": MODEL, "rejection_sample_method": "fly"},
        "context": 380,
    }
    project.config["widths"] = [1, 12]  # the cache has 3,200 tokens
    run = project.start(
        project.command("results/s/cells/n12_k0_r1.parquet", "results/s/cells/n1_k1_r1.parquet")
    )

    def status_without_a_key():
        for process in project.processes():
            with suppress(psutil.Error, ValueError):
                words = process.cmdline()
                try:
                    return urllib.request.urlopen(
                        f"http://127.0.0.1:{words[words.index('--port') + 1]}/v1/models"
                    ).status
                except urllib.error.HTTPError as error:
                    return error.code
                except OSError:
                    return None
        return None

    assert wait_for(status_without_a_key, 400) == 401
    output = project.finish(run)
    assert "n=12 k=0: infeasible" in output and "KV cache" in output
    assert "n=1 k=1: infeasible: the server does not start at this depth" in output and "at least 2" in output


def test_a_running_server_at_another_depth_or_with_nothing_accepted(project):
    subject, port = simulated(project), free_port()
    drafting = [
        "--speculative-config",
        json.dumps({"method": "draft_model", "model": MODEL, "num_speculative_tokens": 2}),
    ]
    subject |= {
        "launch": None,
        "url": f"http://127.0.0.1:{port}",
        "depth": 0,
        "acceptance_steps": 20,
        "prompts": "prompts.txt",
    }
    (project / "prompts.txt").write_text("\n".join(["Short?", "Brief?", "word " * 9000]))
    project.config |= {"widths": [2], "max_depth": 2}
    with serving([VLLM, *drafting], project.folder, port, {"SIM_BASE_MS": 4, "SIM_ACCEPT": 0, "SIM_END": 10}):
        assert "the server runs at depth 2, not 0" in project.fail()
        subject["depth"] = 1
        assert "the server runs at depth 2, not 1" in project.fail()
        subject["depth"] = 2
        assert "1.000 tokens a step, from 2 prompts" in project.run()


def test_heat_and_reach_give_their_true_plans(project):
    """At the server's own temperature of 0.5 a draft is kept with chance 0.6, and past 1,000 tokens never."""
    subject, port = simulated(project, {"max_seconds": 0.8}), free_port()
    subject |= {
        "launch": None,
        "url": f"http://127.0.0.1:{port}",
        "context": [200, 2000],
        "prompts": "log.jsonl",
    }
    subject |= {"acceptance_steps": 20, "depths": [2]}
    tool = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
    rows = [
        {
            "request": {
                "messages": [{"role": "user", "content": f"Why {row}?"}],
                "tools": [tool],
            }
        }
        for row in range(42)
    ]
    (project / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    project.config["widths"] = [1]
    model = {
        "SIM_BASE_MS": 24,
        "SIM_DRAFT_MS": 4,
        "SIM_ACCEPT": 0.9,
        "SIM_HEAT": 0.6,
        "SIM_REACH": 1000,
        "SIM_END": 30,
        "SIM_WINDOW": 128,
    }
    command = [VLLM, "--override-generation-config", '{"temperature": 0.5, "top_p": 0.9}']
    drafting = json.dumps({"method": "draft_model", "model": MODEL, "num_speculative_tokens": 2})
    for subject["depth"], flags in ((0, []), (2, ["--speculative-config", drafting])):
        with serving([*command, *flags], project.folder, port, model):
            output = project.run()
    assert "Sampling: the server's default." in output
    assert "which include temperature 0.5, top_p 0.9." in " ".join(output.split())
    # Of the 20,000 blocks, a sequence holds one for every 16 tokens, and about 10 more for its window and its ends.
    for replica in CostTable.read(project / "results/s/cost_table.parquet").provenance.replicas:
        length = project.table().filter(context=replica.context)["context_tokens"].mean()
        held = 20_000 * length / (length / 16 + 10)
        assert [replica.cache_tokens, replica.drafting_cache_tokens] == pytest.approx([held] * 2, rel=0.12)
    assert project.table().filter(k=2)["tokens_per_step"].to_list() == pytest.approx([1.96, 1], rel=0.1)
    plan = project.table("plan")
    assert plan["k"].to_list() == [2, 0] and plan["share"][0] > 0.95
    assert plan["scheduled_speedup"].to_list() == pytest.approx(
        [1.96 * 24.25 / 32.75, 24.25 / 32.75], rel=0.2
    )
