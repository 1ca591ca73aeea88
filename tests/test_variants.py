"""Lists of drafters and contexts, and the user's own requests, through the real command."""

import json
import shutil

import polars as pl
import pytest
from support import stand_in
from test_commands import speccost
from test_servers import launch, lines

from speccost import MeasuredModel
from speccost.core.record import read_cell

TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {}}}


def write_log(project, questions, **settings):
    rows = [
        {"category": category, "request": {"messages": [{"role": "user", "content": text}], **settings}}
        for category, text in questions
    ]
    (project / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))


def cells(project):
    return {file: file.read_bytes() for file in project.folder.glob("results/s/**/cells/*")}


@pytest.mark.slow
def test_two_drafters_at_three_contexts_give_one_answer_on_the_engine(project, pair):
    questions = [("<b>code", f"Question {index}?") for index in range(8)] + [("long", "word " * 3000)]
    write_log(project, [*questions, *(("chat", f"Why {index}?") for index in range(8))], temperature=0.7)
    subject = {"name": "s", "target": pair[0], "draft": "ngram", "context": 30, "prompts": "log.jsonl"}
    subject |= {"acceptance_tokens": 30, "device": "cpu"}
    project.config |= {"subjects": [subject], "widths": [2]}
    project.run()
    first = project.table()

    subject |= {"draft": ["ngram", pair[1]], "context": [30, 120, 400]}
    output = project.run()
    assert "(ngram, context 30) n=" not in output and "(ngram, context 120) n=" in output
    assert (
        "Context: 30 tokens" in output
        and "Sampling: temperature 0.7" in output
        and "17 in log.jsonl" in output
    )
    assert "1 too long for the model's 1024 tokens (line 9)" in output
    assert "At context 400: Acceptance is from 12 prompts padded to this length" in output
    table = project.table()
    assert table.filter(draft="ngram", context=30).equals(first) and len(table) == 12
    assert len(project.table("plan")) == 6 and project.table("schedule")["is_recommended"].sum() <= 1
    assert set(project.table("categories")["category"]) == {"<b>code", "chat"}
    trace = project.table("variants/draft-400/acceptance")
    assert trace["token"].is_null().all()
    assert set(trace.filter(category="chat")["row"]) < set(range(10, 18))
    assert "&lt;b&gt;code" in (project / "results/report.html").read_text()
    model = MeasuredModel.load(project / "results/s/cost_table.parquet", context=30, draft="ngram")
    assert model.cost(2, 0).latency == first["wall_ms"][0]
    with pytest.raises(LookupError, match="30, 120, 400"):
        MeasuredModel.load(project / "results/s/cost_table.parquet")
    assert not (project / "results/s/records.parquet").exists()

    shutil.copytree(project / "results", project / "before")
    (project / "log.jsonl").rename(project / "moved.jsonl")
    project.report()
    assert project.table().equals(table)
    assert "0 cells differ" in speccost("compare", project / "before", project / "results", "--check")

    # Other prompts change acceptance alone. Other sampling changes the costs.
    before = cells(project)
    write_log(project, [("chat", f"How {index}?") for index in range(4)], temperature=0.9)
    assert "temperature 0.9" in project.run() and cells(project) == before
    subject["sampling"] = {"temperature": 0}
    assert project.run("-n").count("2 of 2 cells to measure") == 6


@pytest.mark.slow
def test_a_start_of_the_server_serves_every_context_and_gets_each_requests_settings(project):
    settings = {"temperature": 0.7, "top_k": 20, "tools": [TOOL], "chat_template_kwargs": {"think": False}}
    write_log(project, [("chat", f"Why {index}?") for index in range(5)], max_tokens=40, **settings)
    subject = launch(project, "metrale", context=[60, 900], prompts="log.jsonl", acceptance_steps=20)
    project.config |= {"widths": [2], "max_depth": 1}
    project.run("results/s/cost_table.csv")
    assert sorted(depth for _, depth in lines(project / "starts")) == [0, 0, 1, 1, 1]
    table = project.table()
    assert table["context_tokens"].to_list() == pytest.approx(table["context"].to_list(), rel=0.15, abs=60)
    assert table.filter(k=1)["tokens_per_step"].to_list() == pytest.approx(
        [stand_in.tokens_per_step(1)] * 2, rel=0.1
    )
    seen = lines(project / "prompts_seen")
    assert all(body["temperature"] == 0.7 and "seed" not in body for forced, _, body in seen if forced)
    natural = [(tokens, body) for forced, tokens, body in seen if not forced]
    assert all(settings.items() <= body.items() and body["max_tokens"] == 40 for _, body in natural)
    assert sorted(tokens > 800 for tokens, _ in natural) == [False] * 4 + [True] * 4
    rows = project.table("variants/draft-900/acceptance").select(pl.col("rows").explode())
    assert sorted(rows["rows"]) == [1, 2, 3, 5]

    # Out of its list, a context has the cells that it was last measured to.
    subject["context"] = 60
    project.run("results/s/cost_table.csv")
    assert project.table().equals(table.filter(context=60)) and len(lines(project / "starts")) == 5
    project.run("-f", "results/s/cells/n2_k0_r1.parquet")
    again, subject["context"] = read_cell(project / "results/s/cells/n2_k0_r1.parquet"), [60, 900]
    project.run("results/s/variants/draft-60/records.parquet")
    assert read_cell(project / "results/s/variants/draft-60/cells/n2_k0_r1.parquet") == again

    # The stand-in does not say what its model is, and a mixture of experts would route other text otherwise.
    write_log(project, [("chat", "Other?")], **settings)
    assert project.run("-n").count("2 of 2 cells to measure") == 2
