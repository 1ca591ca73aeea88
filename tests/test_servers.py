"""Metrale, and faults that a real server cannot be made to show, against a stand-in."""

import json
import os
import signal
import tomllib

import psutil
import pytest
from support import stand_in
from support.project import STEPS, wait_for
from support.servers import STAND_IN, free_port, serving, subject_of

from speccost.core.record import read_cell

TABLE, CELL = "results/s/cost_table.csv", "results/s/cells/n2_k1_r1.parquet"


def launch(project, flavor, *flags, **keys):
    keys = {"launch": [*STAND_IN, flavor, *flags], "acceptance_steps": 200, "acceptance_tokens": 100} | keys
    return subject_of(project, flavor, measure={"timeout_seconds": 20}, **keys)


def lines(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_sweep_starts_each_depth_twice_with_k0_first_and_last(project):
    subject = launch(project, "metrale", "--limit", "4")
    project.config |= {"widths": [1, 3, 6], "depths": [2], "max_depth": None}
    assert "s: 5 starts of the server, which those times leave out" in project.run("-n")
    project.run(TABLE)
    starts = lines(project / "starts")
    depths = [depth for _, depth in starts]
    assert depths in ([2, 0, 2, 2, 0], [0, 2, 2, 0, 2])  # one is for acceptance
    assert all(is_gone(pid) for pid, _ in starts)

    assert project.table()["k"].to_list() == [0, 2] * 3
    for row in project.table().iter_rows(named=True):
        if row["n"] == 6:
            assert row["status"] == "infeasible" and "only 4 sequences at once; raise --max-" in row["reason"]
            continue
        # Text forced past its end would keep every draft.
        assert row["tokens_per_step"] == pytest.approx(stand_in.tokens_per_step(row["k"]), rel=0.04)
        assert row["draft_ms"] == pytest.approx(stand_in.DRAFT_MS * row["k"])
    samples = project.table("cells/n3_k0_r1")
    assert (samples["tokens"] == 3 * samples["steps"]).all()
    seen = [
        (forced, 0, body["messages"][-1]["content"]) for forced, _, body in lines(project / "prompts_seen")
    ]
    padded = [text for forced, _, text in seen if forced]
    assert len(set(padded)) == len(padded) and len({text for forced, _, text in seen if not forced}) == 30

    project.run("-f", "results/s/cells/n3_k2_r1.parquet")
    assert [depth for _, depth in lines(project / "starts")[5:]] == [0, 2, 2, 0]
    assert read_cell(project / "results/s/cells/n3_k2_r1.parquet").visits[1].reference.draft_ms == 0

    cells = {file: file.read_bytes() for file in project.folder.glob("results/s/cells/*")}
    subject["acceptance_steps"] = 300
    project.run(TABLE)
    assert len(lines(project / "starts")) == 10 and all(file.read_bytes() == cells[file] for file in cells)


@pytest.mark.parametrize(
    ("flavor", "fault", "message"),
    [
        ("metrale", "early_end", "streams ended (stop) before the window closed"),
        ("metrale", "stranger", "a prefill fell inside the window"),
        ("metrale", "reset", "went backwards"),
        ("metrale", "plain_steps", "decoded plainly for part of the window"),
        ("vllm", "cached", "came from the prefix cache"),
    ],
)
def test_an_unsteady_window_is_vacuous(project, flavor, fault, message):
    launch(project, flavor, context=400)
    depth = project.config["max_depth"] = int(flavor == "metrale")
    project.config["measure"]["min_steps"] = 200
    (project / fault).touch()
    output = project.fail(cell := f"results/s/cells/n2_k{depth}_r1.parquet")
    assert f"cell n=2 k={depth} is vacuous" in output and message in output
    assert not (project / cell).exists()
    assert all(is_gone(pid) for pid, *_ in lines(project / "starts"))


@pytest.mark.parametrize(("loops_from", "tokens"), [(0, 0), (60, stand_in.tokens_per_step(2))])
def test_text_in_a_loop_does_not_count_as_acceptance(project, loops_from, tokens):
    """In its loop the stand-in keeps every draft."""
    launch(project, "metrale", prompts="prompts.txt", depths=[2], acceptance_tokens=1000)
    (project / "prompts.txt").write_text("Say it again.\nAnd again.")
    (project / "loop").write_text(str(loops_from))
    project.run("results/s/acceptance.parquet")
    counted = project.table("acceptance").select("tokens", "steps").sum().row(0, named=True)
    assert counted["tokens"] == pytest.approx(tokens * counted["steps"], rel=0.05) and bool(
        counted["steps"]
    ) == bool(tokens)


def test_a_failed_subject_hides_no_other(project):
    broken = launch(project, "metrale", "--no-such-flag", name="broken")
    project.config |= {"subjects": [broken, STEPS], "widths": [1, 2], "max_depth": 0}
    output = project.fail()
    assert "broken: 2 cells were not measured" in output and output.count("unrecognized arguments") == 1
    assert "Recommendation" in output and "No table for broken" in output
    assert "unrecognized arguments: --no-such-flag" in output and (project / "results/report.html").exists()
    assert (project / "logs/broken/server_k0_r1.log").read_text().count("unrecognized arguments") == 1


@pytest.mark.slow
def test_runs_against_a_running_server_add_up_to_one_table(project):
    port, key = free_port(), {"box_class": "box", "recipe": 'a "b"', "plan_digests": {"decode": "00"}}
    subject = launch(
        project, "metrale", launch=None, url=f"http://127.0.0.1:{port}/v1", depth=1, export={"metrale": key}
    )
    # Steps this long keep the gain conclusive on a busy machine, and the export needs that.
    server = [*STAND_IN, "metrale", "--telemetry", "basic", "--base-ms", "20"]
    with serving(server, project.folder, port):
        assert "not at depth 1" in project.fail()
        subject["depth"] = 0
        assert "no table yet. Restart the server at each of depths 1" in project.run()
    with serving(
        [*server, "--speculative", "--num-drafts", "1", "--mtp-gate", "force"], project.folder, port
    ):
        assert "the server runs at depth 1, not 0" in project.fail("-f", "results/s/cells/n1_k0_r1.parquet")
    with serving(server, project.folder, port):
        project.run()
    with serving(
        [*server, "--speculative", "--num-drafts", "1", "--mtp-gate", "force"], project.folder, port
    ):
        subject["depth"] = 1
        assert "leave out how much starts differ" in project.run()
        # Asking for a depth that the server is not at loses nothing.
        before = (cell := project / "results/s/cells/n1_k0_r1.parquet").read_bytes()
        assert "needs the server at depth 0" in project.fail("-f", "results/s/cells/n1_k0_r1.parquet")
        assert cell.read_bytes() == before
    assert project.table()["step_j"].null_count() == 0
    written = tomllib.loads((project / "results/s/export/metrale.toml").read_text())
    assert written["key"] == key | {"schema": 1} and len(written["cells"]) == 4

    subject |= {"depth": 0, "acceptance_steps": 300}
    assert "Restart the server at each of depths 1" in project.run()
    subject |= {"depth": 1, "acceptance_steps": 200}

    # Measuring everything again takes a run for each depth, and no table mixes old cells with new.
    with serving(
        [*server, "--speculative", "--num-drafts", "1", "--mtp-gate", "force"], project.folder, port
    ):
        assert "Restart the server at each of depths 0" in project.run("-R", "measure")
    assert not (project / TABLE).exists()
    with serving(server, project.folder, port):
        subject["depth"] = 0
        assert "Recommendation" in project.run("-R", "measure")


@pytest.mark.slow
def test_joules_are_summed_over_the_servers_gpus(project, driver):
    launch(project, "vllm", gpus=2)
    project.fake_gpus(driver, {"watts": 200}, {"watts": 300})
    project.config |= {"widths": [2], "max_depth": 0}
    project.run(TABLE)
    row = project.table().row(0, named=True)
    assert row["step_j"] == pytest.approx(0.5 * row["wall_ms"])


@pytest.mark.slow
def test_a_server_at_a_url_gets_no_joules_from_this_machines_card(project, driver):
    port = free_port()
    launch(project, "vllm", launch=None, url=f"http://127.0.0.1:{port}", depth=0)
    project.fake_gpus(driver, {})
    project.config |= {"widths": [2], "max_depth": 0}
    with serving([*STAND_IN, "vllm"], project.folder, port):
        project.run(TABLE)
    assert project.table()["step_j"].item() is None


@pytest.mark.slow
def test_the_api_key_reaches_no_file(project):
    launch(project, "vllm", api_key_env="MY_KEY")
    project.config |= {"widths": [1], "max_depth": 0}
    project.env |= {"STAND_IN_KEY": "right-secret", "MY_KEY": "wrong-secret"}
    refused = project.fail()
    assert "401" in refused and "$MY_KEY" in refused and "wrong-secret" not in refused
    project.env["MY_KEY"] = "right-secret"
    assert "secret" not in project.run()
    assert not [
        file for file in project.folder.rglob("*") if file.is_file() and b"-secret" in file.read_bytes()
    ]


@pytest.mark.parametrize("victim", ["ctrl-c", "snakemake", "worker"])
def test_no_server_outlives_its_run(project, victim):
    launch(project, "metrale", "--base-ms", "500")
    project.config["max_depth"] = 0
    run = project.start(project.command())
    wait_for(lambda: lines(project / "prompts_seen"))
    server = psutil.Process(lines(project / "starts")[0][0])
    keeper = server.parent()
    if victim == "ctrl-c":
        os.killpg(run.pid, signal.SIGINT)
    else:
        (keeper.parent() if victim == "worker" else run).kill()
    wait_for(lambda: is_gone(server.pid) and is_gone(keeper.pid))
    os.killpg(run.pid, signal.SIGKILL)
    run.communicate()


def test_a_key_that_is_a_word_of_the_replies_corrupts_none(project):
    launch(project, "vllm")
    project.config |= {"widths": [1], "max_depth": 0}
    project.env |= {"STAND_IN_KEY": "token", "SPECCOST_API_KEY": "token"}
    project.run("results/s/cells/n1_k0_r1.parquet")
    assert read_cell(project / "results/s/cells/n1_k0_r1.parquet").result.status == "measured"
