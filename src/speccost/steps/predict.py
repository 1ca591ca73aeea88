"""The stage from a model's config.json to its predicted cost table."""

from speccost.core.errors import Refusal, naming
from speccost.core.provenance import Conditions, Provenance
from speccost.devices.cards import CARDS
from speccost.planning.forecast import predicted_table
from speccost.planning.predicted import Power, PredictedModel
from speccost.steps.build import Outputs
from speccost.steps.request import Request
from speccost.steps.tables import cost_files
from speccost.subjects.kind import RESULTS
from speccost.subjects.prediction import PredictionKind
from speccost.tables.table import CostTable, labelled


def _power(name: str, model: PredictedModel) -> Power:
    (frame, provenance), card = (
        CostTable.read(RESULTS / name / "cost_table.parquet"),
        model.deployment.hardware.name,
    )
    device, replica = str(provenance.setup.get("device")), provenance.replicas[0]
    if card in CARDS and not device.endswith(CARDS[card].reported_as):
        raise Refusal(f"power_from needs a subject that was measured on {card}, and {name} ran on {device}")
    if not (power := Power(frame.to_dicts(), replica, model.gpus / (replica.gpus or 1))).step_w:
        raise Refusal(f"power_from needs a subject with joules, and {name} has none")
    return power


def predict(kind: PredictionKind, request: Request) -> Outputs:
    subject, depth = kind.subject, max(kind.depths)
    with naming(kind.name):
        model = PredictedModel.of(**kind.arguments)
        model.power = _power(subject.power_from, model) if subject.power_from else None
    card, given = model.deployment.hardware.name, subject.acceptance
    provenance = Provenance(
        subject=subject.name,
        settings={"subject": subject.model_dump(mode="json", exclude={"export", "load"})},
        setup={
            "device": card.upper() if card in CARDS else card,
            "hardware": card,
            "model": subject.target,
            "quantization": model.deployment.target.quantization,
            "server": model.server,
        },
        facts={"error_basis": model.error_basis},
        conditions=Conditions(
            context=kind.context, acceptance=given and f"given, not measured: {given.describe(depth)}"
        ),
        replicas=[model.replica(depth, kind.drafter)],
        caveats=[] if kind.load else model.outside_at(kind.context),  # a load has a context of its own
    )
    if model.power:
        provenance.instrument, provenance.meter = "predicted", f"the power of {subject.power_from}"
        provenance.caveats.append(
            f"Joules are the predicted times at the power that {subject.power_from} drew."
        )
        provenance.replicas[0].idle_w = model.idle_w
        for each in provenance.replicas[0].prefill:
            each.joules = model.prefill(each.tokens, each.is_drafting).joules
    return cost_files(
        labelled(predicted_table(model, kind.widths, kind.depths), kind.context, kind.drafter), provenance
    )
