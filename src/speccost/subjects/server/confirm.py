"""A server on the prompts that the sweep kept back: at each width, and under the load."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from speccost.core.errors import Infeasible, Refusal
from speccost.subjects.server.answers import LOOP_CHARACTERS, fitter_of, without_tool_parser
from speccost.subjects.server.arrivals import serve_load
from speccost.subjects.server.batch import Edge, running
from speccost.subjects.server.session import Server
from speccost.subjects.server.streams import CHAT
from speccost.subjects.traffic import TrafficKind
from speccost.subjects.trials import Confirmed, Confirming, ReplicaLoad, Trial
from speccost.traffic.fit import USUAL_ANSWER, Fitted
from speccost.traffic.loops import loop_start

LEAST_TRIALS, MOST_TRIALS = 3, 32
TRIAL_TOKENS, MOST_PROMPTS = 256, 32
SAMPLE_S = 0.05


def _trial(server: Server, prompts: Sequence[Fitted], depth: int) -> tuple[Trial, float] | None:
    """From when all streams decode until the first ends or loops, with its steps. None if that is too short."""
    workload, width = server.workload, len(prompts)
    bodies = [workload.natural(each.prompt, each.budget) for each in prompts]
    seen: list[tuple[Edge, list[int]]] = []
    with running(workload, CHAT, depth, bodies, keep=True) as (batch, _):
        batch.await_decoding(trust_gauges=False)
        while not batch.ending():
            edge = batch.next_step()
            if workload.flavor.gauges_lag or edge.scrape.running in (None, width):
                seen.append((edge, [len(stream.received) for stream in batch.streams]))
            time.sleep(min(SAMPLE_S, len(seen) * 0.002))
    # Text arrives after the counters have moved, so a scrape is judged by what had come a little later.
    late_s, ends = batch.streams[0].pause_s, [edge.at for edge, _ in seen[-1:]]
    for index, stream in enumerate(batch.streams):
        if (start := loop_start(text := stream.text(), LOOP_CHARACTERS)) < len(text):
            clean = [edge.at for edge, sizes in seen if 0 < len(stream.text(sizes[index])) <= start]
            ends.append(max(clean, default=0) - SAMPLE_S)
    edges = [edge for edge, _ in seen if edge.at < min(ends) - late_s]
    if len(edges) < 2 or not (grown := edges[-1].since(edges[0])).steps:
        return None
    rows = grown.token_rows or grown.steps * width
    return Trial((edges[-1].at - edges[0].at) * 1e3 / grown.steps * rows, round(grown.tokens)), rows


def _answerable(server: Server, prompts: Sequence[Fitted]) -> list[Fitted]:
    """Those that the server takes, since one that it rejects would spoil a whole trial."""
    taken = []
    for each in prompts:
        for _ in range(2):
            body = server.workload.natural(each.prompt, each.budget)
            with running(server.workload, CHAT, 0, [body]) as (batch, _):
                (stream,) = batch.streams
                while not (stream.is_decoding or stream.ending):
                    time.sleep(SAMPLE_S / 5)
            if not (stream.rejection and (mended := without_tool_parser(each, stream.rejection))):
                break
            each = mended
        taken += [] if stream.rejection else [each]
    return taken


def _try_width(server: Server, prompts: Sequence[Fitted], width: int, depth: int, steps: int) -> list[Trial]:
    trials, counted, rotation = [], 0.0, cycle(prompts)
    for _ in range(min(MOST_TRIALS, max(LEAST_TRIALS, len(prompts) // width)) if prompts else 0):
        if found := _trial(server, list(islice(rotation, width)), depth):
            trials.append(found[0])
            counted += found[1]
        if len(trials) >= LEAST_TRIALS and counted >= steps:
            break
    return trials


class Trier:
    """Gives every run of the server the same prompts."""

    def __init__(self, kind: TrafficKind[Any], asked: Confirming, steps: int) -> None:
        self._kind, self._asked, self._steps = kind, asked, steps
        self._prompts: dict[tuple[int | None, int], list[Fitted]] = {}
        self.found = Confirmed("serve.sh")

    def _prompts_of(self, server: Server, input_tokens: int | None, output_tokens: int) -> list[Fitted]:
        if (input_tokens, output_tokens) not in self._prompts:
            fitter = fitter_of(server, output_tokens, server.workload.seed)
            chosen = (
                fitter.at(input_tokens + min(output_tokens, USUAL_ANSWER) // 2)[:MOST_PROMPTS]
                if input_tokens
                else self._kind.mixed(fitter, self._asked.shares, MOST_PROMPTS)
            )
            self._prompts[input_tokens, output_tokens] = _answerable(server, chosen)
        return self._prompts[input_tokens, output_tokens]

    def _say(self, where: str, ms_per_token: float | None) -> None:
        found = f"{ms_per_token:.4g} ms a token" if ms_per_token else "no answer was long enough"
        print(f"{self._kind.subject.name} confirm, {where}: {found}", flush=True)

    def run(self, server: Server, name: str, depths: dict[int, int]) -> None:
        for width, depth in depths.items():
            try:
                trials = _try_width(
                    server, self._prompts_of(server, None, TRIAL_TOKENS), width, depth, self._steps
                )
            except Infeasible as error:
                raise Refusal(f"the plan cannot be run at n={width}: {error}") from None
            self.found.trials[width, depth, name], tokens = trials, sum(each.tokens for each in trials)
            self._say(f"{name} at n={width}", tokens and sum(each.ms for each in trials) / tokens)
        for offer in self._asked.offers.get(name, []):
            self._load(server, name, offer)

    def _load(self, server: Server, name: str, offer: ReplicaLoad) -> None:
        try:
            if not (prompts := self._prompts_of(server, offer.input_tokens, offer.output_tokens)):
                raise Refusal("the server rejected every prompt at the load's length")
            served = self.found.served[name, offer] = serve_load(server, prompts, offer)
        except Refusal as error:
            self.found.served[name, offer] = str(error)
            return
        self._say(
            f"{name} under load", fmean([each.ms_per_token for each in served if each.ms_per_token] or [0])
        )
