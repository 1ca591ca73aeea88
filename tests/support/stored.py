"""A folder of cells with known costs, and its answer from the product's own stages, in this process."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
import pyarrow as pa

from speccost.config.acceptance import expected_tokens
from speccost.core.provenance import Conditions
from speccost.core.record import Cell, PrefillTiming, Result, Telemetry, Visit, write_cell
from speccost.core.store import Stamp, write_table
from speccost.measuring.study import studies_of
from speccost.steps.build import build
from speccost.steps.request import Request
from speccost.subjects.config import parse_config
from speccost.subjects.server.kind import COUNTS

SERVER = {"name": "s", "flavor": "vllm", "launch": ["serve", "a/model"], "draft": "mtp", "context": 1024}
LOAD = {"requests_per_second": 20, "input_tokens": 1000, "output_tokens": 100, "ms_per_token": 40}


def usual_ms(n, k, context):
    return 20 + 2 * k + 0.25 * n * (k + 1)


@dataclass
class Truth:
    """What a subject's steps cost. A step of None does not fit."""

    ms: object = usual_ms
    rate: float = 0.7
    wobble: float = 0.001  # between a cell's visits
    drift: float = 1  # on every time
    watts: float | None = 300
    idle_w: float | None = 80
    zero_tier: float | None = 1.05  # times a plain step
    run: dict = field(default_factory=lambda: {"gpus": 1, "max_width": 64})
    conditions: dict = field(default_factory=dict)
    facts: dict = field(default_factory=dict)
    telemetry: dict = field(default_factory=dict)

    def result(self, ms):
        joules = {"counter": self.watts * ms / 1e3} if self.watts else {}
        telemetry = Telemetry(idle_w=self.idle_w, peak_memory_mib=1000, **self.telemetry)
        return Result(steps=20, wall_ms=ms, p95_ms=ms, step_j=joules, telemetry=telemetry)

    def cell(self, sweep, key):
        context = sweep.kind.context or 0
        ms, plain = (self.ms(key.n, k, context) for k in (key.k, 0))
        result, visits = Result(status="infeasible", reason="it is too wide"), []
        if ms and plain:
            ms, plain, result = ms * self.drift, plain * self.drift, self.result(ms * self.drift)
            tier = sweep.kind.has_zero_tier and self.zero_tier and self.result(plain * self.zero_tier)
            prefill = [
                PrefillTiming(
                    length=each,
                    tokens=each,
                    ms=self.drift * each / 25,
                    stall_ms=self.drift * each / 50,
                    joules={"counter": 9},
                )
                for each in (16, max(context, 32))
            ]
            visits = [
                Visit(
                    result=self.result(ms * math.exp(sign * self.wobble)),
                    reference=self.result(plain) if key.k else tier or None,
                    took_turns=True,
                    process=str(sign),
                    prefill=prefill,
                )
                for sign in (-1, 0, 1)
            ]
        meter = "NVML" if self.watts else "none: there is no meter"
        return Cell(
            key=key,
            result=result,
            visits=visits,
            settings=sweep.made_under,
            setup={"device": "A card", "meter": meter, "model": "a/model"},
            facts=self.facts,
            digest=sweep.cell_digest,
            run=self.run | {"reference_was_started": True, "seconds": 1},
        )

    def trace(self, sweep):
        rows = [
            dict(
                zip(
                    COUNTS.names,
                    (k, batch, [batch], None, 1, 1, 1e5 * expected_tokens(self.rate, k), 1e5, None),
                    strict=True,
                )
            )
            for k in sweep.depths[1:]
            for batch in range(8)
        ]
        conditions = Conditions(
            context=sweep.kind.context, sampling="greedy", prompts="mine", **self.conditions
        )
        depths = [[k, 0] for k in sweep.depths]
        provenance = {"basis": sweep.trace_basis, "depths": depths, "conditions": conditions.model_dump()}
        provenance["rate"] = self.rate  # in place of the time, which tells one real trace from another
        return pa.Table.from_pylist(rows, COUNTS), Stamp(sweep.trace_digest, provenance)


def store(config, truth=None):
    """`truth` is a Truth, or gives one for each variant."""
    studies = studies_of(parse_config(config).kinds())
    for sweep in (sweep for study in studies for sweep in study.sweeps):
        own = truth(sweep.kind) if callable(truth) else truth or Truth()
        for key in sweep.keys:
            write_cell(sweep.cell_path(key), own.cell(sweep, key))
        if sweep.trace_file:
            write_table(sweep.trace_file, *own.trace(sweep))
    return studies


class Answer(dict):
    """recommendation.json, with what was printed and the tables."""

    def __init__(self, printed):
        super().__init__(json.loads(Path("results/recommendation.json").read_text()))
        self.printed, self.block = printed, printed[printed.rindex("\nRecommendation") :]

    def table(self, name, subject="s"):
        return pl.read_parquet(f"results/{subject}/{name}.parquet")

    def export(self, name, subject="s"):
        file = Path(f"results/{subject}/export/{name}")
        return file.read_text() if file.exists() else None


def answer(capsys, config, truth=None):
    assert build(store(config, truth), Request())
    return Answer(capsys.readouterr().out)
