"""A real llama-server, with a tiny generated pair of models."""

import shlex
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch
from support import models
from support.project import QUICK, ROOT, wait_for
from support.servers import free_port, serving

from speccost.subjects.server.client import Client, Unreachable

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
TABLE = "results/s/cost_table.csv"


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 32}
    target = models.build(num_hidden_layers=4, **sizes)
    for name, model in (("draft", models.blurred(target, 0.002)), ("target", target)):
        with torch.no_grad():
            model.lm_head.weight[94:] = 0  # only printable ASCII, which is a chunk a token
        source = models.save(model.bfloat16(), folder / name)  # as real checkpoints are
        subprocess.run(
            [sys.executable, ROOT / "scripts/to_gguf.py", source, folder / f"{name}.gguf"], check=True
        )
    return str(folder / "target.gguf"), str(folder / "draft.gguf")


def subject(project, ggufs, slots):
    command = [
        "llama-server",
        "-m",
        ggufs[0],
        "-np",
        slots,
        "-c",
        1024 * slots,
        "-t",
        1,
        "-td",
        1,
        "--offline",
    ]
    keys = {
        "launch": command,
        "draft": ggufs[1],
        "context": 64,
        "acceptance_steps": 100,
        "acceptance_tokens": 48,
        "sampling": {"temperature": 0},
    }
    project.config["subjects"] = [{"name": "s", "kind": "server", "flavor": "llamacpp"} | keys]
    project.config["measure"] = QUICK | {"min_steps": 30, "timeout_seconds": 60}
    return project.config["subjects"][0]


def test_a_sweep_with_fewer_slots_than_its_widest_batch(project, ggufs):
    config = subject(project, ggufs, slots=3)
    config |= {"sampling": None, "launch": [*config["launch"], "--temp", 0.5, "--top-k", 1]}
    project.config |= {"widths": [1, 3, 4], "max_depth": 2}
    output = " ".join(project.run().split())
    assert "the server has 3 slots; raise -np" in output
    assert "defaults, which include temperature 0.5, top_p 0.95, top_k 1, min_p 0.05." in output
    table = project.table()
    assert table["status"].to_list() == ["measured"] * 6 + ["infeasible"] * 3
    assert table["draft_ms"][:3].to_list() == [0, None, None]
    plain, one, two = table["tokens_per_step"][:3]
    assert plain == 1 < one < 2 and one < two < 3
    assert project.table("records")["steps"].min() >= 30
    assert sorted(log.stem for log in (project / "logs/s").glob("server_k*")) == [
        f"server_k{k}_r1" for k in range(3)
    ]
    assert (project / "results/report.html").exists()
    assert shlex.split((project / "results/s/export/serve.sh").read_text().splitlines()[-1])[:4] == [
        "exec",
        "llama-server",
        "-m",
        ggufs[0],
    ]


@pytest.mark.slow
def test_ngram_drafts_at_depth_1(project, ggufs):
    subject(project, ggufs, slots=2).update(draft="ngram", acceptance_tokens=200)
    project.config["widths"] = [1, 2]
    project.config["measure"] |= {"prefill": True, "load_seconds": 1}
    project.run(TABLE)
    assert (
        project.table()["status"].to_list() == ["measured"] * 4
        and 1 < project.table()["tokens_per_step"][1] <= 2
    )
    assert project.table("prefill")["is_drafting"].to_list() == [False, False, True, True]

    project.config["load"] = {"concurrency": 2, "input_tokens": 30, "output_tokens": 20}
    output = project.run("confirm")
    assert "measuring" not in output and "Tried under the load" in output and "simulation's error" in output
    served = project.table("confirm_load").filter(run="plain")
    assert len(served) >= 2 and served["output_tokens"].max() == 20 and served["first_token_ms"].min() > 0


def test_a_server_killed_mid_window_leaves_no_record(project, ggufs, monkeypatch):
    for name in ("SPECCOST_API_KEY", "LLAMA_API_KEY"):
        monkeypatch.setenv(name, project.env.setdefault(name, "known"))
    subject(project, ggufs, slots=1)
    project.config |= {"widths": [1], "max_depth": 0}
    project.config["measure"]["min_steps"] = 900
    run = project.start(project.command())
    (server,) = wait_for(
        lambda: [each for each in psutil.Process(run.pid).children(True) if each.name() == "llama-server"]
    )
    client = Client(f"http://127.0.0.1:{server.cmdline()[-1]}", "SPECCOST_API_KEY", 10)

    def is_decoding():
        with suppress(Unreachable):
            return client.metrics().count("llamacpp:n_decode_total") > 100

    wait_for(is_decoding)
    server.kill()
    assert "cell n=1 k=0 is vacuous" in project.finish(run, succeeds=False)
    assert not list((project / "results/s").glob("cells/*"))


@pytest.mark.parametrize(("stated", "most", "seen"), [(1, 2, 2), (0, 0, 1)])
def test_a_server_started_at_the_wrong_depth_is_caught(project, ggufs, stated, most, seen):
    """With a draft model loaded, a most of 0 still drafts one token."""
    config, port = subject(project, ggufs, slots=2), free_port()
    drafting = [
        "-md",
        ggufs[1],
        "--spec-type",
        "draft-simple",
        "--spec-draft-n-max",
        most,
        "--spec-draft-p-min",
        0,
    ]
    with serving([*config.pop("launch"), "--metrics", *drafting], project.folder, port):
        config |= {"url": f"http://127.0.0.1:{port}", "depth": stated}
        assert f"the server runs at depth {seen}, not {stated}" in project.fail()
