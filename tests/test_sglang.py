"""Real SGLang on the CPU, with a tiny random model."""

import json
import os
import subprocess

import pytest
from support.project import ROOT
from support.servers import INSTALLED, SGLANG, needs, subject_of
from test_exports import export

pytestmark = [needs("sglang"), pytest.mark.slow]
READER = """
import json, sys
from sglang.srt.speculative.adaptive_spec_params import AdaptiveSpeculativeParams

schedule = AdaptiveSpeculativeParams(3, sys.argv[1])
schedule.set_cuda_graph_bs([*range(1, 9), *range(10, 33, 2), *range(40, 65, 4)])
print(json.dumps([schedule.get_steps_for_batch(n) for n in (1, 2, 4, 9, 16, 40)]))
"""


def test_one_rank_with_ngram(project):
    keys = {"draft": "ngram", "gpus": 0, "acceptance_steps": 20, "acceptance_tokens": 24, "depths": [2]}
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


def test_its_own_loader_reads_the_schedule_as_planned(decide, here):
    export(decide, {1: 3, 4: 2, 16: 1})
    file = here / "results/s/export/sglang.json"
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/servers/sglang"), "SGLANG_USE_CPU_ENGINE": "1"}
    printed = subprocess.check_output(
        [INSTALLED / "sglang-env/bin/python", "-c", READER, file], env=env, text=True
    )
    assert json.loads(printed.splitlines()[-1]) == [3, 2, 2, 1, 1, 0]
