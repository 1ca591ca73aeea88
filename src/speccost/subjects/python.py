"""The user's own step function."""

import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from speccost.core.errors import Refusal
from speccost.core.files import fingerprint
from speccost.core.record import Samples, Visit
from speccost.devices.cpu import own_processes
from speccost.devices.device import Lease
from speccost.subjects.kind import Bench, ProcessStart
from speccost.subjects.local import LocalKind, LocalSubject, use
from speccost.subjects.turns import PreparedStep, Visitor
from speccost.timing.watchdog import Watchdog


class PythonSubject(LocalSubject):
    kind: Literal["python"]
    factory: str

    @field_validator("factory")
    @classmethod
    def _file_and_function(cls, factory: str) -> str:
        file, _, function = factory.rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise ValueError(f"needs the form file.py:function, not {factory!r}")
        return factory


def _background() -> set[object]:
    return {*own_processes(), *threading.enumerate()}


class PythonKind(LocalKind[PythonSubject]):
    @property
    def _file(self) -> Path:
        return Path(self.subject.factory.rpartition(":")[0]).expanduser()

    @property
    def acceptance_source(self) -> str:
        return "window"

    def inputs(self) -> dict[str, str | None]:
        return {"factory": fingerprint(self._file)}

    def check_inputs(self, depth: int) -> None:
        # Only compiled: running it could start work on a device that this job does not hold.
        try:
            compile(self._file.read_bytes(), self._file, "exec")
        except OSError as error:
            raise Refusal(f"cannot read the factory {self._file.absolute()}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise Refusal(f"the factory {self._file} is not valid Python: {error}") from None

    def _factory(self) -> Any:
        sys.path.insert(0, str(self._file.absolute().parent))
        spec = importlib.util.spec_from_file_location("speccost_factory", self._file)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        name = self.subject.factory.rpartition(":")[2]
        if not callable(factory := getattr(module, name, None)):
            raise Refusal(f"{self._file} has no function {name}")
        return factory

    @contextmanager
    def open(self, start: ProcessStart, lease: Lease, logs: Path) -> Iterator[Bench]:
        device, measure = use(self.settings, lease, self.subject.threads), self.settings.measure
        with Watchdog(measure.timeout_seconds):
            factory = self._factory()
        gc.freeze()
        folder, background = Path.cwd(), _background()

        def visit(width: int, depth: int, _: int) -> tuple[Visit, Samples]:
            def make(depth: int) -> PreparedStep:
                os.chdir(folder)  # the call before may have left it
                if not callable(step := factory(width, depth)):
                    raise Refusal(f"{self.subject.factory} must return a step function, not {step!r}")
                return PreparedStep(step)

            visit, samples = Visitor(make, width, device, measure, self.rule(device), start).visit(depth)
            self.note_idle_power(visit, device, start, width, depth)
            return visit, samples

        # A process or thread that one cell leaves running would be measured along with the next.
        yield Bench(device.setup, visit, device.run, is_spent=lambda: not _background() <= background)
