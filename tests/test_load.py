"""A load and a prediction, through the real commands."""

import json
import shlex
import shutil

import polars as pl
import pytest
import yaml
from support.project import ROOT, STEPS
from test_commands import speccost

from speccost import PredictedModel, simulate
from speccost.subjects.config import parse_config

LOAD = {"requests_per_second": 5, "input_tokens": 1000, "output_tokens": 200, "ms_per_token": 30}
PREDICTED = {"name": "p", "target": "qwen3-32b", "hardware": "h100", "draft": "eagle3", "tensor_parallel": 2}
PREDICTED |= {"acceptance": {"mean_length": 2.7, "depth": 3}, "widths": [1, 16, 4096], "max_depth": 3}


@pytest.mark.slow
def test_imported_records_price_a_load_and_say_what_is_left_out(project):
    shutil.copytree(ROOT / "tests/data/gb10", project / "runs")
    project.config = {"subjects": [{"name": "s", "files": "runs/*.json"}]}
    project.config["load"] = {"concurrency": 2, "input_tokens": 100, "output_tokens": 400}
    output = project.run()
    assert "Prefill was not measured" in output and "Load: 2 concurrent requests" in output
    off = project.table("capacity").filter(policy="off").row(0, named=True)
    assert off["ms_per_token"] == pytest.approx(project.table().filter(n=2, k=0)["wall_ms"].item(), rel=0.01)
    assert off["first_token_ms"] is None and off["gpus"] is None
    # At one width a schedule is one depth, and the export follows the recommendation.
    assert project.table("capacity").filter("is_recommended")["policy"].item() == "k=2"
    assert json.loads((project / "results/s/export/vllm.json").read_text()) == {"num_speculative_tokens": 2}

    project.config["load"]["ms_per_token"] = 1
    assert "No option can serve this load" in project.report("--configfile", "my.yaml")
    del project.config["load"]
    project.report("--configfile", "my.yaml")
    assert not (project / "results/s/capacity.parquet").exists()


@pytest.mark.slow
def test_a_prediction_stands_beside_a_measurement_and_takes_its_power(project, driver):
    project.fake_gpus(driver, {"name": "NVIDIA H100 80GB HBM3", "watts": 400})
    project.config |= {"subjects": [PREDICTED | {"power_from": "s", "load": LOAD}, STEPS], "widths": [1]}
    output = project.run()
    assert "Run qwen3-32b on 2 x H100, with eagle3" in output and "does not rank s" in output
    table = project.table(subject="p")
    model = PredictedModel.of("h100", "qwen3-32b", "eagle3", table["context"][0], PREDICTED["acceptance"], 2)
    assert table["wall_ms"].to_list() == [model.step_ms(n, k) for n, k in table.select("n", "k").rows()]
    assert table["status"].to_list() == ["predicted"] * 8 + ["infeasible"] * 4
    priced = table.head(8)
    assert priced["step_j"].to_list() == pytest.approx((priced["wall_ms"] * 0.8).to_list())
    assert (priced["wall_ms_high"] > 1.1 * priced["wall_ms"]).all()
    off = project.table("capacity", "p").filter(policy="off").row(0, named=True)
    alone = simulate(model, input_tokens=1000, output_tokens=200, requests_per_second=5 / off["replicas"])
    assert (
        off["ms_per_token"] == pytest.approx(alone.ms_per_token, rel=0.03)
        and off["gpus"] == 2 * off["replicas"]
    )
    for file in ("p/cost_table.csv", "p/export/README.md", "report.html"):
        assert "predict" in (project / "results" / file).read_text()
    (measured,) = parse_config(
        yaml.safe_load((project / "results/p/export/measure.yaml").read_text())
    ).subjects
    assert (
        shlex.join(measured.launch) == "vllm serve YOUR_MODEL --tensor-parallel-size 2" and measured.gpus == 2
    )

    project.fake_gpus(driver, {"name": "NVIDIA H100 80GB HBM3", "watts": 100})
    project.run("-R", "measure")
    assert project.table(subject="p")["step_j"][0] == pytest.approx(priced["step_j"][0] / 4)


def test_predictions_alone_need_no_workflow(project):
    project.config = {"subjects": [PREDICTED | {"context": [512, 8192]}]}
    project.command()
    output = speccost("--configfile", "my.yaml", cwd=project.folder)
    assert "in equal shares" in output and "(predicted, not measured)" in output
    assert project.table(subject="p")["step_j"].null_count() == 24
    made = {file: file.stat().st_mtime_ns for file in project.folder.glob("results/**/*.parquet")}
    project.run()
    assert made == {file: file.stat().st_mtime_ns for file in made}
    by_context = project.table(subject="p").filter(n=16, k=0).select(pl.col("wall_ms").diff().last()).item()
    assert by_context > 0

    project.config["subjects"][0] |= {"target": "llama-3.3-70b", "tensor_parallel": 1}
    project.command()
    assert "set `tensor_parallel` to 2" in speccost("--configfile", "my.yaml", cwd=project.folder, status=1)
    assert (
        not (project / "results/report.html").exists()
        and not (project / "results/p/export/vllm.json").exists()
    )

    project.config["subjects"][0] |= {"quantization": "int4", "context": 256, "load": LOAD}
    project.command()
    output = speccost("--configfile", "my.yaml", cwd=project.folder)
    assert "llama-3.3-70b in INT4 on H100" in output and "1,000 tokens in and 200 out" in output
    assert "vllm serve YOUR_INT4_CHECKPOINT" in (project / "results/report.html").read_text()
