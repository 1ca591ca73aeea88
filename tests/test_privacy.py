"""Nothing that may quote a prompt or an answer is written or shown, unless keep_text is set."""

import io
import json
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from support.project import wait_for
from support.servers import STAND_IN, free_port, serving, subject_of

from speccost.config.sampling import GREEDY
from speccost.core.children import drop_output, start_kept
from speccost.core.errors import Refusal
from speccost.subjects.engine.answers import trace_table
from speccost.subjects.server import arrivals
from speccost.subjects.server.client import Client
from speccost.subjects.server.streams import CHAT, streaming
from speccost.subjects.server.vllm import Vllm
from speccost.subjects.server.workload import Workload
from speccost.traffic.fit import Fitted
from speccost.traffic.prompts import Prompt, read_traffic

MARKER = "xyzzy"
MESSAGES = [{"role": "user", "content": f"My password is {MARKER}."}]


def files_with_marker(project):
    files = [file for folder in ("results", "logs") for file in (project / folder).rglob("*")]

    def content(file):
        if file.suffix != ".parquet":
            return file.read_text(errors="replace")
        table = pyarrow.parquet.read_table(file)
        return str([table.to_pylist(), table.schema.metadata])

    return {file.name for file in files if file.is_file() and MARKER in content(file)}


def echoing(project, fault):
    """A subject whose server prints each request, and quotes it when it fails."""
    keys = {"prompts": "prompts.txt", "acceptance_steps": 20, "acceptance_tokens": 30, "context": None}
    subject_of(project, "metrale", [*STAND_IN, "metrale"], {"timeout_seconds": 20, "min_steps": 5}, **keys)
    project.config["widths"] = [1]
    (project / "prompts.txt").write_text(f"Say {MARKER}.\nSpell {MARKER}.\nReject {MARKER}.")
    (project / "echo").write_text(fault)


@pytest.mark.slow
def test_a_rejected_prompt_is_named_by_its_row_alone(project):
    echoing(project, "reject")
    output = project.run()
    assert MARKER not in output and files_with_marker(project) == set()
    assert "row 3" in output and "answered 400" in output and "keep_text: true" in output
    log = (project / "logs/s/server_k0_r1.log").read_text()
    assert log.startswith("starting with key") and "keep_text: true" in log.splitlines()[-1]

    cells = {file: file.read_bytes() for file in project.folder.glob("results/s/cells/*")}
    project.config["keep_text"] = True
    assert MARKER in project.run("-R", "acceptance")
    assert "server_acceptance_k1.log" in files_with_marker(project)
    assert cells and all(file.read_bytes() == content for file, content in cells.items())


@pytest.mark.parametrize("fault", ["500", "event"])
def test_a_failed_cell_quotes_no_prompt(project, fault):
    echoing(project, fault)
    project.config["max_depth"] = 0
    output = project.fail()
    assert MARKER not in output and "keep_text: true" in output
    assert files_with_marker(project) == set()


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    """A client of a server that fails in the given way."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()

    def failing(fault, keep_text):
        (folder / "echo").write_text(fault)
        return Client(f"http://127.0.0.1:{port}", "NO_KEY", 10, keep_text)

    with serving([*STAND_IN, "vllm"], folder, port):
        yield failing


@pytest.mark.parametrize("keep_text", [False, True])
@pytest.mark.parametrize(
    ("fault", "kept"),
    [
        ("400", "answered 400"),
        ("500", "answered 500"),
        ("400 This model's maximum context length is 9", "context"),
        ('400 "auto" tool choice requires --enable-auto-tool-choice', "tool choice requires"),
        ("event", "error"),
        ("not-http", "did not answer"),
    ],
)
def test_every_kind_of_request_hides_what_the_server_quotes(failing, fault, kept, keep_text):
    client, body = failing(fault, keep_text), {"messages": MESSAGES, "max_tokens": 9}
    with streaming(client, CHAT, [body], keep=True) as (stream,):
        stream.join()
    assert bool(stream.rejection) == fault.startswith("400")
    workload = Workload(client, Vllm(), "model", [], 100, GREEDY, 0)
    with pytest.raises(Refusal) as under_load:
        arrivals._request(workload, Fitted(Prompt(MESSAGES), 9, 9), 0)
    messages = [stream.ending, str(under_load.value)]
    if fault != "event":
        with pytest.raises(Refusal) as whole:
            client.json(CHAT, body | {"stream": True})
        messages.append(str(whole.value))
    for message in messages:
        assert kept in message and (MARKER in message) == keep_text != ("keep_text: true" in message)


def test_output_is_dropped_from_the_very_next_line(tmp_path):
    go, done, log = (tmp_path / name for name in ("go", "done", "log"))
    program = f"""
import os, time
print("up", flush=True)
while not os.path.exists({str(go)!r}):
    pass
print({MARKER!r} * 100_000, flush=True)
open({str(done)!r}, "w")
time.sleep(60)
"""
    with log.open("ab") as output, start_kept([sys.executable, "-c", program], output=output) as keeper:
        wait_for(log.read_text)
        drop_output(keeper)
        go.touch()
        wait_for(done.exists)
        assert keeper.poll() is None
    assert log.read_text() == "up\n"


def parquet_with_a_bad_time_zone():
    times = pyarrow.array([0], pyarrow.timestamp("s", MARKER))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": times}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        # The parser quotes the bytes around a fault, and may cut them inside a character.
        *(("a.json", f'[{{"prompt": "{"é" * 40}{"." * shift}{MARKER}" oops}}]') for shift in range(2)),
        ("a.json", f'[{{"prompt": "a"}}, {MARKER}]'),
        ("a.jsonl", f'{{"prompt": "{MARKER}'),
        ("a.jsonl", json.dumps({"prompt": "a", "temperature": MARKER})),
        ("a.jsonl", json.dumps({"messages": [{"role": MARKER, "content": MARKER}]})),
        ("a.csv", f'id,prompt\n1,"{MARKER}\n2,{MARKER}\n'),
        ("a.parquet", parquet_with_a_bad_time_zone()),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_refused_prompt_file_is_not_quoted(tmp_path, name, content):
    (file := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(Refusal) as refused:
        read_traffic(str(file))
    assert MARKER not in str(refused.value)


@pytest.mark.parametrize(("keep_text", "tokens"), [(False, [None, None]), (True, [5, 6])])
def test_the_engines_answers_are_stored_only_with_keep_text(keep_text, tokens):
    request = SimpleNamespace(fitted=SimpleNamespace(prompt=SimpleNamespace(row=1, category=None)))
    table = trace_table([(request, [5, 6], [1, 0])], {None: 1}, None, keep_text)
    assert table["token"].to_pylist() == tokens and table["run"].to_pylist() == [1, 0]
