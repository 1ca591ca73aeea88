"""The step that tries a plan in real decoding, and sets a server under its load beside the simulation."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import polars as pl

from speccost.capacity.policy import Depth, DoesNotFit
from speccost.capacity.simulation import simulate
from speccost.core.errors import Refusal
from speccost.core.provenance import here_and_now
from speccost.core.store import Stamp, read_stamp, write_table
from speccost.decision.recommend import Recommendation
from speccost.decision.traffic import Traffic
from speccost.planning.surface import CostSurface, Unmeasured
from speccost.steps.job import Job
from speccost.steps.plan import drafters_of, recommendation_for
from speccost.subjects.traffic import TrafficKind
from speccost.subjects.trials import Confirmed, Confirming, ReplicaLoad, ServedRequest
from speccost.tables.table import read_frame
from speccost.timing.distribution import Distribution

TRIALS = pl.Schema(
    {"n": pl.Int64(), "k": pl.Int64(), "ms": pl.Float64(), "tokens": pl.Int64(), "run": pl.String()}
)
REQUESTS = pl.Schema(
    {
        "run": pl.String(),
        "arrival_s": pl.Float64(),
        "input_tokens": pl.Int64(),
        "output_tokens": pl.Int64(),
        "first_token_ms": pl.Float64(),
        "ms_per_token": pl.Float64(),
    }
)


def beside_the_model(model: CostSurface, k: Depth, served: Sequence[ServedRequest] | str) -> dict[str, Any]:
    """The simulation is given the very arrivals and lengths that the server got, so chance in those cancels."""
    if isinstance(served, str):
        return {"note": served}
    decoded = [each for each in served if each.ms_per_token]
    if not decoded:
        return {"note": "No answer had two tokens"}
    times = [each.ms_per_token or 0 for each in decoded]
    arrivals, inputs, outputs, *_ = zip(*decoded, strict=True)
    found: dict[str, Any] = {
        "requests": len(decoded),
        "input_tokens": fmean(inputs),
        "output_tokens": fmean(outputs),
    }
    found["measured"] = (
        fmean(times),
        Distribution.from_samples(times).p95_ms,
        fmean(each.first_token_ms for each in decoded),
    )
    try:
        run = simulate(model, input_tokens=inputs, output_tokens=outputs, arrivals=arrivals, k=k)
    except (Unmeasured, DoesNotFit) as error:
        return found | {"note": str(error)}
    return found | {"modelled": (run.ms_per_token, run.p95_ms_per_token, run.first_token_ms)}


def _offers(recommendation: Recommendation, traffic: Traffic, seconds: float) -> dict[str, list[ReplicaLoad]]:
    """Each run gets one replica's part of the load, at the replicas that its own policy needs."""
    if not ((load := traffic.load) and (choice := recommendation.choice)) or choice.replicas == math.inf:
        return {}
    plain = recommendation.plain.replicas
    return {
        run: [
            ReplicaLoad(
                seconds,
                load.requests_per_second and load.requests_per_second / count,
                load.concurrency and math.ceil(load.concurrency / count),
                load.input_tokens,
                traffic.output_tokens,
            )
        ]
        for run, count in (
            ("plain", plain if plain < math.inf else choice.replicas),
            ("plan", choice.replicas),
        )
    }


def confirm(job: Job) -> None:
    study, recommendation, (drafters, traffic) = (
        job.study,
        recommendation_for([job.study]),
        drafters_of(job.study),
    )
    drafter = next(each for each in drafters if each.kind.drafter == recommendation.plain.draft)
    rows = read_frame(study.path("schedule")).filter(pl.col("draft").eq_missing(drafter.kind.drafter))
    # A server's own command also runs the widths at which it drafts nothing.
    least, fitting = 0 if drafter.server.command else 1, recommendation.plain.by_width
    scheduled = rows.select("n", "scheduled_k").drop_nulls().iter_rows()
    depths = {n: k for n, k in scheduled if k >= least and n in fitting}
    depths = depths if any(depths.values()) else {}
    offers = (
        _offers(recommendation, traffic, study.settings.measure.load_seconds)
        if drafter.server.command
        else {}
    )
    found = Confirmed("not run: what is recommended does not speculate")
    if drafter.is_predicted:
        found.ran = "not run: a prediction has no server. Its export/measure.yaml measures one"
    elif not isinstance(drafter.kind, TrafficKind):
        found.ran = "not run: this subject has no prompts to hold back"
    elif depths or offers:
        asked = Confirming(depths, traffic.shares, offers, study.folder / "export")
        try:
            found = drafter.kind.confirm(asked, job.gpus, study.logs)
        except MemoryError as error:
            raise Refusal(
                f"{study.name}: whole answers do not fit in memory at the planned batch sizes ({error}). "
                "Lower acceptance_tokens, or leave the largest out of `widths`"
            ) from None
        if found.trials and not any(found.trials.values()):
            found.ran = "gave no figure: every answer was too short or looped"
    runs: dict[str, Depth] = {"plain": 0, "plan": recommendation.choice.depth if recommendation.choice else 0}
    provenance = {
        "subject": study.name,
        "ran": found.ran,
        "depths": list(depths.items()),
        "load": [
            {"run": run, **offer._asdict(), **beside_the_model(drafter.surface, runs[run], served)}
            for (run, offer), served in found.served.items()
        ],
        **here_and_now(),
    }
    requests = [
        (run, *each)
        for (run, _), served in found.served.items()
        if isinstance(served, list)
        for each in served
    ]
    trials = [(n, k, each.ms, each.tokens, run) for (n, k, run), own in found.trials.items() for each in own]
    stamp = Stamp(read_stamp(study.path("plan")).digest, provenance)
    for name, table, schema in (("confirm_load", requests, REQUESTS), ("confirm", trials, TRIALS)):
        write_table(study.path(name), pl.DataFrame(table, schema, orient="row").to_arrow(), stamp)
