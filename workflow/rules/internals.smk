# All that speccost reads of Snakemake beyond its public API. tests/test_snakemake.py holds the contract.
#
# A release that changes any of it costs only the quiet output. What was asked is then read from the command line,
# and Snakemake's own messages are shown.

import logging
import os
import sys
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from speccost.core.errors import EXPLAINED
from speccost.core.streams import ignore_closed_pipes

CHANGED = (AttributeError, ImportError, TypeError)


class Invocation(NamedTuple):
    """What was asked of this run. Snakemake knows it only once it calls the input functions."""

    targets: list[str]
    forces_targets: bool
    forces_all: bool
    rerun: list[str]
    is_dry: bool
    is_on_a_cluster: bool


class Setting(NamedTuple):
    """Where this copy of the workflow runs. That is known while the rules are read."""

    is_main_process: bool  # and not a job on a cluster's node
    snakefile: Path  # the outermost one
    config_files: list[Path]  # of which an earlier one wins


def command_line():
    from snakemake.cli import parse_args

    with redirect_stderr(StringIO()):
        return parse_args(sys.argv[1:])[1]


def setting_of(workflow):
    try:
        named = [*reversed(workflow.overwrite_configfiles), *reversed(workflow.configfiles)]
        files = list(dict.fromkeys(map(Path, named)))
        return Setting(workflow.is_main_process, Path(str(workflow.main_snakefile)), files)
    except CHANGED:
        given = command_line()
        started_in = Path(os.environ["PWD"] if given.directory else ".")  # Snakemake has left that folder
        files = [started_in / file for file in reversed(given.configfile or [])]
        return Setting(not given.target_jobs, started_in / (given.snakefile or "Snakefile"), files)


def invocation_of(workflow):
    try:
        asked = workflow.dag_settings
        flags = asked.forcetargets, asked.forceall, list(map(str, asked.forcerun))
        return Invocation(sorted(map(str, asked.targets)), *flags, workflow.dryrun, workflow.non_local_exec)
    except CHANGED:
        given = command_line()
        flags = given.force, given.forceall, list(map(str, given.forcerun or [])), given.dryrun
        is_submitted = given.executor not in (None, "local", "dryrun", "touch")
        return Invocation(sorted(map(str, given.targets)), *flags, is_submitted)


# Only the messages that are listed here are dropped, so that an error that nobody foresaw is shown. Snakemake's log
# under .snakemake/log keeps them all.
CHATTY_EVENTS = {
    "workflow_started",
    "resources_info",
    "run_info",
    "job_info",
    "job_started",
    "job_finished",
    "progress",
}
CHATTY_TEXTS = (
    "Assuming unrestricted shared filesystem",
    "Building DAG of jobs",
    "Using shell:",
    "Select jobs to execute",
    "Removing temporary output",
    "Would remove temporary output",
    "Removing output files of failed job",
    "Cannot restore",
    "Restored previous",
    "Reasons:",
    "This was a dry-run",
    "Shutting down, this might",
    "Exiting because a job execution failed",
    "WorkflowError:\nAt least one job did not complete",
    "Complete log(s):",
    "Elapsed time:",
)
# A job that exits with the first has said why, and with the others it was stopped by Ctrl-C.
NEEDS_NO_REPORT = (f"exit status {EXPLAINED}.", "exit status 130.", "<Signals.SIGINT: 2>.")


class Terse(logging.Filter):
    def __init__(self, workflow):
        super().__init__()
        self.workflow = workflow
        self.dropped_failures = []
        self.has_shown_failure = False

    def filter(self, record):
        with suppress(*CHANGED):
            return self.is_shown(record)
        return True

    def is_shown(self, record):
        event, text = str(getattr(record, "event", None)), str(record.msg).strip()
        # Snakemake picks the executor only after its first messages. A cluster's jobs write their lines to files.
        if self.workflow.executor_plugin and self.workflow.non_local_exec and not self.workflow.dryrun:
            return True
        if event == "job_error":
            is_dropped = record.shellcmd and any(record.shellcmd in each for each in self.dropped_failures)
            self.has_shown_failure |= not is_dropped
            return not is_dropped
        if text.startswith("RuleException:\nCalledProcessError") and text.endswith(NEEDS_NO_REPORT):
            self.dropped_failures.append(text)
            return False
        if getattr(record, "exception", None) in ("OSError", "PermissionError"):
            cause = text.splitlines()[-1].partition(": ")[2]
            print(f"error: {cause}. Mend that, or work elsewhere with --directory", file=sys.stderr)
            return False
        if "Target rules may not contain wildcards" in text and "acceptance" in sys.argv:
            print("error: the target for acceptance alone is acceptance_only", file=sys.stderr)
            return False
        return event not in CHATTY_EVENTS and not text.startswith(CHATTY_TEXTS)


def take_over_the_terminal(workflow, terse):
    """Jobs print their own progress and errors. -p or --verbose keeps everything."""
    with suppress(*CHANGED):
        from snakemake.logging import logger

        output = workflow.output_settings
        handlers = [each for each in logger.handlers if each.name == "DefaultStreamHandler"]
        ignore_closed_pipes()
        for handler in handlers:
            handler.setStream(sys.stdout if output.stdout else sys.stderr)
            if not (output.verbose or output.printshellcmds):
                handler.addFilter(terse)
