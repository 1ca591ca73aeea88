"""Real SGLang on the CPU, with a tiny random model."""

import os
from pathlib import Path

import psutil
import pytest
from support.servers import SGLANG, launching, needs, subject_of

from speccost.core.errors import Refusal
from speccost.subjects.server.client import Client
from speccost.subjects.server.sglang import Sglang

pytestmark = [needs("sglang"), pytest.mark.slow]


def test_only_its_user_may_ask(here, monkeypatch):
    (here / "own.yaml").write_text("served-model-name: mine\n")
    with launching([SGLANG, "--config", "own.yaml"], "sglang", monkeypatch) as client:
        with pytest.raises(Refusal, match="401"):
            Client(client.url, "NO_SUCH_VARIABLE", 60).json("/v1/models")
        assert Sglang().describe(client).setup["model"] == "mine"
        assert Sglang().default_sampling(client, "mine") == {"temperature": 1}
        words = [word for each in psutil.Process().children(recursive=True) for word in each.cmdline()]
        (file,) = {Path(word) for word in words if word.endswith(".yaml")}
        assert file.stat().st_mode & 0o077 == 0
        assert os.environ[Sglang.key_variable] not in " ".join(words) + (here / "server.log").read_text()
    assert not file.exists()


def test_one_rank_with_ngram(project):
    keys = {"draft": "ngram", "gpus": 0, "acceptance_steps": 20, "acceptance_tokens": 24, "depths": [2]}
    keys["sampling"] = {"temperature": 0}  # its kernel that verifies sampled tokens needs a GPU
    subject_of(project, "sglang", [SGLANG, "--max-running-requests", 4], {"min_steps": 100}, **keys)
    project.config["widths"] = [1, 3, 6]
    project.run()
    table = project.table()
    assert table["status"].to_list() == ["measured"] * 4 + ["infeasible"] * 2
    assert 1 <= table["tokens_per_step"][1] <= 3
    assert "speculative_eagle_topk=1," in (project / "logs/s/server_k2_r1.log").read_text().replace(
        "': ", "="
    )
    samples = project.table("cells/n3_k0_r1").sum()
    assert samples["tokens"].item() == pytest.approx(3 * samples["steps"].item(), rel=0.05)
    assert f"exec {SGLANG} --max-running-requests 4" in (project / "results/s/export/serve.sh").read_text()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two ranks need two cores")
def test_two_ranks_count_each_step_once(project):
    first, second, *_ = sorted(os.sched_getaffinity(0))
    launch = ["env", f"SGLANG_CPU_OMP_THREADS_BIND={first}|{second}", SGLANG, "--tp-size", 2]
    subject_of(project, "sglang", launch, gpus=0)
    project.config |= {"widths": [3], "max_depth": 0}
    project.run("results/s/cost_table.csv")
    samples = project.table("cells/n3_k0_r1").sum()
    assert samples["tokens"].item() == pytest.approx(3 * samples["steps"].item(), rel=0.1)
