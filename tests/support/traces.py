"""Folders of known acceptance for a server that never starts, made by the product's own stages in this process."""

import json
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from random import Random

import pyarrow as pa

from speccost.core.files import copy_file
from speccost.core.provenance import Conditions
from speccost.measuring.acceptance_only import acceptance_studies
from speccost.measuring.history import trace_copy
from speccost.measuring.study import studies_of
from speccost.steps.build import execute
from speccost.steps.measuring import _store
from speccost.steps.request import Request
from speccost.steps.stages import ACCEPTANCE, Task, tasks_of
from speccost.subjects.config import parse_config
from speccost.subjects.server.kind import COUNTS
from speccost.subjects.traffic import Trace
from speccost.traffic.fit import Fitted, category_shares
from support.stored import SERVER, store

SUBJECT = SERVER | {"prompts": "prompts.jsonl", "context": None}
STEPS = 50


def questions(numbers):
    return [{"prompt": f"Say xyzzy {each}.", "category": ("code", "chat")[each % 2]} for each in numbers]


def _trace(sweep, depth, rate, width, model):
    """A prompt's own rate of acceptance lies far from the others', and is the same in every run."""
    prompts, rows = sweep.kind.prompts(), []
    shares = category_shares(Fitted(each, 0, 0) for each in prompts)
    for category, share in shares.items():
        own = [each for each in prompts if each.category == category]
        for batch in (own[at : at + width] for at in range(0, len(own), width)):
            drawn = [Random(each.messages[0]["content"]).uniform(0.4, 1) for each in batch]
            rates = [each * rate(sweep.kind.drafter, category) for each in drawn]
            accepted = [sum(round(STEPS * each**at) for each in rates) for at in range(1, depth + 1)]
            steps, named = STEPS * len(batch), [each.row for each in batch]
            row = depth, len(rows), named, category, share, len(batch), steps + sum(accepted), steps, accepted
            rows.append(dict(zip(COUNTS.names, row, strict=True)))
    conditions = Conditions(context=sweep.kind.context, acceptance="made up", **sweep.kind._of_traffic())
    return Trace({"server": "vllm", "model": model}, pa.Table.from_pylist(rows, COUNTS), conditions)


def measured(folder, rate=0.8, prompts=range(40), is_full=False, truth=None, model="a/model", **keys):
    """`rate` is a number, or gives one for a drafter and a category. A full run counts in batches of two."""
    folder.mkdir(exist_ok=True)
    with chdir(folder), redirect_stdout(StringIO()):
        Path("prompts.jsonl").write_text("\n".join(map(json.dumps, questions(prompts))))
        config = {"subjects": [SUBJECT | keys], "widths": [1], "depths": [1, 2]}
        (study,) = (
            store(config, truth) if is_full else acceptance_studies(*studies_of(parse_config(config).kinds()))
        )
        for sweep in study.sweeps:
            sweep.path("acceptance").unlink(missing_ok=True)
            for depth in sweep.trace_depths:
                trace = _trace(sweep, depth, rate if callable(rate) else lambda *_: rate, 1 + is_full, model)
                _store(sweep, depth, trace, 0)
            copy_file(trace_copy(sweep, sweep.trace_digest), sweep.path("acceptance"))
        tasks = tasks_of(study)[:-1] if is_full else [Task(ACCEPTANCE, study)]
        for task in tasks:
            execute(task, Request())
    return config
