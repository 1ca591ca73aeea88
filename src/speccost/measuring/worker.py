"""The process that holds a started subject and visits cell after cell.

Its job talks to it over a socket pair, which has no address, so nothing else can reach it. A keeper ends it,
and all that it started, however the job ends. It writes no results.
"""

import faulthandler
import os
import secrets
import subprocess
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from speccost.core.children import start_kept
from speccost.core.errors import Disturbed, Infeasible, OutOfMemory, Refusal, Vacuous
from speccost.core.provenance import here_and_now
from speccost.core.record import Key, Result, Samples, Visit
from speccost.devices.device import Lease
from speccost.subjects.kind import Bench, CellKind, ProcessStart
from speccost.timing.watchdog import STACK_VARIABLE, explain_timeout

EXIT_S = 1  # for the user's exit handlers


@dataclass
class Reply:
    failure: str | None = None  # to follow "cell n=1 k=2 "
    setup: dict[str, Any] = field(default_factory=dict)
    visit: Visit | None = None
    samples: Samples = field(default_factory=Samples)
    is_out_of_memory: bool = False
    is_disturbed: bool = False  # the failure may not happen again, and the process lives on
    is_of_start: bool = False  # the failure is, and so is every cell's in it
    is_spent: bool = False


def explain(error: BaseException) -> str:
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", []))
    if isinstance(error, Refusal):
        return f"{'is vacuous' if isinstance(error, Vacuous) else 'was refused'}: {error}{notes}"
    # A crash in the user's own code is shown from there on. Ours is shown whole.
    frames, package = traceback.extract_tb(error.__traceback__), str(Path(__file__).parents[1])
    theirs = [
        frame
        for frame in frames
        if not frame.filename.startswith((package, "<")) and "contextlib" not in frame.filename
    ]
    where = "".join(traceback.format_list(theirs or frames))
    return f"crashed: {type(error).__name__}: {error}{notes}\n{where}".rstrip()


def _visit(bench: Bench, key: Key, context: int | None) -> Reply:
    reply = Reply()
    try:
        reply.visit, reply.samples = bench.visit(key.n, key.k, context or 0)
    except Disturbed as error:
        return Reply(str(error), is_disturbed=True, is_spent=bench.is_spent())
    except Infeasible as error:
        reply.visit = Visit(result=Result(status="infeasible", reason=str(error)))
        reply.is_out_of_memory = isinstance(error, OutOfMemory)
    reply.visit.run = reply.visit.run | bench.run | here_and_now()
    reply.setup, reply.is_spent = bench.setup, reply.is_out_of_memory or bench.is_spent()
    return reply


def serve(descriptor: int) -> None:
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    job = Connection(descriptor)
    kind, start, lease, logs, stack = job.recv()
    os.environ[STACK_VARIABLE] = str(stack)
    try:
        with kind.open(start, lease, logs) as bench:
            job.send(Reply(setup=bench.setup))
            while asked := job.recv():
                job.send(_visit(bench, *asked))
        last = Reply()
    except (Exception, SystemExit) as error:
        last = Reply(explain(error))
    with suppress(OSError):
        job.send(last)


class Worker:
    """The job's handle on the measuring process. After a lasting failure, only `close` is left."""

    def __init__(self, kind: CellKind[Any], start: ProcessStart, lease: Lease, logs: Path) -> None:
        self._name, self.visits = secrets.token_hex(4), 0
        self._connection, theirs = Pipe()
        with theirs:
            # -P: a file in the user's folder must not stand in for a library.
            command = [sys.executable, "-Pu", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            self._keeper = start_kept(command, lease.locks, theirs.fileno())
        self._stack = logs.absolute() / f"{self._name}.stack"
        self._opening = kind, start, replace(lease, locks=()), logs.absolute(), self._stack

    def _ask(self, message: object) -> Reply:
        try:
            self._connection.send(message)
            reply: Reply = self._connection.recv()
        except (EOFError, OSError):
            status = self._keeper.wait()
            if timeout := explain_timeout(self._stack):
                return Reply(timeout)
            how = f"by signal {status - 128}" if status > 128 else f"with status {status}"
            return Reply(f"crashed: its process ended {how}. What it printed is in the measure job's log")
        return reply

    def open(self) -> Reply:
        return self._ask(self._opening)

    def visit(self, key: Key, context: int | None) -> Reply:
        self.visits += 1
        reply = self._ask((key, context))
        if reply.visit:
            reply.visit.process = self._name
        return reply

    def finish(self) -> None:
        """Lets it stop its server and exit by itself."""
        self._ask(None)
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(EXIT_S)

    def close(self) -> None:
        with self._keeper:
            self._connection.close()
        self._stack.unlink(missing_ok=True)
