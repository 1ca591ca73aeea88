import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from snakemake.settings.enums import RerunTrigger

from speccost.errors import Refusal
from speccost.pipeline import Pipeline, with_default_subjects
from speccost.record import Key
from speccost.request import Request

HOME = Path(str(workflow.current_basedir)).parents[1]
ASKED = workflow.dag_settings
TARGETS = [os.path.relpath(target) for target in ASKED.targets] if ASKED else []


def refusing(action):
    """A user's mistake ends the run with its message, and no traceback."""
    try:
        return action()
    except Refusal as error:
        sys.exit(f"error: {error}")


def repeating_options():
    """Those of the user's options that a command which mends this run must repeat."""
    options, keep = [], False
    for word in sys.argv[1:]:
        if word.startswith("-"):
            keep = bool(
                re.match(r"--(config|directory|snakefile|(workflow-)?profile|executor|jobs)|-[Cdsej]", word)
            )
        if keep and word not in ASKED.targets:
            options.append(word)
    return options


def make_request():
    if not workflow.is_main_process or ASKED is None:
        return Request.inherited()
    rerun = [os.path.relpath(item) for item in ASKED.forcerun]
    cells = [target for target in TARGETS if "/cells/" in target]
    on_cluster = workflow.execution_settings is not None and workflow.non_local_exec
    return Request(
        program=[os.environ.get("SPECCOST_PROGRAM", "snakemake"), *["--cores", "1"] * (not on_cluster)],
        options=repeating_options(),
        only=cells + rerun if cells and cells == TARGETS else None,
        forced=None if ASKED.forceall or "measure" in rerun else rerun + cells * ASKED.forcetargets,
        since=time.time(),
        supervisor=None if on_cluster else os.getpid(),
        on_cluster=on_cluster,
    )


def make_pipeline():
    pipeline = Pipeline(with_default_subjects(config, HOME / "config/config.yaml"), make_request())
    pipeline.wanted()
    if workflow.is_main_process and ASKED is not None:
        pending = sum(len(pipeline.pending(sweep)) for sweep in pipeline.sweeps.values())
        replace(pipeline.request, pending=pending).export()
        if not pipeline.request.on_cluster and "gpu" not in workflow.global_resources:
            workflow.global_resources["gpu"] = pipeline.gpu_limit()
        # Each file says what settings made it. A changed command or list of inputs voids no measurement.
        ASKED.rerun_triggers = set(ASKED.rerun_triggers) & {RerunTrigger.MTIME, RerunTrigger.PARAMS}
        if set(TARGETS) <= {"all", "confirm"}:
            ASKED.forcerun = {*ASKED.forcerun, *pipeline.stale()}
        if workflow.dryrun:
            print(pipeline.estimate(), file=sys.stderr)
    return pipeline


PIPELINE = refusing(make_pipeline)
JOB = PIPELINE.job


wildcard_constraints:
    subject="|".join(map(re.escape, PIPELINE.sweeps)),
    cell=r"n[1-9]\d*_k(?:0|[1-9]\d*)_r[1-9]\d*",


def sweep_of(wildcards):
    return PIPELINE.sweeps[wildcards.subject]


def settings(name):
    """As a parameter, a digest makes a named target run again when its settings change."""
    return lambda wildcards: sweep_of(wildcards).digests[name]


def everything(wildcards):
    return PIPELINE.wanted()


def cells(wildcards):
    return PIPELINE.cells(sweep_of(wildcards))


def trace(wildcards):
    return PIPELINE.acceptance(sweep_of(wildcards))


def of_each_subject(*names):
    return lambda wildcards: [str(sweep.path(name)) for sweep in PIPELINE.complete for name in names]


def confirmations(wildcards):
    return of_each_subject("confirm")(wildcards) * ("confirm" in TARGETS)


def before_cell(wildcards):
    return ancient(PIPELINE.before_cell(sweep_of(wildcards), Key.of(wildcards.cell)))


def before_trace(wildcards):
    return ancient(PIPELINE.before_trace(sweep_of(wildcards)))


def shuffled(wildcards):
    return (1 << 28) - sweep_of(wildcards).rank(Key.of(wildcards.cell))


def gpus(wildcards):
    return PIPELINE.gpus(sweep_of(wildcards)) or 0


def takes_the_cpu(wildcards):
    return PIPELINE.gpus(sweep_of(wildcards)) == 0


def cores(wildcards):
    if PIPELINE.request.on_cluster:
        # A scheduler confines a job to these. The second is for the energy meter.
        return getattr(sweep_of(wildcards).subject, "threads", None) or 2
    # All of them for a CPU measurement, so that nothing is even started beside it.
    return workflow.cores if takes_the_cpu(wildcards) else 1


def exclusive(wildcards):
    return "--exclusive" if takes_the_cpu(wildcards) else ""
