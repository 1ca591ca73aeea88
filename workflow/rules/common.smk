# The glue between Snakemake and speccost.steps.pipeline, which knows nothing of it.
#
# Each result names what it was made from, and that decides what is stale, whatever the modification times say
# and even when .snakemake is gone. Snakemake is told through the request file, which every run writes anew and
# every job reads: it is an ordinary input of a stale file, and an ancient one of a current file.

import os
import re
import shlex
import sys
import time
from functools import cache, partial
from pathlib import Path

from snakemake.utils import update_config

from speccost.cli import with_default_subjects
from speccost.config.default_file import find_default_file
from speccost.config.reading import as_typed, read_config
from speccost.core.errors import Refusal
from speccost.measuring.folder import claim_folder
from speccost.steps.acceptance_only import AcceptanceOnly
from speccost.steps.pipeline import Pipeline, Targets
from speccost.steps.request import REQUEST, Request
from speccost.steps.stages import ACCEPTANCE, REPORT, STAGES, Summary, Task
from speccost.timing.watchdog import STACK_VARIABLE

SETTING, TERSE = setting_of(workflow), Terse(workflow)
# As a module, it leaves the terminal and the choice of a config to its parent.
IS_WHOLE_WORKFLOW = (SETTING.snakefile.resolve().parent / "workflow/rules/stages.smk").exists()
REPEATED_OPTIONS = r"--(config|directory|snakefile|(workflow-)?profile|executor|jobs)|-[Cdsej]"

if IS_WHOLE_WORKFLOW and SETTING.is_main_process:
    take_over_the_terminal(workflow, TERSE)


def refusing(action):
    """A user's mistake ends the run with its message, and no traceback."""
    try:
        return action()
    except Refusal as error:
        sys.exit(f"error: {error}")


DEFAULT_FILE = find_default_file(Path.cwd()) if IS_WHOLE_WORKFLOW and not SETTING.config_files else None


def given_config():
    if not DEFAULT_FILE:
        return as_typed(config, SETTING.config_files)
    given = dict(read_config(DEFAULT_FILE))
    update_config(given, config)  # --config wins
    return given


PIPELINE = refusing(lambda: Pipeline(with_default_subjects(given_config())))
ALONE = AcceptanceOnly(PIPELINE.studies.values())
# By their folders under results/.
STUDIES, SWEEPS = PIPELINE.studies | ALONE.studies, PIPELINE.sweeps | ALONE.sweeps


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


wildcard_constraints:
    subject=one_of(STUDIES),
    # A subject with no list of drafters or contexts is its own only variant.
    variant=one_of(SWEEPS),
    cell=r"n[1-9]\d*_k(?:0|[1-9]\d*)_r[1-9]\d*",
    block=r"[1-9]\d*",


@cache
def invocation():
    return invocation_of(workflow)


def repeated_options():
    """Returns those of the user's options that a command which mends this run must repeat."""
    options, keep = [], False
    # The speccost command supplies the first argument itself.
    for word in sys.argv[1 + ("SPECCOST_PROGRAM" in os.environ) :]:
        if word.startswith("-"):
            keep = re.match(REPEATED_OPTIONS, word)
        if keep and word not in invocation().targets:
            options.append(word)
    return options


def asked(of_acceptance_only):
    """Returns what the command line asks of acceptance alone, or else of the full run."""
    given = invocation()
    targets, rerun = ({os.path.relpath(item) for item in items} for items in (given.targets, given.rerun))
    if of_acceptance_only:  # Snakemake also makes a target of what it is told to run again
        targets |= set(filter(ALONE.owns, rerun))
    is_default = not (targets or of_acceptance_only)
    targets = {target for target in targets if ALONE.owns(target) == of_acceptance_only}
    needs_no_table = all(re.search(r"/(cells/.*|sweep|acceptance)\.parquet$", target) for target in targets)
    is_forced = of_acceptance_only and (given.forces_targets or any(map(ALONE.owns, rerun)))
    return Targets(
        only=targets if needs_no_table and not is_default else None,
        forced=rerun | targets if given.forces_targets else rerun,
        all_cells_again=given.forces_all or any(re.fullmatch(r"(\w*_)?measure", rule) for rule in rerun),
        traces_again=given.forces_all
        or is_forced
        or any(re.fullmatch(r"(\w*_)?acceptance", rule) for rule in rerun),
    )


def survey():
    on_cluster, program = invocation().is_on_a_cluster, os.environ.get("SPECCOST_PROGRAM", "snakemake")
    request = Request(
        program=[program] if on_cluster else [program, "--cores", "1"],
        options=repeated_options(),
        targets=invocation().targets,
        since=time.time(),
        supervisor=None if on_cluster else os.getpid(),
        on_cluster=on_cluster,
        only_imports=not any(sweep.kind.is_live for sweep in PIPELINE.sweeps.values()),
    )
    try:
        claim_folder()
        is_alone = True
    except Refusal:
        # A dry run may look on while another run works, but must leave that one's request alone.
        if not (invocation().is_dry and REQUEST.exists()):
            raise
        is_alone = False
    is_whole_run = IS_WHOLE_WORKFLOW and not invocation().is_dry and not invocation().targets
    full, alone = asked(of_acceptance_only=False), asked(of_acceptance_only=True)
    PIPELINE.survey(request, full, workflow.cores if is_whole_run and not on_cluster else 0)
    if not alone.is_empty:
        PIPELINE.stale |= ALONE.survey(request, alone)
    if is_alone:
        request.write()
    if invocation().is_dry and not full.is_empty:
        print(PIPELINE.estimate())
    if invocation().is_dry and not alone.is_empty:
        print(ALONE.estimate(request))


@cache
def pipeline():
    """For input functions. Snakemake does not say what was asked of it until it calls them."""
    if SETTING.is_main_process:
        refusing(survey)
    else:  # a cluster's node works out its job's inputs anew
        PIPELINE.request = Request.read()
    return PIPELINE


def tidy(has_failed=False):
    # A run that failed at acceptance alone has no recommendation to show.
    PIPELINE.tidy(has_failed and not asked(of_acceptance_only=False).is_empty)
    ALONE.tidy(has_failed)


def after_failure():
    tidy(has_failed=True)
    if TERSE.has_shown_failure:
        again = PIPELINE.request.again
        print(
            f"error: a job failed or was killed, as above. Finished work is kept. Run again: {again}",
            file=sys.stderr,
        )


def python(wildcards):
    # -P: a file in the user's folder must not stand in for a library.
    return shlex.join([sys.executable, "-P"])


def request_if(is_stale):
    return str(REQUEST) if is_stale else ancient(str(REQUEST))


def request_for(output):
    return lambda wildcards: request_if(Path(output.format(**wildcards)) in pipeline().stale)


@cache
def tasks_by_place(stage):
    owners = [owner for study in PIPELINE.studies.values() for owner in stage.owners(study)]
    return {str(owner.folder.relative_to("results")): Task(stage, owner) for owner in owners}


def task_inputs(task):
    return [request_if(task.outputs[0] in pipeline().stale), *map(str, task.inputs)]


def inputs_of(stage, wildcards):
    return task_inputs(tasks_by_place(stage)[wildcards.place])


def report_inputs(wildcards):
    return task_inputs(Task(REPORT, Summary(pipeline().complete)))


def everything(wildcards):
    return [str(REQUEST), *map(str, pipeline().wanted)]


def acceptance_files(wildcards):
    pipeline()
    return [str(REQUEST), *map(str, ALONE.wanted)]


def study_of(wildcards):
    return STUDIES[wildcards.subject]


def paths(owners, name):
    return [str(owner.path(name)) for owner in owners]


def in_block(wildcards):
    work, block = pipeline().request.work_of, int(wildcards.block)
    return [sweep for sweep in study_of(wildcards).sweeps if any(work(sweep).blocks[block - 1 : block])]


def sweeps_of_block(wildcards):
    return paths(in_block(wildcards), "sweep")


def acceptance_of_block(wildcards):
    """Acceptance says which cells the answer hangs on. Only a pruned search cannot do without it."""
    sweeps, work = in_block(wildcards), pipeline().request.work_of
    traces = [str(path) for sweep in sweeps if sweep.is_pruned for path in PIPELINE.trace(sweep)]
    is_wanted = any(work(sweep).traces and sweep.settings.measure.extra_seconds != 0 for sweep in sweeps)
    return traces + [f"results/{wildcards.subject}/unfinished/acceptance.json"] * is_wanted


def sweeps_to_trace(wildcards):
    return paths(
        (each for each in study_of(wildcards).sweeps if pipeline().request.work_of(each).traces), "sweep"
    )


def job_of_trace(wildcards):
    sweep = SWEEPS[wildcards.variant]
    is_measured = pipeline().request.work_of(sweep).traces
    return str(sweep.history.parent / "unfinished/acceptance.json") if is_measured else []


def block_of_cell(wildcards):
    sweep = SWEEPS[wildcards.variant]
    block = pipeline().blocks.get(sweep.path(f"cells/{wildcards.cell}"))
    return f"results/{sweep.kind.subject.name}/unfinished/block{block}.json" if block else []


def confirmations(wildcards):
    is_asked = any(target.endswith("confirm") for target in invocation().targets)
    return paths(pipeline().complete, "confirm") if is_asked else []


def is_on_cluster():
    return not SETTING.is_main_process or invocation().is_on_a_cluster


def needed_gpus(wildcards):
    sweeps = study_of(wildcards).sweeps
    return PIPELINE.gpus(sweeps[0], is_on_cluster()) if sweeps else None


def gpus(wildcards):
    return needed_gpus(wildcards) or 0


def takes_the_cpu(wildcards):
    return needed_gpus(wildcards) == 0


def cores(wildcards):
    if is_on_cluster():
        # A scheduler confines a job to these. The second is for the energy meter.
        return getattr(study_of(wildcards).kinds[0].subject, "threads", None) or 2
    # All of them for a CPU measurement, so that nothing is even started beside it.
    return workflow.cores if takes_the_cpu(wildcards) else 1


def exclusive(wildcards):
    return "--exclusive" if takes_the_cpu(wildcards) else ""


def sharing(wildcards):
    return "excl" if takes_the_cpu(wildcards) else "shared"


def step(name, *options):
    """Returns a rule's command."""
    command = " ".join([STEPS, name, *options])
    if GPUS in options:  # it holds a device, and a watchdog may end it
        stack = "{log:q}.stack"
        command = f"({STACK_VARIABLE}={stack} {command} || {STEPS}.ended $? {name} {stack})"
    return f"{command} {TO_LOG}"


SUBJECT, VARIANT = "results/{wildcards.subject:q}", "results/{wildcards.variant:q}"
GPUS = "--gpus {resources.gpu}"
STEPS = "{params.python} -m speccost.steps"
# -p: a reader that goes away must not end the job.
TO_LOG = "2>&1 | tee -p {log:q}"
PUT_IN_PLACE = " ".join([f"{STEPS}.record", "{wildcards.variant:q} {output:q} {input:q}", TO_LOG])
