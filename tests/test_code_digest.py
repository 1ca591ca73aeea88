"""Stored cells outlive an edit to the engine's comments, and no edit to its code."""

import ast
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import speccost
from speccost.engine import source_digest
from speccost.engine.code import code_digest

PACKAGE = Path(speccost.__file__).parent
# What Python 3.11, 3.12 and 3.13 parse or dump differently.
SAMPLE = """
class Box:
    def show(self, size: int = 0, *, name=None) -> str:
        return f"{name!r:>{size}} and " f"{size:{name}.{size}f}{size:}" u"é" + f"" + str({**{}, None: b""})
"""


@pytest.fixture
def package(tmp_path):
    return Path(
        shutil.copytree(PACKAGE, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("__pycache__"))
    )


def test_new_comments_docstrings_and_layout_throughout_the_engine_leave_the_digest(package):
    for file in (package / "engine").rglob("*.py"):
        text = re.sub(r'""".*?"""', '"""Other words."""', file.read_text(), count=1, flags=re.DOTALL)
        file.write_text(f"# A new comment.\n{ast.unparse(ast.parse(text))}")
    for file in (package / "engine").rglob("*.cu*"):
        text = re.sub(r"//.*", '/* It\'s "other" words. */', file.read_text())
        file.write_text("// A new comment.\n" + text.replace("    ", "\t").replace(") {", ")\n{"))
    assert source_digest(package) == source_digest()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("engine/model.py", "PREFILL_ROWS = 256", "PREFILL_ROWS = 128"),
        ("engine/cuda/attention.cu", "<= sees[h]", "< sees[h]"),
        ("engine/cuda/device.cuh", "prefetch.global.L2", "prefetch.global.L1"),
        ("subjects/engine/prefill.py", "map(median,", "map(min,"),
        ("subjects/engine/sequences.py", "OWN_TOKENS = 96", "OWN_TOKENS = 95"),
    ],
)
def test_an_edit_to_the_code_changes_the_digest(package, name, old, new):
    (package / name).write_text((package / name).read_text().replace(old, new))
    assert source_digest(package) != source_digest()


@pytest.mark.parametrize(
    ("suffix", "one", "other", "is_same"),
    [
        (".py", "def f():\n  pass", 'def f():\n    """Do nothing."""', True),
        (".py", "x = ('a' 'b', 1_0,)", 'x = "ab", 10', True),
        (".py", "x = '# a'", "x = '# b'", False),
        (".py", "x = 1", "x = 1.0", False),
        (".py", "x = 0", "x = None", False),
        (".py", "x = a[1:]", "x = a[:1]", False),
        (".py", "if a:\n  b()\n  c()", "if a:\n  b()\nc()", False),
        (".py", "if a:\n  pass\nelse:\n  b()", "if a:\n  b()", False),
        (".cu", "#define A 1 // one\n\nint a=A;", "#define A \\\n 1\nint a = /* it */ A;", True),
        (".cu", 'asm("a // b");', 'asm("a // c");', False),
        (".cu", 'asm("a b");', 'asm("a  b");', False),
        (".cu", "c = '\"'; // a\nd = 1; e = '\"';", "c = '\"'; // b\nd = 1; e = '\"';", True),
        (".cu", "a = b - --c;", "a = b-- - c;", False),
        (".cu", "unsigned a;", "unsigneda;", False),
        (".cu", "#define A 1\n+ 2", "#define A 1 + 2\n", False),
        (".cu", "#define A(b) b", "#define A (b) b", False),
        (".cu", "// a\nb();", "// a \\\nb();", False),
    ],
)
def test_only_what_could_change_the_program_counts(suffix, one, other, is_same):
    assert (code_digest(one, suffix) == code_digest(other, suffix)) == is_same


def test_the_digest_of_a_sample_is_the_same_on_whichever_python_runs_this():
    assert code_digest(SAMPLE, ".py") == "78523efc202d9671"


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_other_versions_of_python_agree(version):
    """The digest needs only the standard library, so a bare interpreter will do."""
    found = [shutil.which(f"python{version}"), *Path.home().glob(f".pyenv/versions/{version}.*/bin/python")]
    working = (
        each for each in found if each and not subprocess.run([each, "-V"], capture_output=True).returncode
    )
    if not (python := next(working, None)):
        pytest.skip(f"no Python {version}")
    script = (
        "import sys; from speccost.engine import *; print(source_digest(), code_digest(sys.argv[1], '.py'))"
    )
    said = subprocess.check_output([python, "-B", "-c", script, SAMPLE], cwd=PACKAGE.parent, text=True)
    assert said.split() == [source_digest(), code_digest(SAMPLE, ".py")]
