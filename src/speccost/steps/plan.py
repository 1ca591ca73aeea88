"""The stage from a subject's cost tables to its recommendation, its plan and its exports."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import polars as pl
from pydantic import TypeAdapter

from speccost.core.errors import naming
from speccost.core.files import read_text
from speccost.decision import frames
from speccost.decision.drafter import DrafterCosts
from speccost.decision.option import Option
from speccost.decision.pricing import options_of
from speccost.decision.recommend import Recommendation, recommend
from speccost.decision.traffic import Traffic
from speccost.devices.cards import CARDS, Hardware
from speccost.exports import export_all
from speccost.exports.context import Exporting
from speccost.measuring.study import Study
from speccost.planning.measured import MeasuredModel
from speccost.planning.predicted import Power, PredictedModel
from speccost.planning.roofline import RooflineModel, roofline_frame
from speccost.planning.surface import CostSurface
from speccost.steps.build import Outputs
from speccost.steps.request import Request
from speccost.subjects.config import config_of
from speccost.subjects.kind import Kind
from speccost.subjects.prediction import PredictionKind
from speccost.tables.categories import category_gains
from speccost.tables.cost import without_drift
from speccost.tables.replica import without_prefill_drift
from speccost.tables.table import CostTable, labelled


@cache
def _stored_options() -> TypeAdapter[list[Option]]:
    return TypeAdapter(list[Option])


def recommendation_for(studies: Sequence[Study]) -> Recommendation:
    """Decides among the options that each subject's own stage priced."""
    stored = (json.loads(read_text(study.folder / "options.json")) for study in studies)
    options = [option for each in stored for option in _stored_options().validate_python(each)]
    return recommend(options, studies[0].settings.plan)


def drafters_of(study: Study) -> tuple[list[DrafterCosts], Traffic]:
    """Reads a subject's cost tables. Its traffic is the same for every drafter, or they would not compare."""
    tables = [(kind, CostTable.read(kind.folder / "cost_table.parquet")) for kind in study.kinds]
    frame = without_drift(pl.concat(table.frame for _, table in tables))
    replicas = without_prefill_drift([each for _, table in tables for each in table.provenance.replicas])
    drafters = []
    for draft, pairs in groupby(tables, lambda pair: pair[0].drafter):
        (*_, kind), own = zip(*pairs, strict=True)
        surface: CostSurface
        if isinstance(kind, PredictionKind):
            surface = predicted = PredictedModel.of(**kind.arguments)
            predicted.power = (
                Power(own[-1].frame.to_dicts(), replicas[-1]) if kind.subject.power_from else None
            )
        else:
            rows = frame.filter(pl.col("draft").eq_missing(draft))
            surface = MeasuredModel(study.name, rows, [each for each in replicas if each.draft == draft])
        server = replace(
            kind.capabilities(own[-1].provenance.facts), graph_sizes=kind.subject.export.sglang_graph_sizes
        )
        drafters.append(DrafterCosts(kind, own, surface, server))
    with naming(study.name):
        conditions = [each.provenance.conditions for each in drafters[0].tables]
        return drafters, Traffic.of(study.load, conditions, drafters[0].is_predicted)


def answer_files(recommendation: Recommendation) -> dict[str, Any]:
    text = json.dumps(frames.record(recommendation), indent=1, ensure_ascii=False)
    return {"recommendation.json": f"{text}\n", "options.parquet": frames.options_frame(recommendation)}


def _by_variant(
    drafter: DrafterCosts, table: CostTable, share: float, found: Recommendation
) -> dict[str, Any]:
    """Returns one variant's part of the files that hold every drafter and context."""
    contexts: dict[float, float] = {table.context: 1.0}
    context, draft = table.context or None, drafter.kind.drafter
    rows = [row | {"context": context, "share": share} for row in frames.plan_rows(drafter, contexts, found)]
    remarks = [
        replace(each, context=context, draft=draft) for own in drafter.plan(contexts) for each in own.remarks
    ]
    return {
        "plan.parquet": pl.DataFrame(rows, frames.PLAN).drop("is_recommended"),
        "categories.parquet": category_gains(table.by_category, table.frame),
        "roofline.parquet": labelled(_roofline(drafter.kind, table), context, draft),
        "remarks.jsonl": "".join(f"{each.to_json()}\n" for each in remarks),
    }


def plan(study: Study, request: Request) -> Outputs:
    drafters, traffic = drafters_of(study)
    options = [option for drafter in drafters for option in options_of(drafter, traffic)]
    found = recommend(options, study.settings.plan)
    parts = [
        _by_variant(own, table, traffic.shares[table.context], found)
        for own in drafters
        for table in own.tables
    ]
    files = answer_files(found) | {"options.json": json.dumps(_stored_options().dump_python(options))}
    for name in parts[0]:
        files[name] = (pl.concat if name.endswith(".parquet") else "".join)(each[name] for each in parts)
    schedule = [row for drafter in drafters for row in frames.plan_rows(drafter, traffic.contexts, found)]
    files["schedule.parquet"] = pl.DataFrame(schedule, frames.PLAN).drop("context", "share")
    chosen = next(each for each in drafters if each.kind.drafter == found.plain.draft)
    files |= {f"export/{name}": text for name, text in export_all(Exporting(found, chosen, traffic)).items()}
    if study.load:
        files["capacity.parquet"] = frames.capacity_frame(found, options)
        files["latency.parquet"] = frames.latency_frame(options)
    provenance = chosen.tables[0].provenance.shared().model_dump()
    return Outputs(files, provenance | {"config": config_of(chosen.kind)})


capacity = plan  # the same stage for a subject with a load, which has two more files


def _roofline(kind: Kind[Any], table: CostTable) -> pl.DataFrame:
    """Returns the limits of the device that was measured, if its peaks are known, and of those in `predict`."""
    workloads, setup = table.provenance.facts.get("workloads"), table.provenance.setup
    if not (workloads and table.context):
        return roofline_frame(table.frame, None, [])
    known = (
        Hardware.model_validate(name) for name, card in CARDS.items() if card.reported_as == setup["device"]
    )
    own = kind.subject.hardware or next(known, None)
    sizes = 4 if setup["dtype"] == "float32" else 2, 2 if "driver" in setup else 4
    return roofline_frame(
        table.frame,
        RooflineModel.stored(own, workloads, table.context, *sizes) if own else None,
        [RooflineModel.stored(hardware, workloads, table.context) for hardware in kind.subject.predict],
    )
