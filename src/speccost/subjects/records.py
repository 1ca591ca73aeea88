"""Runs that Metrale recorded. One file holds one depth at several widths."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from speccost.config.section import MOST_DEPTH, MOST_WIDTH, Listed, Text
from speccost.config.settings import BaseSubject
from speccost.core.errors import Refusal
from speccost.core.files import digest, read_json
from speccost.core.record import Key, Result, Samples, Visit
from speccost.devices.device import Lease
from speccost.devices.leases import GpuNeed
from speccost.subjects.kind import Bench, CellKind, ProcessStart

MOST_FILES = 2000


class RecordsSubject(BaseSubject):
    kind: Literal["records"]
    files: Annotated[list[Text], Listed, Field(min_length=1)]


@dataclass(frozen=True)
class RecordedRun:
    path: Path
    identity: str
    content: str
    recorded_at: float
    depth: int
    setup: dict[str, Any]
    results: dict[int, Result]


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def read_run(path: Path) -> RecordedRun:
    record = read_json(path)
    if record.get("benchmark_id") != "spec-cost" or record.get("schema", 1) != 1:
        raise Refusal(f"{path} is not a Metrale spec-cost record of schema 1")
    if str(status := _at(record, "frame", "status")).strip().lower() != "completed":
        raise Refusal(f"{path}: the run's status is {status}, not Completed")
    metrics, params = _at(record, "frame", "metrics") or {}, record.get("params") or {}
    if not (isinstance(metrics, dict) and isinstance(params, dict)):
        raise Refusal(f"{path}: metrics and params must be objects")

    def number(key: str, source: dict[str, Any] = metrics) -> float | None:
        value = source.get(key)
        if value is not None and (type(value) not in (int, float) or len(str(value)) > 40):
            raise Refusal(f"{path}: {key} is {value!r}, not a number")
        return None if value is None else float(value)

    if (depth := number("k")) is None:
        raise Refusal(f"{path}: k is missing")
    if not (depth.is_integer() and 0 <= depth <= MOST_DEPTH):
        raise Refusal(f"{path}: k is {depth:g}, not a whole number from 0 to {MOST_DEPTH}")
    if str(params.get("k", int(depth))) != str(int(depth)):
        raise Refusal(f"{path}: k is {depth:g} in the metrics but {params['k']} in the params")
    widths = {int(found[1]) for key in metrics if (found := re.match(r"n([0-9]{1,9})_", key))}
    if not widths or not all(1 <= width <= MOST_WIDTH for width in widths):
        raise Refusal(f"{path} has no width, or one outside 1 to {MOST_WIDTH}")

    def result(at: str) -> Result:
        if number(f"{at}_vacuous"):
            return Result(status="vacuous", reason="Metrale recorded it so")
        if depth and not number(f"{at}_draft_ms") and number(f"{at}_wall_ms"):
            return Result(status="vacuous", reason="its draft phase was not timed")
        steps, verify_j, draft_j = (number(f"{at}_{key}") for key in ("steps", "verify_j", "draft_j"))
        cell = Result(
            steps=round(steps) if steps is not None and abs(steps) < 1e15 else None,
            wall_ms=number(f"{at}_wall_ms"),
            draft_ms=number(f"{at}_draft_ms"),
            tokens_per_step=number(f"{at}_tok_per_step"),
        )
        if verify_j is not None and draft_j is not None:
            cell.step_j, cell.draft_j = {"recorded": verify_j + draft_j}, {"recorded": draft_j}
            cell.draft_j_source = "time share" if depth else None
        return cell

    # Metrale's versions differ in which instrument gives the joules, and name the other one.
    cross_checks = sorted({name for name in ("nvml_j", "smi_j") for key in metrics if key.endswith(name)})
    setup = {
        "device": _at(record, "frame", "hardware_state", "before", "machine", "machine_id"),
        "model": record.get("target_model"),
        "metrale_version": record.get("metrale_version"),
        "serve_overrides": record.get("serve_overrides") or None,
        "meter": "Metrale's" + "".join(f", cross-checked by {name}" for name in cross_checks),
        **{f"params.{key}": value for key, value in params.items() if key != "k"},
    }
    content, results = digest(record), {width: result(f"n{width}") for width in sorted(widths)}
    identity = str(record.get("run_id") or content)
    return RecordedRun(
        path, identity, content, number("recorded_at", record) or 0, int(depth), setup, results
    )


class RecordsKind(CellKind[RecordsSubject]):
    free_keys = CellKind.free_keys | {"files"}

    @cached_property
    def runs(self) -> dict[tuple[int, int], RecordedRun]:
        """The runs by depth and repeat. Repeats are numbered from the oldest."""
        paths, faults = list[Path](), list[str]()
        for pattern in (str(Path(given).expanduser()) for given in self.subject.files):
            found = [pattern] if Path(pattern).is_file() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
            paths += map(Path, found)
            faults += [] if found else [f"no file matches {pattern} from {Path.cwd()}"]
        if len(paths) > MOST_FILES:
            raise Refusal(f"{self.subject.name}: {len(paths)} files match; the limit is {MOST_FILES}")
        unique: dict[str, RecordedRun] = {}
        for path in paths:
            try:
                run = read_run(path)
            except Refusal as error:
                faults.append(str(error))
                continue
            if (first := unique.setdefault(run.identity, run)) is not run:
                faults.append(f"one record is given twice: {first.path} and {path}")
        if faults:
            lines = "".join(f"\n  {fault}" for fault in faults)
            raise Refusal(
                f"{self.subject.name}: the records are refused. Mend `files`, or record again:{lines}"
            )
        runs, repeats = {}, Counter[int]()
        for run in sorted(unique.values(), key=lambda run: (run.recorded_at, run.content)):
            repeats[run.depth] += 1
            runs[run.depth, repeats[run.depth]] = run
        return runs

    def keys(self) -> list[Key]:
        return sorted(
            Key(width, *at) for at, run in self.runs.items() if at[0] in self.depths for width in run.results
        )

    @cached_property
    def depths(self) -> list[int]:
        recorded = range(max(depth for depth, _ in self.runs) + 1)
        return [
            depth for depth in self.subject.depths or self.settings.depths or recorded if depth in recorded
        ]

    def inputs(self) -> dict[str, str | None]:
        return {"records": digest([run.content for run in self.runs.values()])}

    @property
    def acceptance_source(self) -> str:
        return "recorded"

    def advice_on_faults(self, keys: Sequence[Key]) -> str:
        depths = ", ".join(f"k={depth}" for depth in sorted({key.k for key in keys}))
        return f"Run Metrale's spec-cost again at {depths}, and put the records in `files`"

    def lease(self, gpus: GpuNeed | None) -> AbstractContextManager[Lease]:
        return nullcontext(Lease())

    @contextmanager
    def open(self, start: ProcessStart, lease: Lease, logs: Path) -> Iterator[Bench]:
        def visit(width: int, depth: int, _: int) -> tuple[Visit, Samples]:
            run = self.runs[depth, start.repeat]
            bench.setup, bench.run = run.setup, {"file": str(run.path), "recorded_at": run.recorded_at}
            return Visit(result=run.results[width]), Samples()

        yield (bench := Bench({}, visit))
