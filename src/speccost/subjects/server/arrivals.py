"""Sends a load's requests to a server, and times each one."""

import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from random import Random

from speccost.core.errors import Refusal
from speccost.subjects.server.session import Server
from speccost.subjects.server.streams import CHAT, ENDED, TEXT
from speccost.subjects.server.workload import Workload, fresh
from speccost.subjects.trials import ReplicaLoad, ServedRequest
from speccost.traffic.fit import Fitted

MOST_OPEN = 4096
USAGE = re.compile(rb'"usage":\s*\{')


def _request(workload: Workload, each: Fitted, epoch: float) -> ServedRequest:
    # The few prompts come round again, and a prefix cache would know them.
    first, *rest = each.prompt.messages
    opening = first | {"content": fresh(first["content"] or "")}
    body = workload.natural(replace(each.prompt, messages=[opening, *rest]), each.budget)
    del body["seed"]
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, times, usage = time.perf_counter(), [], None
    with workload.client.send(CHAT, body) as response:
        for line in response:
            ended = ENDED.search(line)
            if ended and ended[2]:
                raise Refusal(f"the server sent an error under load: {workload.client.quote(ended[2])}")
            if TEXT.search(line) or (ended and ended[1]):
                times.append(time.perf_counter())
            if USAGE.search(line):
                usage = json.loads(line.removeprefix(b"data:"))["usage"]
    if not (usage and times):
        raise Refusal("the server's reply under load has no `usage`, so its tokens cannot be counted")
    tokens = usage["completion_tokens"]
    ms_per_token = (times[-1] - times[0]) * 1e3 / (tokens - 1) if tokens > 1 else None
    return ServedRequest(
        began - epoch, usage["prompt_tokens"], tokens, (times[0] - began) * 1e3, ms_per_token
    )


def serve_load(server: Server, prompts: Sequence[Fitted], offer: ReplicaLoad) -> list[ServedRequest]:
    """Return the requests' timings in order of arrival. Those still running at the end are waited for."""
    epoch, turns = time.perf_counter(), count()

    def request() -> ServedRequest:
        return _request(server.workload, prompts[next(turns) % len(prompts)], epoch)

    def client() -> list[ServedRequest]:
        served = [request()]
        while time.perf_counter() - epoch < offer.seconds:
            served.append(request())
        return served

    with ThreadPoolExecutor(MOST_OPEN) as pool:
        if offer.concurrency:
            clients = [pool.submit(client) for _ in range(offer.concurrency)]
            return sorted(each for done in clients for each in done.result())
        rng, due, sent = Random(server.workload.seed), 0.0, []
        while due < offer.seconds:
            time.sleep(max(epoch + due - time.perf_counter(), 0))
            sent.append(pool.submit(request))
            due += rng.expovariate(offer.requests_per_second or 0)
        return sorted(each.result() for each in sent)
