"""What one invocation of the workflow asked for and has to do. Jobs read it from a file."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from speccost.core.files import write_text

if TYPE_CHECKING:  # a job reads the request before it may import anything heavy
    from speccost.core.record import Key
    from speccost.measuring.sweep import Sweep

REQUEST = Path(".snakemake/speccost/request.json")
Outcomes = dict[str, dict[str, str]]  # by the file's name: {"record": path} or {"failure": message}


@dataclass
class Pending:
    """What one sweep has to do. Cells go by their names."""

    generation: int = 0
    blocks: list[list[str]] = field(default_factory=list)  # to measure, in each of its subject's jobs
    forced: list[str] = field(default_factory=list)
    outcomes: Outcomes = field(default_factory=dict)  # of the cells, and the trace, that need no measuring
    traces: list[int] = field(default_factory=list)  # the depths at which to measure acceptance
    needs_subject: bool = False  # its device, models and files


@dataclass
class Request:
    config: dict[str, Any] = field(default_factory=dict)
    program: list[str] = field(default_factory=lambda: ["speccost"])
    options: list[str] = field(default_factory=list)  # those that pick the config and the folder
    targets: list[str] = field(default_factory=list)
    since: float = 0
    supervisor: int | None = None  # the process that local jobs must not outlive
    on_cluster: bool = False
    only_imports: bool = False  # no subject is live, so no job waits for a measurement
    complete: list[str] = field(default_factory=list)  # the subjects that this run can make a table of
    work: dict[str, Pending] = field(default_factory=dict)

    def write(self) -> None:
        write_text(REQUEST, json.dumps(asdict(self)))

    @classmethod
    def read(cls) -> Self:
        fields = json.loads(REQUEST.read_text())
        return cls(**fields | {"work": {name: Pending(**work) for name, work in fields["work"].items()}})

    def work_of(self, sweep: "Sweep") -> Pending:
        return self.work.get(sweep.place, Pending())

    def command(self, *words: str) -> str:
        # Targets go first: --config and --configfile would swallow them.
        return shlex.join([*self.program, *words, *self.options])

    @property
    def again(self) -> str:
        """The command that goes on from where this run ends."""
        return self.command(*self.targets)

    def mend(self, sweep: "Sweep", keys: Sequence["Key"]) -> str:
        return self.command("-f", *sweep.paths(keys))
