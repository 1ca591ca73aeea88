"""A batch of streams on a server, and the checks that its steps are steady enough to time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from speccost.core.errors import Infeasible, Vacuous
from speccost.subjects.server.client import Client
from speccost.subjects.server.flavor import Flavor, Scrape, Totals
from speccost.subjects.server.streams import Stream, streaming
from speccost.subjects.server.workload import Workload

POLL_S = 0.002
QUIET_S = 0.1
STALLED_STEPS = 60  # with a queue that does not move; more than SGLang's gauges lag
DRAIN_S = 30
IN_USE = "the server is not idle: someone else's requests are on it. Measure it while nobody uses it"


class StreamsEnded(Vacuous):
    """Some requests finished before the measurement did."""


class WrongDepth(Vacuous):
    """The server's counters show another draft depth than the one to measure."""


class Preempted(Infeasible):
    written = 0.0  # tokens by the mean stream, until the KV cache was full


class Edge(NamedTuple):
    """One timed scrape of /metrics. Two of them bound a window."""

    at: float
    scrape: Scrape
    took_s: float  # a server may step on while it writes the page, so its counters can be this far apart

    def since(self, earlier: "Edge") -> Totals:
        then = vars(earlier.scrape.totals)
        grown = {
            key: now - (then[key] or 0) for key, now in vars(self.scrape.totals).items() if now is not None
        }
        if shrunk := [name for name, amount in grown.items() if amount < 0]:
            raise Vacuous(f"the server's counter of {shrunk[0]} went backwards; did it restart?")
        return Totals(**grown)


@dataclass
class StreamBatch:
    client: Client
    flavor: Flavor
    depth: int
    streams: list[Stream]
    idle: Edge = field(init=False)  # from before the streams; `running` sets it

    def scrape(self) -> Edge:
        # Timed at the reply, because a server may hold it until the end of its step.
        began, metrics, now = time.perf_counter(), self.client.metrics(), time.perf_counter()
        return Edge(now, self.flavor.read(metrics, self.streams, self.depth), now - began)

    def seconds(self, first: Edge, last: Edge) -> float:
        """Return the decoding time between two scrapes, by the engine's own clock if the server shows it."""
        grown = last.since(first)
        if grown.sequence_s and grown.rows:
            return grown.sequence_s / grown.rows * grown.steps
        return last.at - first.at

    def written(self, edge: Edge) -> float:
        """Return how many tokens the mean stream had written by this scrape."""
        return edge.since(self.idle).tokens / len(self.streams)

    def await_ends(self) -> None:
        for stream in self.streams:
            stream.join()  # a silent server ends it by the connection's timeout
        if any(stream.failed and not stream.rejection for stream in self.streams):
            self.ending()

    def _require_room(self, edge: Edge) -> None:
        if edge.since(self.idle).preempted:
            error = Preempted(f"the server's KV cache is too small for {len(self.streams)} such sequences")
            error.written = self.written(edge)
            raise error

    def ending(self) -> str | None:
        """Return how many streams have ended and why, or None. Raise if one has failed."""
        if failures := [stream.ending for stream in self.streams if stream.failed]:
            raise Vacuous(f"{len(failures)} of {len(self.streams)} streams failed: {failures[0]}")
        ended = [stream.ending for stream in self.streams if stream.ending]
        return f"{len(ended)} of {len(self.streams)} streams ended ({ended[0]})" if ended else None

    def require_alive(self) -> None:
        if ending := self.ending():
            raise StreamsEnded(
                f"{ending} before the window closed. Raise output_tokens or the server's context"
            )

    def next_step(self) -> Edge:
        """Return a scrape from just after a step, so that a window holds whole steps, or after a stream ends."""
        before, timeout_s = self.scrape(), self.client.timeout_s
        while True:
            grown = (edge := self.scrape()).since(before)
            if (grown.steps and grown.sequence_s != 0) or self.ending():
                return edge
            if grown.tokens > STALLED_STEPS * len(self.streams):
                raise Vacuous(f"the server decodes without speculation, not at depth {self.depth}")
            if edge.at - before.at > timeout_s:
                raise Vacuous(f"the server took no step in {timeout_s:g} s (measure.timeout_seconds)")
            time.sleep(POLL_S)

    def await_decoding(self, trust_gauges: bool) -> None:
        """Wait until every stream has a token, or one has ended."""
        width, began = len(self.streams), self.scrape()
        moved, state, flag = began, None, self.flavor.width_flag
        while not self.ending():
            started, edge = sum(stream.is_decoding for stream in self.streams), self.scrape()
            running, waiting = edge.scrape.running, edge.scrape.waiting
            self._require_room(edge)
            if started == width and (not trust_gauges or (running in (None, width) and not waiting)):
                return
            if state != (state := (started, running, waiting, edge.scrape.totals.prefilled)):
                moved = edge
            if edge.since(moved).steps > STALLED_STEPS and edge.at - moved.at > 3 * self.streams[0].pause_s:
                if (running or 0) + (waiting or 0) > width:
                    raise Vacuous(IN_USE)
                if waiting and 0 < (running or 0) <= started:
                    raise Infeasible(f"the server runs only {running:g} sequences at once; raise {flag}")
            if (waited_s := edge.at - began.at) > self.client.timeout_s:
                raise Vacuous(f"only {started} of {width} streams were decoding after {waited_s:.0f} s")
            time.sleep(0.01)

    def require_steady(self, first: Edge, last: Edge) -> None:
        width, scrape, grown = len(self.streams), last.scrape, last.since(first)
        self._require_room(last)
        if scrape.running is not None and scrape.running < width:
            time.sleep(0.2 + self.streams[0].pause_s)  # a stream is about to say why
        self.require_alive()
        if scrape.waiting:
            raise Vacuous("requests queued inside the window")
        if grown.prefilled:
            raise Vacuous("a prefill fell inside the window: someone else is using the server")
        if scrape.running not in (None, width):
            raise Vacuous(f"the server ran {scrape.running:g} sequences, not {width}")

    def require_depth(self, first: Edge, last: Edge, least: float | None, may_have_drafter: bool) -> None:
        """Check the counters against the width and depth. An n-gram drafter may average as few as `least` drafts."""
        width, grown = len(self.streams), last.since(first)
        slack = 0.02 + 2 / grown.steps + max(first.took_s, last.took_s) / self.seconds(first, last)
        if grown.rows and abs(grown.rows / grown.steps - width) > (0.03 + slack) * width:
            held = grown.rows / grown.steps
            mend = f"; raise {self.flavor.width_flag}" if held < width else ""
            raise Vacuous(f"the server's steps held {held:.1f} sequences, not {width}{mend}")
        seen: float | None = 0
        if grown.drafting_rows:
            seen = last.scrape.stated_depth if grown.drafted is None else grown.drafted / grown.drafting_rows
        leeway = min(0.1 + 2 * self.depth / (grown.drafting_rows or 1), 0.4)  # for a step at each edge
        varies = least is not None and grown.drafted is not None  # a stated depth is exact
        wrong = f"not {self.depth}. Start it at that depth, or correct `depth`"
        if seen is None:
            raise WrongDepth(f"the server runs at an unknown depth, {wrong}")
        if abs(seen - self.depth) > leeway and not (varies and (least or 0) <= seen < self.depth):
            raise WrongDepth(f"the server runs at depth {seen:.3g}, {wrong}")
        if last.scrape.has_drafter not in (None, may_have_drafter):
            drafter = "with a drafter loaded" if last.scrape.has_drafter else "with no drafter"
            raise WrongDepth(f"the server runs at depth {seen:.3g} {drafter}, {wrong}")
        if grown.verified_tokens and grown.verified_tokens < (1 - slack) * grown.tokens:
            raise Vacuous("the server decoded plainly for part of the window. Make it always speculate")
        tokens = grown.tokens / (grown.token_rows or grown.steps * width)
        if not 1 - slack <= tokens <= (self.depth + 1) * (1 + slack):
            raise Vacuous(f"the server counted {tokens:.2f} tokens a step, impossible at depth {self.depth}")

    def await_idle(self) -> Edge:
        began = before = self.scrape()
        while True:
            time.sleep(QUIET_S)
            edge = self.scrape()
            is_empty = self.flavor.gauges_lag or not (edge.scrape.running or edge.scrape.waiting)
            if is_empty and edge.scrape.totals.steps == before.scrape.totals.steps:
                return edge
            if edge.at - began.at > min(DRAIN_S, self.client.timeout_s):
                raise Vacuous(IN_USE)
            before = edge


@contextmanager
def running(
    workload: Workload, path: str, depth: int, bodies: list[dict[str, Any]], keep: bool = False
) -> Iterator[tuple[StreamBatch, Edge]]:
    """Send the requests to an idle server, yield their batch and the scrape from before, and let it drain."""
    empty = StreamBatch(workload.client, workload.flavor, depth, [])
    edge = empty.await_idle()
    with streaming(workload.client, path, bodies, keep) as streams:
        batch = StreamBatch(workload.client, workload.flavor, depth, streams)
        # Without its steps, which some flavors work out from the number of streams.
        batch.idle = edge._replace(scrape=replace(edge.scrape, totals=replace(edge.scrape.totals, steps=0)))
        yield batch, batch.idle
    with suppress(Vacuous):  # the window is over, and the next one checks for itself
        empty.await_idle()
