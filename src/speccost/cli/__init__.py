"""The speccost command: the workflow from any folder, and its helpers."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from speccost import __version__
from speccost.core.errors import Refusal
from speccost.core.streams import ignore_closed_pipes

# Each is a function in a module, which is imported only when it is needed.
COMMANDS = {"init": "init", "doctor": "doctor", "confirm": "run", "acceptance": "run"}
COMMANDS |= {"report": "report", "compare": "compare"}
RUN_OPTIONS = """options:
  --configfile FILE       the config; without it, speccost.yaml if that is there
  --config KEY=VALUE      single keys, over the file's
  -d, --directory FOLDER  where results/ and logs/ go
  -n                      check the inputs and say what would be measured
  -c, --cores N           for the jobs that run side by side (default: all)
  --profile FOLDER        for a cluster, such as profiles/slurm
  --verbose               keep all of Snakemake's own output

Every other option is Snakemake's: snakemake --help"""
HELP = f"""usage: speccost [TARGET ...] [OPTIONS]   measure what is missing, and print the answer
       speccost init [FILE]              write a commented config; --flavor for a server's
       speccost doctor                   say what this machine has, and what to do about what it lacks
       speccost confirm [OPTIONS]        run, then try the plan on prompts that the sweep did not use
       speccost acceptance [OPTIONS]     measure acceptance alone, by position and by category
       speccost report                   rebuild the tables, plan and report from the stored cells
       speccost compare A B              set two result folders side by side, or fail on a regression
       speccost --version

Each command has its own --help. A target is a rule's name, or a file under results/. Targets go first.

{RUN_OPTIONS}"""


def workflow_folder() -> Path:
    """Returns where the Snakefile is: in the package for a wheel, and at the root for a checkout."""
    package = Path(__file__).parents[1]
    return package / "_workflow" if (package / "_workflow").exists() else package.parents[1]


def with_default_subjects(given: Mapping[str, Any]) -> dict[str, Any]:
    """Snakemake's own merging of configs would let the default's keys leak into the user's."""
    has_subjects = any(str(key).strip().lower() == "subjects" for key in given)
    return dict(given) | (
        {} if has_subjects else yaml.safe_load((workflow_folder() / "config/config.yaml").read_bytes())
    )


def asks_for_help(arguments: list[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else None
    if first in COMMANDS:
        name, arguments = first, arguments[1:]
    elif first == "help" or asks_for_help(arguments):
        print(HELP)
        return 0
    elif first == "version" or "-v" in arguments or "--version" in arguments:
        print(f"speccost {__version__}")
        return 0
    else:
        name = "run"
    status: int = getattr(import_module(f"{__name__}.{COMMANDS.get(name, name)}"), name)(arguments)
    return status


def main() -> int:
    ignore_closed_pipes()
    try:
        return _dispatch(sys.argv[1:])
    except Refusal as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: {error}. Mend that and run again", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2
