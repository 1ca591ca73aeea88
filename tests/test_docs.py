"""The docs' examples run as they are written, and print what the docs show."""

import doctest
import re
import shutil
import subprocess

import pytest
from support.project import ROOT

GUIDES = [pytest.param(page, marks=pytest.mark.slow) for page in sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [*ROOT.glob("*.md"), ROOT / "config/README.md", *ROOT.glob("docs/**/*.md")]


@pytest.mark.parametrize("page", [ROOT / "README.md", *GUIDES], ids=lambda page: page.stem)
def test_a_pages_commands_print_what_it_shows(project, page):
    """A YAML block that opens with a file's name is saved as that file. In an output, `...` is any text."""
    shutil.copytree(ROOT / "tests/data/gb10", project / "tests/data/gb10")
    blocks = re.findall(r"```(?:yaml\n# (\S+\.yaml)|console)\n(.*?)```", page.read_text(), re.S)
    assert {bool(file) for file, _ in blocks} == {True, False}
    for file, text in blocks:
        if file:
            (project / file).write_text(text)
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
            line = f"{command.replace('scripts/run', 'speccost')} 2>&1"
            done = subprocess.run(
                line, shell=True, cwd=project.folder, env=project.env, capture_output=True, text=True
            )
            matches = doctest.OutputChecker().check_output(
                shown.replace("...\n", "..."), done.stdout, doctest.ELLIPSIS
            )
            assert matches and not done.returncode, f"{command}\n{done.stdout}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = [re.sub(r"[^\w -]", "", each.lower()) for each in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [each.replace(" ", "-") for each in headings], (file, anchor)
