"""Runs one step: python -m speccost.steps STEP FOLDER"""

import argparse
import faulthandler
import os
import shlex
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

import psutil

from speccost.core.errors import Refusal, fail
from speccost.core.streams import ignore_closed_pipes
from speccost.devices.locks import hold_cpu
from speccost.steps.request import Request

ON_A_DEVICE = ("measure", "acceptance", "confirm")
MODULES = {"confirm": "confirm", "show": "report", "show_acceptance": "acceptance"}


def _follow(supervisor: int) -> None:
    """Dies with the workflow, so that no orphan holds a device or writes a record behind the next run."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(supervisor)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def _run(given: argparse.Namespace, request: Request, sharing: ExitStack) -> None:
    from speccost.measuring.acceptance_only import acceptance_studies
    from speccost.measuring.study import studies_of
    from speccost.steps import build, job, stages
    from speccost.subjects.config import parse_config

    studies = studies_of(parse_config(request.config).kinds())
    study = next((each for each in studies if given.folder.is_relative_to(each.folder)), studies[0])
    alone = [each for each in acceptance_studies(study) if given.folder.is_relative_to(each.folder)]
    study = alone[0] if alone else study
    module = import_module(f"speccost.steps.{MODULES.get(given.step, 'measuring')}")
    # Polars installs a handler under which Ctrl-C does not end a wait on a socket or a lock.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if given.step in ON_A_DEVICE:
        sharing.close()  # these lease their own device
        getattr(module, given.step)(job.Job(request, study, given.block, given.gpus))
    elif given.step == "sweep":
        module.list_cells(next(each for each in study.sweeps if each.folder == given.folder), request)
    elif given.step.startswith("show"):
        getattr(module, given.step)(studies, request)
    elif alone:
        build.execute(stages.Task(stages.ACCEPTANCE, study), request)
    else:
        tasks = stages.all_tasks([study], stages.Summary.of(studies, request.complete))
        build.execute(
            next(
                each for each in tasks if (each.stage.name, each.owner.folder) == (given.step, given.folder)
            ),
            request,
        )


def main() -> None:
    faulthandler.enable()
    ignore_closed_pipes()
    parser = argparse.ArgumentParser()
    parser.add_argument("step")
    parser.add_argument("folder", type=Path)
    for name in ("--block", "--gpus"):
        parser.add_argument(name, type=int, default=0)
    given, request = parser.parse_args(), Request.read()
    if request.supervisor:
        threading.Thread(target=_follow, args=[request.supervisor], daemon=True).start()
    with ExitStack() as sharing:
        if not request.only_imports:  # even the imports would disturb another folder's CPU measurement
            sharing.enter_context(hold_cpu(alone=False))
        try:
            _run(given, request, sharing)
        except Refusal as error:
            has_command = f": {shlex.join(request.program)}" in str(error)
            fail(error if has_command else f"{error}\nMend that and run again: {request.again}")
        except OSError as error:
            fail(f"{given.step} failed: {error}. Mend that and run again: {request.again}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
