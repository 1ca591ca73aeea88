"""`speccost acceptance`: its tables, its place beside a full run, and the gate as a user runs it."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import polars as pl
import pytest
import yaml
from support import models, stand_in
from support.project import QUICK, STEPS
from support.servers import STAND_IN, free_port, serving
from support.traces import SUBJECT, measured, questions
from test_privacy import files_with_marker
from test_recommend import PREDICTED

from speccost.core.errors import Refusal
from speccost.measuring.history import History
from speccost.steps.acceptance import show_acceptance
from speccost.steps.acceptance_only import AcceptanceOnly
from speccost.steps.measuring import list_cells
from speccost.steps.pipeline import Pipeline, Targets, pending_work
from speccost.steps.request import Request
from speccost.subjects.server.answers import _growth
from speccost.tables.acceptance import counts_of
from speccost.tables.breakdown import Breakdown

TABLES = "results/s/acceptance"


def alone_of(config):
    return AcceptanceOnly(Pipeline(config).studies.values())


def work_of(config):
    stale = alone_of(config).survey(request := Request(), Targets())
    return {place: work.traces for place, work in request.work.items()}, stale


def write_prompts(file, numbers):
    file.write_text("\n".join(map(json.dumps, questions(numbers))))


def test_positions_are_counted_from_the_replayed_steps():
    """At k=2 the steps keep 2, 0, 1 and 2 drafts."""
    runs = [0, 3, 2, 1, 0, 1, 0, 2, 1, 0]
    trace = pl.DataFrame({"position": range(10), "run": runs}).with_columns(
        prompt=0, row=7, in_loop=False, reach=None
    )
    found = Breakdown.of(counts_of(trace, 2), [2], {7: "it"})
    assert found.by_position.select("cumulative", "conditional").rows() == [(3 / 4, 3 / 4), (2 / 4, 2 / 3)]
    assert found.by_depth.rows() == [(2, 9 / 4, None, None, 1, 4)] and found.by_category.is_empty()
    assert found.by_prompt.select("row", "prompt", "tokens", "steps").rows() == [(7, "it", 9, 4)]


def test_what_a_server_did_not_count_is_null():
    rows = [
        {"k": 1, "batch": at, "rows": [at], "share": 1.0, "prompts": 1, "tokens": 15, "steps": 10}
        for at in (0, 1)
    ]
    found = Breakdown.of(counts_of(pl.DataFrame(rows), 2), [1, 2], {0: "a", 1: "b"})
    assert found.by_depth.select("tokens_per_step", "steps").rows() == [(1.5, 20), (None, None)]
    assert found.by_position["cumulative"].to_list() == [None] * 3


def test_counters_by_position_count_only_if_they_add_up():
    assert _growth([5, 2], [15, 6], 14, 2) == [10, 4] == _growth(None, [10, 4], 13, 2)
    assert _growth([5, 2], [5, 2], 14, 2) is None is _growth(None, None, 0, 2)


def test_it_uses_every_prompt_in_an_order_that_the_file_does_not_decide(here):
    def texts(numbers):
        write_prompts(here / "prompts.jsonl", numbers)
        (sweep,) = alone_of({"subjects": [SUBJECT]}).sweeps.values()
        return [each.messages[0]["content"] for each in sweep.kind.prompts()]

    first = texts(range(20))
    assert len(first) == 20 and [each for each in texts(range(24, -1, -1)) if each in first] == first


def test_neither_kind_of_run_takes_the_others_trace_or_measures_its_own_again(here):
    config = measured(here, is_full=True)
    assert work_of(config)[0] == {"s/acceptance": [1, 2]}
    before = {file: file.read_bytes() for file in here.glob("results/s/*.parquet")}
    measured(here)
    list_cells(alone_of(config).sweeps["s/acceptance"], Request())
    assert work_of(config) == ({"s/acceptance": []}, set())
    assert all(file.read_bytes() == content for file, content in before.items())
    assert pending_work(History(Pipeline(config).sweeps["s"]), Targets()).traces == []
    shutil.rmtree(here / "results/s/history")
    (here / "results/s/acceptance.parquet").unlink()
    assert pending_work(History(Pipeline(config).sweeps["s"]), Targets()).traces == [1, 2]


def test_any_run_moves_aside_the_tables_of_another_drafter(here):
    config, table = measured(here), here / TABLES / "by_depth.parquet"
    alone_of(config).tidy()
    assert table.exists()
    alone_of(config | {"subjects": [SUBJECT | {"draft": "ngram"}]}).tidy()
    assert not table.exists() and (here / "results/s/outdated/acceptance/by_depth.parquet").exists()
    assert work_of(config)[0] == {"s/acceptance": []}


def test_a_missing_file_counts_as_unchanged_only_for_a_full_run(here):
    config = measured(here)
    (here / "prompts.jsonl").unlink()
    (alone := alone_of(config)).tidy()
    assert (here / TABLES / "by_depth.parquet").exists()
    alone.survey(request := Request(), Targets())
    with pytest.raises(Refusal, match="cannot read prompts"):
        alone.estimate(request)


def test_it_prints_each_drafter_by_depth_position_and_category(here, capsys):
    config = measured(here, draft=["mtp", "ngram"])
    pipeline = Pipeline(config | {"subjects": [*config["subjects"], STEPS | {"name": "t"}]})
    show_acceptance(list(pipeline.studies.values()), Request(since=2**40))
    printed, tables = (
        capsys.readouterr().out,
        {file.stem: pl.read_parquet(file) for file in here.glob(f"{TABLES}/by*")},
    )
    assert [printed.count(f"\n  {draft} ") for draft in ("mtp", "ngram")] == [2 + 2 + 2] * 2
    assert "acceptance that was stored on" in printed and "Not measured: t answers no prompts" in printed
    length, low, high = tables["by_depth"].filter(k=2, draft="mtp").select("^tokens_per_step.*$").row(0)
    assert f"{length:.2f} ({low:.2f} to {high:.2f})" in printed
    assert tables["by_position"].filter(k=2, draft="mtp")["cumulative"].sum() == pytest.approx(length - 1)
    assert len(tables["by_prompt"]) == 2 * 2 * 40 and files_with_marker(here) == set()


def test_each_subject_says_why_its_acceptance_cannot_be_measured():
    engine = {"name": "e", "target": "llama-3.1-8b", "draft": "ngram", "weights": "random"}
    running = {"name": "u", "flavor": "vllm", "url": "http://127.0.0.1:1", "depth": 0}
    with pytest.raises(Refusal) as refused:
        work_of({"subjects": [engine, running, PREDICTED | {"name": "p"}, SUBJECT | {"max_depth": 0}]})
    reasons = "e has random weights", "u runs at depth 0", "p answers no prompts", "s has no depth above 0"
    assert all(reason in str(refused.value) for reason in reasons)


def test_it_shares_a_busy_gpu_but_prefers_an_idle_one(monkeypatch):
    cards, busy = [SimpleNamespace(name="A card", uuid=name) for name in ("first", "second")], {"first"}
    monkeypatch.setattr("speccost.devices.leases.visible_gpus", lambda: cards)
    for module in ("devices.leases", "subjects.traffic"):
        monkeypatch.setattr(f"speccost.{module}.is_busy", lambda card: card.uuid in busy)
    kind = alone_of({"subjects": [SUBJECT]}).sweeps["s/acceptance"].kind
    for taken in ("second", "first"):
        with kind.lease_to_trace(1) as lease:
            assert lease.gpus == [taken]
        busy.add(taken)


def speccost(project, *words, status=0):
    (project / "speccost.yaml").write_text(yaml.safe_dump(project.config))
    done = subprocess.run(
        ["speccost", *words], cwd=project.folder, env=project.env, capture_output=True, text=True
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_worse_drafter_fails_the_gate_and_a_better_one_passes(project, pair):
    write_prompts(project / "prompts.jsonl", range(40))
    subject = {
        "name": "s",
        "target": pair[0],
        "draft": pair[1],
        "prompts": "prompts.jsonl",
        "acceptance_tokens": 48,
    }
    project.config = {"subjects": [subject], "energy": "required"}
    assert "the 40 in prompts.jsonl" in speccost(project, "acceptance")
    assert not list(project.folder.glob("results/**/cells")) and files_with_marker(project) == set()
    shutil.copytree(project / "results", project / "base")
    target, gate = models.build(), ("compare", "base", "results", "--check", "--regressions-only")
    # Training writes each checkpoint over the last.
    subject["draft"] = "latest"
    for blur, status, said in ((0.016, 1, "Failed"), (0.004, 0, "Passed")):
        models.save(models.blurred(target, blur), project / "latest")
        speccost(project, "acceptance")
        assert said in speccost(project, *gate, status=status)
    shutil.rmtree(project / "latest")
    speccost(project, "acceptance", status=1)
    assert "A run that fails leaves none" in speccost(project, *gate, status=2)


@pytest.mark.slow
def test_a_server_under_a_cluster_profile_and_then_a_full_run(project):
    (qsub := project / "qsub").write_text(
        '#!/bin/bash\necho >>submitted\nbash "${@: -1}" &>/dev/null\necho $$\n'
    )
    qsub.chmod(0o755)
    project.env["PATH"] += f":{project.folder}"
    write_prompts(project / "prompts.jsonl", range(8))
    subject = {
        "name": "s",
        "flavor": "metrale",
        "launch": [*STAND_IN, "metrale"],
        "prompts": "prompts.jsonl",
        "gpus": 0,
    }
    project.config = {
        "subjects": [subject | {"acceptance_tokens": 60}],
        "widths": [1],
        "depths": [2],
        "measure": QUICK,
    }
    assert "acceptance is to be measured at k=2, and no cell" in speccost(project, "acceptance", "-n")
    speccost(project, "acceptance", "--profile", "profiles/generic", "--seconds-between-status-checks", "1")
    assert (project / "submitted").read_text() == "\n"
    assert project.table("acceptance/by_position")["cumulative"].to_list() == pytest.approx(
        [2 / 3, 1 / 3], abs=0.03
    )
    assert project.table("acceptance/by_prompt")["row"].to_list() == list(range(1, 9))

    project.run()
    assert project.table("acceptance")["prompts"].sum() == 6
    files = {file: file.read_bytes() for file in (project / "results").rglob("*.parquet")}
    starts = (project / "starts").read_text()
    assert "acceptance that was stored" in project.run("acceptance_only")
    assert (project / "starts").read_text() == starts and (project / "results/report.html").exists()
    assert all(file.read_bytes() == content for file, content in files.items())


@pytest.mark.slow
def test_a_running_server_is_measured_again_only_when_asked(project):
    write_prompts(project / "prompts.jsonl", range(5))
    port, drafting = free_port(), ["--speculative", "--num-drafts", "2", "--mtp-gate", "force"]
    subject = {"name": "s", "flavor": "metrale", "url": f"http://127.0.0.1:{port}", "depth": 2}
    project.config = {"subjects": [subject | {"prompts": "prompts.jsonl", "acceptance_tokens": 60}]}
    with serving([*STAND_IN, "metrale", "--telemetry", "basic", *drafting], project.folder, port):
        speccost(project, "acceptance")
        asked = (project / "prompts_seen").read_text()
        assert "was stored" not in speccost(project, "acceptance", "-f")
        assert len((project / "prompts_seen").read_text()) > len(asked)
    lengths = dict(project.table("acceptance/by_depth").select("k", "tokens_per_step").iter_rows())
    assert lengths == pytest.approx({2: stand_in.tokens_per_step(2)}, rel=0.03)
