"""Metrale's records, and every refusal of validation."""

import json
import math
import shutil

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.project import ROOT

from speccost.core.errors import Refusal
from speccost.core.files import copy_file
from speccost.core.record import METHOD_VERSION, Cell, Key, Result
from speccost.measuring.block import BlockRunner
from speccost.measuring.history import History
from speccost.measuring.ledger import Ledger
from speccost.measuring.study import Study
from speccost.measuring.sweep import Sweep
from speccost.steps.build import execute
from speccost.steps.request import Request
from speccost.steps.stages import tasks_of
from speccost.subjects.config import parse_config
from speccost.subjects.records import read_run
from speccost.tables.validate import check_identity

GB10 = ROOT / "tests/data/gb10"
SUBJECT = {"name": "s", "kind": "records", "files": ["runs/*.json"]}


@pytest.mark.slow
def test_the_gb10_grid_gives_its_table_and_plans(project):
    shutil.copytree(GB10, project / "runs")
    project.config = {"subjects": [SUBJECT]}
    project.run()
    row = project.table().filter(n=4, k=2)
    assert row.select("verify_ms", "draft_ms", "verify_j", "draft_j").row(0) == (119.0, 10.56, 6.042, 0.536)
    assert row["wall_ms_low"].item() is None
    assert project.table("distributions")["median_ms"].is_null().all()
    assert project.table("plan")["k"].to_list() == [3, 2, 1, 1]
    assert project.table("plan")["speedup"][0] == pytest.approx(1.77, abs=0.005)
    remark = pl.read_ndjson(project / "results/s/remarks.jsonl").filter(n=2, k=3).row(0, named=True)
    assert (remark["kind"], remark["reason"]) == ("missed", "no-improvement") and "0.3% better" in remark[
        "detail"
    ]

    project.config["plan"] = {"objective": "energy"}
    project.run()
    assert project.table("plan")["k"].to_list() == [3, 2, 3, 1]

    narrow = project / "runs/k0.json"
    narrow.write_text(narrow.read_text().replace('"n1_wall_ms": 80.02', '"n1_wall_ms": 99.0'))
    assert "Suspect: n=1 k=0 cost more than a larger batch" in project.run()

    (project / "runs/k1.json").unlink()
    assert "cell n=8 k=1 is a hole in the grid" in project.fail()
    assert not (project / "results/s/cost_table.csv").exists()


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Edit the records, then run the jobs up to the cost table in this process."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()

    def build(edit, encode=str.encode, **config):
        runs = [json.loads(file.read_text()) for file in sorted(GB10.iterdir())]
        edit(runs)
        for index, run in enumerate(runs):
            (tmp_path / f"runs/{index}.json").write_bytes(encode(json.dumps(run, indent=1)))
        request = Request()
        sweep = Sweep(*parse_config({"subjects": [SUBJECT]} | config).kinds())
        BlockRunner([ledger := Ledger(History(sweep), sweep.keys, (), {}, None)], None, "").measure()
        for key, record in ledger.outcomes.items():
            copy_file(record, sweep.cell_path(key))
        validate, _, cost_table, _ = tasks_of(Study([sweep.kind], [sweep]))
        for task in (validate, cost_table):
            execute(task, request)
        return pl.read_parquet(sweep.path("cost_table"))

    return build


def metrics(**changes):
    """Change the record of k = 2. None removes a key, and `drop` every key that starts so."""
    drop = changes.pop("drop", ())

    def edit(runs):
        changed = runs[2]["frame"]["metrics"] | changes
        runs[2]["frame"]["metrics"] = {
            key: x for key, x in changed.items() if x is not None and not key.startswith(drop)
        }

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (metrics(k=None), "2.json: k is missing"),
        (metrics(k=-1), "k is -1, not a whole number"),
        (metrics(k=1.5), "k is 1.5, not a whole number"),
        (metrics(k=1), "k is 1 in the metrics but 2 in the params"),
        (metrics(drop="n"), "has no width"),
        (metrics(n4_vacuous=1, n8_vacuous=1), r"(?s)n=4 k=2 is vacuous.*n=8 k=2 is vacuous.*again at k=2"),
        (metrics(n4_verify_j=None), "n=4 k=2 lacks joules"),
        (metrics(n4_draft_ms=130), "n=4 k=2 has a draft share that exceeds the step"),
        (metrics(n4_verify_j=-0.1), "n=4 k=2 has a draft share that exceeds the step"),
        (metrics(n4_draft_ms=-1), "n=4 k=2 has a cost that is negative"),
        (metrics(n4_wall_ms=math.nan), "not finite: wall_ms is nan"),
        (metrics(n4_verify_j=math.inf), "not finite: step_j is inf"),
        (metrics(n4_wall_ms=None), "n=4 k=2 has no wall time"),
        (metrics(n4_draft_ms=None), "n=4 k=2 is vacuous: its draft phase was not timed"),
        (metrics(n4_wall_ms="9"), "n4_wall_ms is '9', not a number"),
        (metrics(n4_tok_per_step=8.3), "outside 1 to 3"),
        (metrics(drop="n4"), "n=4 k=2 is a hole in the grid"),
        (lambda runs: runs[0]["frame"]["metrics"].update(n1_draft_ms=2), "n=1 k=0 drafts nothing"),
        (lambda runs: runs.append(runs[1]), "one record is given twice"),
        (
            lambda runs: runs[2].update(target_model="other"),
            r"n=1 k=2 differs from the others in model \('other'",
        ),
        (lambda runs: runs[2]["params"].update(osl="64"), r"differs from the others in params.osl"),
        (lambda runs: runs[2]["frame"].pop("hardware_state"), r"differs from the others in device"),
        (lambda runs: runs[2]["frame"].update(status="Failed"), "status is Failed"),
        (lambda runs: runs[2].update(benchmark_id="other"), "not a Metrale spec-cost record"),
        (list.clear, "no file matches"),
    ],
)
def test_refusals(build, edit, message):
    with pytest.raises(Refusal, match=message):
        build(edit)


def test_verify_is_the_wall_less_the_draft_and_repeats_give_their_median(build):
    def edit(runs):
        for at, wall in ((1, 200), (2, 131)):
            runs.append(json.loads(json.dumps(runs[2] | {"recorded_at": at})))
            runs[-1]["frame"]["metrics"] |= {"n4_wall_ms": wall, "n4_verify_ms": 1}

    row = build(edit).filter(n=4, k=2).row(0, named=True)
    assert (row["wall_ms"], row["verify_ms"], row["repeats"]) == (131, 120.44, 3)
    assert row["wall_ms_high"] - 131 == pytest.approx(
        4.3027 * pl.Series([129.56, 200, 131]).std() / 3**0.5, rel=1e-4
    )


def test_depths_pick_among_the_records(build):
    assert build(lambda runs: runs.pop(1), depths=[2])["k"].to_list() == [0, 2] * 4


def test_energy_off_makes_any_table_time_only(build):
    table = build(metrics(n4_verify_j=None), energy=False)
    assert table["verify_j"].is_null().all() and table["draft_j"].is_null().all()


def test_records_as_windows_saves_them(build):
    assert build(len, lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")).equals(build(len))
    with pytest.raises(Refusal, match="not UTF-8"):
        build(len, lambda text: text.encode("utf-16"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"run": {"host": "other", "gpu": "GPU-2"}}, None),
        ({"setup": {"device": "A", "driver": "2"}}, "driver ('2', not '1')"),
        ({"setup": {"device": "B", "driver": "1"}}, "device ('B', not 'A')"),
        ({"digest": "old"}, "stale"),
        ({"generation": 1}, "stale"),
    ],
)
def test_two_nodes_with_the_same_card_do_not_differ(change, message):
    usual = {"result": Result(), "setup": {"device": "A", "driver": "1"}, "digest": "now"}
    cells = {
        key: Cell(key=key, **usual | (change if key.n == 1 else {}))
        for key in (Key(n, 0, 1) for n in (1, 2, 3))
    }
    faults = [(fault.key.n, message in fault.text) for fault in check_identity(cells, "now", 0)]
    assert faults == ([(1, True)] if message else [])


def test_a_new_method_version_makes_cells_stale(monkeypatch):
    def cell_digest():
        subject = {"name": "s", "kind": "python", "factory": "a.py:b"}
        return Sweep(*parse_config({"subjects": [subject]}).kinds()).cell_digest

    before = cell_digest()
    monkeypatch.setattr("speccost.measuring.sweep.METHOD_VERSION", METHOD_VERSION + 1)
    assert cell_digest() != before


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data(), JSON)
def test_a_mangled_record_is_read_or_refused(tmp_path, data, value):
    record = json.loads((GB10 / "k1.json").read_text())
    part = data.draw(st.sampled_from([record, record["frame"], record["params"], record["frame"]["metrics"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    (tmp_path / "run.json").write_text(json.dumps(record))
    try:
        assert read_run(tmp_path / "run.json").depth == 1
    except Refusal as error:
        assert "run.json" in str(error)
