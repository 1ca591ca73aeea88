"""The contract with Snakemake's internals, all of which workflow/rules/internals.smk reads."""

import json
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.project import ROOT

INTERNALS = ROOT / "workflow/rules/internals.smk"
PROBE = f"""
include: "{INTERNALS}"
import json, types

def both(read):
    return [list(read(each)) for each in (workflow, types.SimpleNamespace())]

SETTINGS = both(setting_of)
take_over_the_terminal(workflow, Terse(workflow))

def probe(wildcards):
    print(json.dumps([SETTINGS, both(invocation_of)], default=lambda path: str(Path(path).resolve())))
    return []

rule first:
    input: probe
    shell: "true"

rule second:
    shell: "true"
"""


@pytest.mark.parametrize(
    ("words", "asked"),
    [
        (["first", "-nf", "-R", "second"], [["first"], True, False, ["second"], True, False]),
        (["-F"], [[], False, True, [], False, False]),
    ],
)
def test_the_internals_and_the_command_line_say_the_same(tmp_path, words, asked):
    (tmp_path / "Snakefile").write_text(PROBE)
    files = [tmp_path / name for name in ("a.yaml", "b.yaml")]
    for file in files:
        file.write_text("a: 1")
    command = [
        sys.executable,
        "-m",
        "snakemake",
        *words,
        "-c1",
        "-s",
        tmp_path / "Snakefile",
        "--configfile",
        *files,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    settings, invocations = json.loads(done.stdout.splitlines()[0])
    assert settings == [[True, str(tmp_path / "Snakefile"), list(map(str, files[::-1]))]] * 2
    assert invocations == [asked] * 2
    assert not done.stderr and len(set(done.stdout.splitlines())) == 1


def test_a_release_that_changes_them_costs_only_the_quiet_output():
    internals, changed = runpy.run_path(str(INTERNALS)), SimpleNamespace()
    internals["take_over_the_terminal"](changed, terse := internals["Terse"](changed))
    assert terse.filter(SimpleNamespace(msg="Building DAG of jobs"))


def test_nothing_else_reads_them():
    files = [ROOT / "Snakefile", *ROOT.glob("workflow/**/*.smk"), *ROOT.glob("src/**/*.py")]
    text = "".join(file.read_text() for file in files if file != INTERNALS)
    assert set(re.findall(r"\bworkflow\.([a-z_]+)", text)) <= {"cores", "global_resources"}
    assert set(re.findall(r"(?m)^\s*(?:from|import) (snakemake[\w.]*)", text)) == {"snakemake.utils"}
