"""speccost report: the tables, the plan and the report again, from the stored cells alone."""

import argparse
import os
from contextlib import chdir
from pathlib import Path

from speccost.cli import with_default_subjects
from speccost.config.default_file import DEFAULT_FILE, find_default_file
from speccost.config.reading import read_config
from speccost.core.errors import Refusal
from speccost.measuring.folder import claim_folder
from speccost.measuring.stored import stored_config, stored_study
from speccost.measuring.study import studies_of
from speccost.steps.build import build
from speccost.steps.request import Request
from speccost.subjects.config import parse_config
from speccost.subjects.kind import RESULTS


def report(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("speccost report", description=__doc__)
    parser.add_argument(
        "--configfile",
        type=Path,
        help=f"without it, {DEFAULT_FILE}, or else each subject's own from its last run",
    )
    parser.add_argument("-d", "--directory", type=Path, default=Path(), help="the folder that holds results/")
    options = parser.parse_args(arguments)
    if not options.configfile and (file := find_default_file(options.directory)):
        options.configfile, arguments = file, [*arguments, "--configfile", str(file)]
    given = [with_default_subjects(read_config(options.configfile))] if options.configfile else []
    with chdir(options.directory if options.directory.is_dir() else "."):  # a server's --config file is read
        configs = list(map(parse_config, given))
    has_predictions = any(each.kind == "prediction" for config in configs for each in config.subjects)
    if not (options.directory / ("" if has_predictions else RESULTS)).is_dir():
        raise Refusal(f"there is no {RESULTS}/ in {options.directory.absolute()}")
    os.chdir(options.directory)
    claim_folder()
    folders = sorted(path for path in RESULTS.iterdir() if path.is_dir() and path.name[0].isalnum())
    configs = configs or [parse_config(config) for config in map(stored_config, folders) if config]
    studies = []
    for asked in studies_of(kind for config in configs for kind in config.kinds()):
        if study := stored_study(asked) if asked.sweeps else asked:
            studies.append(study)
        else:
            print(f"{asked.name}: no batch size has all its cells stored, so there is no table.")
    if not studies:
        raise Refusal(f"{RESULTS.absolute()} holds no cells to report on")
    return 0 if build(studies, Request(options=arguments)) else 1
