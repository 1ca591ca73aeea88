"""speccost [TARGET ...] [OPTIONS]: Snakemake on the shipped workflow, through its command line alone."""

import difflib
import io
import os
import re
import runpy
import sys
from argparse import ArgumentError, ArgumentParser
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from speccost.cli import COMMANDS, RUN_OPTIONS, asks_for_help, workflow_folder
from speccost.config.default_file import find_default_file
from speccost.config.reading import read_config
from speccost.core.errors import Refusal
from speccost.devices.cpu import usable_cores
from speccost.measuring.folder import claim_folder
from speccost.measuring.study import studies_of
from speccost.steps.build import build
from speccost.steps.request import Request
from speccost.subjects.config import parse_config

# The other rules make one subject's file, and cannot be targets.
WHOLE_RULES = ("all", "acceptance_only", "confirm", "report")
CONFIRM_HELP = f"""usage: speccost confirm [OPTIONS]

Measures what is missing, then sets the recommendation against no speculation, on prompts that the sweep did not use.

{RUN_OPTIONS}"""
ACCEPTANCE_HELP = f"""usage: speccost acceptance [OPTIONS]

Measures each drafter's acceptance, by depth, by position and by category. It times nothing and keeps no prompts back.
What is stored is not measured again, unless you pass -f. `speccost compare` sets two such runs side by side.

{RUN_OPTIONS}"""


class _Quieter(io.TextIOWrapper):
    """Standard error without Snakemake's line on the shipped profile, or its pages of usage before an error."""

    is_dropping = False

    def write(self, text: str) -> int:
        self.is_dropping = text.startswith(("Using workflow specific", "usage: ")) or (
            self.is_dropping and text == "\n"
        )
        return len(text) if self.is_dropping else super().write(text)


def _check_target(word: str) -> None:
    """Every file that a rule makes is in a folder, so a bare word that names no rule is a mistake."""
    if word.endswith((".yaml", ".yml")) and not word.startswith("results/"):
        raise Refusal(f"{word} is no command or target. To use it as the config: --configfile {word}")
    if "/" not in word and word not in WHOLE_RULES:
        nearest = difflib.get_close_matches(word.lower(), {*COMMANDS, *WHOLE_RULES}, n=1)
        hint = f"Did you mean `speccost {nearest[0]}`?" if nearest else "`speccost` alone runs the pipeline."
        raise Refusal(f"there is no command or rule {word!r}. {hint} The commands are {', '.join(COMMANDS)}")


def _run(words: list[str]) -> int:
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--configfile", "--configfiles", type=Path, nargs="+", default=[])
    parser.add_argument("-d", "--directory", type=Path, default=Path())
    parser.add_argument("-c", "--cores", nargs="?")
    options, others = parser.parse_known_args(words)
    for target in takewhile(lambda word: not word.startswith("-"), words):
        _check_target(target)
    if not options.configfile and (default := find_default_file(options.directory)):
        options.configfile, words = [default], [*words, "--configfile", str(default)]
    if missing := [file for file in options.configfile if not file.exists()]:
        raise Refusal(f"there is no config file {missing[0]}. Commands and targets go before --configfile")
    # Snakemake would meet a date such as 2024-13-01 with a traceback. A pipe cannot be read twice.
    configs = [read_config(file) for file in options.configfile if file.is_file()]
    try:
        options.directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot make the folder {options.directory}: {error.strerror}") from None
    studies = []
    with suppress(Refusal):  # the workflow says what is wrong, unless its default subjects mend that
        if not others and len(configs) == len(options.configfile) == 1:
            studies = studies_of(parse_config(configs[0]).kinds())
    if studies and not any(study.sweeps for study in studies):  # predictions alone need no Snakemake
        os.chdir(options.directory)
        claim_folder()
        cores = options.cores or "all"
        return (
            0
            if build(studies, Request(options=words), int(cores) if cores.isdigit() else usable_cores())
            else 1
        )
    return _snakemake(words)


def _snakemake(arguments: list[str]) -> int:
    home = workflow_folder()
    # The shipped profiles go by their names from any folder.
    words = [
        str(home / word) if word.startswith("profiles/") and not Path(word).exists() else word
        for word in arguments
    ]
    if not any(re.match(r"--(cores|jobs|profile|executor)|-[cje]", word) for word in words):
        words.insert(0, "--cores=all")
    os.environ.setdefault("SPECCOST_PROGRAM", "speccost")
    # The workflow reads from there which options a command that mends the run must repeat.
    sys.argv[1:] = [f"--snakefile={home / 'Snakefile'}", *words]
    if "--verbose" not in words:
        sys.stderr = _Quieter(sys.stderr.detach(), line_buffering=True)  # type: ignore[union-attr]
    runpy.run_module("snakemake", run_name="__main__")  # which exits with its status
    return 0


def run(arguments: list[str]) -> int:
    try:
        return _run(arguments)
    except (Refusal, ArgumentError) as error:
        sys.exit(f"error: {error}")  # with the status of the workflow's own refusals


def confirm(arguments: list[str]) -> int:
    if asks_for_help(arguments):
        print(CONFIRM_HELP)
        return 0
    return run(["confirm", *arguments])


def acceptance(arguments: list[str]) -> int:
    if asks_for_help(arguments):
        print(ACCEPTANCE_HELP)
        return 0
    return run(["acceptance_only", *arguments])
