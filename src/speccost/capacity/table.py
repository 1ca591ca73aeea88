"""What a load takes under each policy: the fewest replicas that serve it, and their latency, price and energy.

An interval holds the figures of a replica that is faster or slower by the cost table's intervals, averaged over
where its time goes. A gain is against `off`, with both on the larger count of replicas. Its ends, like
`replicas_at_least_gain`, come from the intervals of the ratios alone, which do not drift.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from speccost.capacity.figures import Capacity, Point
from speccost.capacity.lengths import RARE, Lengths, Tokens
from speccost.capacity.policy import Depth, DoesNotFit, Policy
from speccost.capacity.runs import Run, p95
from speccost.capacity.simulation import known, kwh_of, left_out_of, price_of
from speccost.capacity.sizing import FINER, MOST, Sizing
from speccost.config.load import Load
from speccost.core.estimate import Estimate
from speccost.planning.surface import CostSurface, Unmeasured


def _is_too_narrow(sizing: Sizing, load: float, run: Run) -> bool:
    return run.too_narrow > RARE and (sizing.is_open or load < sizing.policy.narrowest_known)


def _latency(sizing: Sizing, name: str, load: float, run: Run) -> Estimate:
    figure = getattr(run, name)
    ends = (known(figure * sizing.slower(name, load, math.exp(sign * run.spread))) for sign in (-1, 1))
    return Estimate(figure, *ends)


def _curve(sizing: Sizing) -> list[Point]:
    return [
        Point(
            None if sizing.is_open else int(load),
            run.rate,
            *(_latency(sizing, name, load, run) for name in ("ms_per_token", "p95_ms_per_token")),
        )
        for load in sizing.loads
        if not _is_too_narrow(sizing, load, run := sizing.run(load))
    ]


def _unserved(sizing: Sizing) -> Capacity:
    if sizing.policy.narrowest_known > 1:
        said = f"No count of replicas is known to keep p95 TPOT under {sizing.slo:g} ms."
        return Capacity("cells", f"{said} {sizing.policy.too_narrow()}.")
    alone = sizing.run(sizing.loads[0]).p95_ms_per_token
    return Capacity(
        "slo", f"p95 TPOT is {alone:.3g} ms even on an idle replica, and the limit is {sizing.slo:g}."
    )


def _served(sizing: Sizing, replicas: int, run: Run, hour_price: float | None) -> Capacity:
    policy, load, gpus = sizing.policy, sizing.share(replicas), sizing.policy.model.gpus
    price, kwh = known(price_of(policy, hour_price, sizing.rate(replicas))), known(kwh_of(policy, run.joules))
    counts, prices = [], []
    for bound, slowdown in ((min, math.exp(-run.spread)), (max, math.exp(run.spread))):
        counts.append(count := sizing.replicas_at(slowdown))
        rate = count and price and sizing.rate(count) / (1 if sizing.is_open else slowdown)
        prices.append(bound(price_of(policy, hour_price, rate), price) if rate and price else None)
    fewer = 1 if sizing.limited_by == "widths" else max((counts[0] or replicas) - 1, 1)
    return Capacity(
        sizing.limited_by,
        replicas=Estimate(replicas, *counts),
        gpus=None if gpus is None else gpus * replicas,
        mean_width=run.mean_width,
        ms_per_token=_latency(sizing, "ms_per_token", load, run),
        p95_ms_per_token=run.p95_ms_per_token,
        first_token_ms=known(run.first_ms.mean()),
        p95_first_token_ms=known(p95(run.first_ms)),
        max_requests_per_second=sizing.most if sizing.is_open else sizing.run(sizing.most).rate,
        price_per_million_tokens=None if price is None else Estimate(price, *prices),
        kwh_per_million_tokens=Estimate.around(kwh, run.joules_spread) if kwh else None,
        decoding_kwh=Estimate(kwh_of(policy, run.decoding_joules)) if run.decoding_joules > 0 else None,
        replicas_at_least_gain=sizing.replicas_at(math.exp(run.speedup_spread)),
        exact_replicas=sizing.total / sizing.most,
        widest_known=policy.widest_known,
        needed_width=sizing.needed_width(fewer, math.exp(known(run.spread) or 0)),
        is_too_narrow=_is_too_narrow(sizing, load, run),
    )


def _with_gains(found: Capacity, sizing: Sizing, off: Sizing, count: int) -> Capacity:
    load = min(sizing.share(max(sizing.replicas or 0, off.replicas or 0)), off.top)
    if sizing.replicas != off.replicas:  # the ratio then decides nothing closely, and a short run will do
        count = off.count(load)
    own, plain = sizing.sample(load, count), off.sample(load, count)
    speedup, spread = plain.ms_per_token / own.ms_per_token, own.speedup_spread
    ends = (speedup / sizing.slower("ms_per_token", load, math.exp(sign * spread)) for sign in (1, -1))
    whole, decoding = known(plain.joules / own.joules), known(plain.decoding_joules / own.decoding_joules)
    whole_spread = own.energy_gain_spread * own.decoding_joules / own.joules
    return replace(
        found,
        speedup=Estimate(speedup, *ends) if 0 < spread < math.inf else Estimate(speedup),
        energy_gain=Estimate.around(whole, whole_spread) if whole else None,
        decoding_energy_gain=Estimate.around(decoding, own.energy_gain_spread) if decoding else None,
    )


def capacity(
    model: CostSurface, load: Load, input_tokens: Tokens, output_tokens: Tokens, policies: Mapping[str, Depth]
) -> dict[str, Capacity]:
    """Sizes each policy, of which one is named `off`. The lengths are those given here, not the load's."""
    lengths, sizings, found = Lengths(input_tokens, output_tokens), {}, {}
    for name, k in policies.items():
        try:
            sizings[name] = Sizing(Policy(model, lengths, k), load)
        except (Unmeasured, DoesNotFit) as error:
            found[name] = Capacity("cells" if isinstance(error, Unmeasured) else "fit", f"{error}.")
    # One count for all, so that they are compared on the same requests.
    counts = [each.count(each.share(each.replicas)) for each in sizings.values() if each.replicas]
    count = min(FINER * max(counts, default=0), MOST)
    settled = {name: sizing.settle(count) for name, sizing in sizings.items()}
    for name, sizing in sizings.items():
        if (run := settled[name]) and sizing.replicas:
            own = _served(sizing, sizing.replicas, run, load.gpu_hour_price)
            own = _with_gains(own, sizing, sizings["off"], count) if "off" in sizings else own
        else:
            own = _unserved(sizing)
        left_out = left_out_of(sizing.policy, run.joules if run else 0, load.gpu_hour_price)
        found[name] = replace(own, left_out=left_out, curve=_curve(sizing))
    return {name: found[name] for name in policies}
