"""Which files are stale, and what a run does about them, with no other process."""

import shutil

import pytest
import yaml
from support.project import ROOT
from support.stored import LOAD, SERVER, Truth, store
from test_recommend import PREDICTED

from speccost.cli.report import report
from speccost.core.files import copy_file
from speccost.core.record import Key, write_cell
from speccost.measuring.history import History, trace_copy
from speccost.measuring.study import studies_of
from speccost.steps import stages
from speccost.steps.build import build
from speccost.steps.pipeline import Pipeline, Targets, pending_work
from speccost.steps.request import Request
from speccost.subjects.config import parse_config

CONFIG = {"subjects": [SERVER], "widths": [1, 2], "depths": [1]}
CELL = "results/s/cells/n1_k1_r1.parquet"
EVERY_STAGE = ["validate", "distributions", "cost_table", "plan", "report"]


@pytest.fixture
def built(here):
    studies = store(CONFIG)
    assert build(studies, Request())
    return studies[0].sweeps[0]


def stale(config=CONFIG):
    studies = studies_of(parse_config(config).kinds())
    unsettled = {path for study in studies for sweep in study.sweeps for path in History(sweep).unsettled()}
    return [
        task.stage.name
        for task in stages.stale_tasks(stages.all_tasks(studies, stages.Summary(studies)), unsettled)
    ]


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({}, []),
        ({"measure": {"timeout_seconds": 5}, "keep_text": True}, []),
        ({"plan": {"min_gain": 0.5}}, ["plan", "report"]),
        ({"subjects": [SERVER | {"export": {"trtllm": {"a": 1}}}]}, ["plan", "report"]),
        ({"load": LOAD}, ["capacity", "report"]),
        ({"subjects": [SERVER | {"acceptance_steps": 50}]}, ["cost_table", "plan", "report"]),
        ({"widths": [1]}, EVERY_STAGE),
        ({"widths": [1, 2, 4]}, EVERY_STAGE),
        ({"seed": 1}, EVERY_STAGE),
        ({"subjects": [SERVER, PREDICTED | {"name": "p"}]}, ["predict", "plan", "report"]),
    ],
)
def test_a_setting_makes_stale_only_what_depends_on_it(built, change, names):
    assert stale(CONFIG | change) == names


def test_contents_decide_and_modification_times_do_not(built, here):
    for file in sorted((here / "results").rglob("*"), reverse=True):
        file.touch()
    assert stale() == []
    write_cell(built.cell_path(Key(1, 1, 1)), Truth(drift=2).cell(built, Key(1, 1, 1)))
    assert stale() == EVERY_STAGE


@pytest.mark.parametrize(
    ("file", "first"),
    [("s/export/vllm.json", "plan"), ("s/cost_table.csv", "cost_table"), ("report.html", "report")],
)
def test_a_deleted_file_is_made_again(built, here, file, first):
    (here / "results" / file).unlink()
    assert stale()[0] == first


def test_a_change_to_speccost_makes_its_tables_stale_and_keeps_its_cells(built, monkeypatch):
    monkeypatch.setattr(stages, "code_digest", lambda: "another release")
    assert stale() == EVERY_STAGE
    assert pending_work(History(built), Targets()).blocks == [[]]


def test_the_cells_of_an_earlier_release_stay_current(here):
    shutil.copytree(ROOT / "tests/data/format-2-steps", here, dirs_exist_ok=True)
    (study,) = studies_of(parse_config(yaml.safe_load((here / "config.yaml").read_text())).kinds())
    assert pending_work(History(study.sweeps[0]), Targets()).blocks == [[]]
    assert build([study], Request())


def test_the_code_digest_covers_every_file_that_makes_a_table(tmp_path, monkeypatch):
    package = shutil.copytree(stages.__file__.removesuffix("steps/stages.py"), tmp_path / "speccost")
    monkeypatch.setattr(stages, "__file__", str(package / "steps/stages.py"))
    digests = {stages.code_digest.__wrapped__()}
    for name in ("planning/planner.py", "prediction/calibration.json", "report/page.html"):
        (package / name).write_text("changed")
        digests.add(stages.code_digest.__wrapped__())
    assert len(digests) == 4


@pytest.mark.parametrize(
    ("asked", "cells", "traces"),
    [
        (Targets(), [], []),
        (Targets([CELL], [CELL]), ["n1_k1_r1"], []),
        (Targets(traces_again=True), [], [1]),
        (Targets(all_cells_again=True), ["n1_k0_r1", "n1_k1_r1", "n2_k0_r1", "n2_k1_r1"], []),
    ],
)
def test_the_work_follows_from_what_is_stored_and_what_is_asked(built, asked, cells, traces):
    work = pending_work(History(built), asked)
    assert (work.blocks, work.traces) == ([cells], traces)


def test_a_deleted_cell_is_measured_again_and_its_tables_are_moved_aside(built, here):
    (here / CELL).unlink()
    (pipeline := Pipeline(CONFIG)).survey(request := Request(), Targets())
    assert request.work["s"].blocks == [["n1_k1_r1"]] and built.path("plan") in pipeline.stale
    pipeline.tidy(has_failed=True)
    assert (
        not list(here.glob("results/s/export/*")) and (here / "results/s/outdated/export/serve.sh").exists()
    )
    assert (
        not (here / "results/recommendation.json").exists()
        and (here / "results/_outdated/report.html").exists()
    )


def test_a_failing_prediction_hides_no_other_and_leaves_no_old_export(here, capsys):
    def run(*subjects):
        return build(studies_of(parse_config({"subjects": subjects}).kinds()), Request())

    first, second = PREDICTED | {"name": "first"}, PREDICTED | {"name": "second"}
    assert run(first, second)
    before = (here / "results/second/export/serve.sh").read_text()
    assert not run(first | {"target": "llama-3.3-70b"}, second | {"acceptance": 0.3})
    printed = capsys.readouterr()
    assert "error: first: llama-3.3-70b does not fit" in printed.err and "No table for first" in printed.out
    assert (
        not list(here.glob("results/first/export/*"))
        and not (here / "results/first/recommendation.json").exists()
    )
    assert (here / "results/second/export/serve.sh").read_text() != before
    assert '"subject": "second"' in (here / "results/recommendation.json").read_text()
    for file in ("recommendation.json", "report.html"):
        assert all(
            said in (here / "results" / file).read_text() for said in ("No table for first", "inconclusive")
        )


@pytest.mark.parametrize("context", [1024, None])
def test_the_report_finds_the_cells_from_before_a_context_was_added(here, capsys, monkeypatch, context):
    monkeypatch.setattr("speccost.cli.report.claim_folder", lambda: None)
    (sweep,) = store(CONFIG | {"subjects": [SERVER | {"context": context}]})[0].sweeps
    for key in sweep.keys:
        copy_file(sweep.cell_path(key), History(sweep).new_copy(key))
    copy_file(sweep.trace_file, trace_copy(sweep, sweep.trace_digest))
    (here / "speccost.yaml").write_text(repr(CONFIG | {"subjects": [SERVER | {"context": [1024, 4096]}]}))
    assert report([]) == 0
    printed = capsys.readouterr().out
    assert "context 4096), whose cells are not all measured" in printed and "with mtp at k=1" in printed
