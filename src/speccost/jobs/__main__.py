"""python -m speccost.jobs CONFIG_JSON STAGE [SUBJECT [GPUS [CELL]]]"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress
from importlib import import_module

import psutil

from speccost.devices.locks import hold_cpu
from speccost.errors import Refusal
from speccost.pipeline import Pipeline
from speccost.request import Request

# Stages of the first module lease their own device.
MODULES = {
    "measuring": ("measure", "acceptance", "confirm"),
    "tables": ("sweep", "validate", "cost_table", "distributions", "phases"),
    "answers": ("plan", "backends", "report", "show"),
}


def _follow(supervisor: int) -> None:
    """Die with the workflow, so that no orphan holds a device or writes a record behind the next run."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(supervisor)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def main(settings: str, stage: str, subject: str | None = None, *arguments: str) -> int:
    request = Request.inherited()
    if request.supervisor:
        threading.Thread(target=_follow, args=[request.supervisor], daemon=True).start()
    module = next(name for name, stages in MODULES.items() if stage in stages)
    try:
        with nullcontext() if module == "measuring" else hold_cpu(alone=False):
            pipeline = Pipeline(json.loads(settings), request)
            job = getattr(import_module(f"speccost.jobs.{module}"), stage)
            job(pipeline.sweeps[subject], request, *arguments) if subject else job(pipeline)
    except Refusal as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(
            f"error: {stage} failed: {error}. Mend that and run again: {request.command()}", file=sys.stderr
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
