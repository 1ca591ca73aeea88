"""A replica's prefill, idle power and limits, from the visits that measured them."""

from collections.abc import Sequence
from statistics import fmean, median

import polars as pl

from speccost.core.estimate import Estimate, columns
from speccost.core.provenance import PrefillCost, Replica
from speccost.core.record import Cell, PrefillTiming
from speccost.measuring.assemble import mean_of_known
from speccost.timing.scatter import Sample, Scatter

FIGURES = ("ms", "ms_low", "ms_high", "stall_ms", "joules")
SCHEMA = pl.Schema(
    {
        "tokens": pl.Int64(),
        "is_drafting": pl.Boolean(),
        **dict.fromkeys(FIGURES, pl.Float64()),
        "context": pl.Int64(),
        "draft": pl.String(),
    }
)


def _prefill(cells: Sequence[Cell], instrument: str | None) -> list[PrefillCost]:
    seen: dict[tuple[bool, int], list[tuple[str, PrefillTiming]]] = {}
    for cell in cells:
        for visit in cell.kept_visits:
            for each in visit.prefill or []:
                seen.setdefault((cell.key.k > 0, each.length), []).append((visit.process, each))
    samples = {at: [Sample(process, each.ms) for process, each in found] for at, found in seen.items()}
    scatter = Scatter(samples.values())
    return [
        PrefillCost(
            tokens=round(fmean(each.tokens for _, each in found)),
            is_drafting=at[0],
            ms=fmean(each.ms for _, each in found),
            stall_ms=mean_of_known([each.stall_ms for _, each in found]),
            joules=mean_of_known([each.joules.get(instrument or "") for _, each in found]),
            spread=scatter.margin(samples[at]),
        )
        for at, found in sorted(seen.items())
    ]


def replica_of(cells: Sequence[Cell], instrument: str | None) -> Replica:
    def least(name: str, among: Sequence[Cell]) -> int | None:
        return min((cell.run[name] for cell in among if cell.run.get(name) is not None), default=None)

    def cache_tokens(among: Sequence[Cell]) -> int | None:
        if measured := [tokens for cell in among if (tokens := cell.result.telemetry.cache_tokens)]:
            return round(min(measured))
        # Older cells of vLLM have the figure that it states, which holds only at the model's longest context.
        return least("cache_tokens", [cell for cell in among if cell.setup.get("server") != "vllm"])

    plain, drafting = ([cell for cell in cells if bool(cell.key.k) == wanted] for wanted in (False, True))
    idle = [watts for cell in cells if cell.visits and (watts := cell.result.telemetry.idle_w)]
    return Replica(
        gpus=least("gpus", cells),
        idle_w=median(idle) if idle and instrument else None,
        max_width=least("max_width", cells),
        max_tokens=least("max_tokens", cells),
        cache_tokens=cache_tokens(plain),
        drafting_cache_tokens=cache_tokens(drafting),
        prefill=_prefill(cells, instrument),
    )


def without_prefill_drift(replicas: Sequence[Replica]) -> list[Replica]:
    """Scales each drafter's prefills so that those without a drafter agree, as they are the same work."""

    def plain_ms(replica: Replica) -> float:
        return sum(each.ms for each in replica.prefill if not each.is_drafting)

    scaled = [each.model_copy(deep=True) for each in replicas]
    for replica in filter(plain_ms, scaled):
        alike = (plain_ms(each) for each in replicas if each.context == replica.context and plain_ms(each))
        scale = fmean(alike) / plain_ms(replica)
        for cost in replica.prefill:
            cost.ms, cost.stall_ms = cost.ms * scale, cost.stall_ms and cost.stall_ms * scale
            cost.joules = cost.joules and cost.joules * scale
    return scaled


def prefill_frame(replicas: Sequence[Replica]) -> pl.DataFrame:
    rows = [
        dict(replica) | dict(each) | columns(ms=Estimate.around(each.ms, each.spread))
        for replica in replicas
        for each in replica.prefill
    ]
    return pl.DataFrame([[row[name] for name in SCHEMA] for row in rows], SCHEMA, orient="row")
