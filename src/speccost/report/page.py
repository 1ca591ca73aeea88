"""results/report.html. It has no script and loads nothing."""

import json
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from speccost.core.files import read_text
from speccost.decision.recommend import Recommendation
from speccost.planning.decisions import Remark
from speccost.report import tables
from speccost.report.block import block_of
from speccost.report.charts import charts, load_chart
from speccost.report.evidence import Evidence
from speccost.report.grid import Grid

MOST_DRAWN = 3  # predictions get charts only among so many of the best subjects


def _flat(value: Any, name: str = "") -> list[list[str]]:
    if isinstance(value, dict):
        return [row for key, item in value.items() for row in _flat(item, f"{name}.{key}".lstrip("."))]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [] if value in (None, []) else [[name, text]]


def _section(evidence: Evidence, is_drawn: bool) -> dict[str, Any]:
    found, folder = evidence.recommendation, evidence.study.folder
    remarks = map(Remark.from_json, read_text(folder / "remarks.jsonl").splitlines())
    provenance = evidence.chosen[0][1].provenance
    shown = {
        "Every option, with the best first": tables.options(found),
        "What the recommendation runs at each batch size": tables.by_width(evidence),
        "Each kind of traffic": tables.by_category(evidence),
    }
    folded = {
        f"Cost table of {kind.name}": tables.costs([each], found.choice, True)
        for kind, each in evidence.variants
    }
    folded["How each depth was judged at each batch size"] = Grid.of(
        {"draft": each.draft, "context": each.context, "batch": each.n, "k": each.k, "why": each.detail}
        for each in remarks
    )
    folded["Roofline: predictions from peak rates"] = Grid.of(evidence.frame("roofline").to_dicts())
    folded["Provenance"] = Grid(
        ["key", "value"], _flat(provenance.shared().model_dump(exclude={"caveats", "facts"}))
    )
    drawn = [(kind.name, list(charts(evidence, kind, table))) for kind, table in evidence.chosen if is_drawn]
    return {
        "name": evidence.study.name,
        "block": block_of(found, evidence),
        "error_basis": provenance.facts.get("error_basis"),
        "shown": {title: grid for title, grid in shown.items() if grid.rows} | tables.confirmations(evidence),
        "load_chart": is_drawn and load_chart(found),
        "drawn": drawn,
        "folded": folded,
        "exports": {file.name: read_text(file) for file in sorted((folder / "export").glob("[!.]*"))},
    }


def render(recommendation: Recommendation, subjects: Sequence[Evidence]) -> str:
    jinja = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    jinja.filters["base64"] = lambda text: b64encode(text.encode()).decode()
    return jinja.get_template("page.html").render(
        block=block_of(recommendation, subjects[0]),
        ranking=tables.subjects(recommendation),
        sections=[
            _section(each, place < MOST_DRAWN or not each.scenario.is_predicted)
            for place, each in enumerate(subjects)
        ],
    )
