"""Whether a server's API process keeps up with its engine when clients take every token as it comes."""

import time
from itertools import pairwise

from speccost.subjects.server.batch import running
from speccost.subjects.server.session import Server

ADMIT_S, WATCH_S, SAMPLE_S = 6, 1, 0.1


def streaming_lag(server: Server, width: int, depth: int) -> float | None:
    """Return the API process's time per step over the engine's, or None if the cost window measured that."""
    workload, flavor = server.workload, server.workload.flavor
    if (plainly := flavor.forcing(server.budget, 1)) == flavor.forcing(server.budget, width):
        return None
    bodies = [body | plainly for body in workload.padded(width, workload.shortest_prompt, server.budget)]
    with running(workload, flavor.cost_path, depth, bodies) as (batch, _):
        # One that is far behind is also slow to admit requests, and shows it before all are in.
        deadline = time.monotonic() + ADMIT_S
        while not all(stream.is_decoding for stream in batch.streams) and time.monotonic() < deadline:
            time.sleep(SAMPLE_S)
        edges = [batch.next_step()]
        while edges[-1].at < edges[0].at + WATCH_S and not batch.ending():
            time.sleep(SAMPLE_S)
            edges.append(batch.next_step())
    engine_s = sum(batch.seconds(*pair) for pair in pairwise(edges))
    return (edges[-1].at - edges[0].at) / engine_s if engine_s else None
