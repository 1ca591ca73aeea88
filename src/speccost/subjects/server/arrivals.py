"""Requests that come as a load's would, and what each of them got."""

import http.client
import json
import re
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from random import Random

from speccost.core.errors import Refusal
from speccost.subjects.server.session import Server
from speccost.subjects.server.streams import CHAT, ENDED, TEXT
from speccost.subjects.trials import Offer, Served
from speccost.traffic.fit import Fitted

MOST_OPEN = 4096
USAGE = re.compile(rb'"usage":\s*\{')


def _request(server: Server, each: Fitted, epoch: float) -> Served:
    """A fresh number opens it, since the few prompts come round again and a prefix cache would know them."""
    workload, (first, *rest) = server.workload, each.prompt.messages
    opening = first | {"content": f"{secrets.randbelow(900_000) + 100_000}. {first['content'] or ''}"}
    body = workload.natural(replace(each.prompt, messages=[opening, *rest]), each.budget)
    del body["seed"]
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection, began, times, usage = workload.client.connect(), time.perf_counter(), [], None
    try:
        for line in workload.client.send(connection, CHAT, body):
            ended = ENDED.search(line)
            if ended and ended[2]:
                raise Refusal(
                    f"a request of the load failed: {workload.client.redact(line.decode(errors='replace'))}"
                )
            if TEXT.search(line) or (ended and ended[1]):
                times.append(time.perf_counter())
            if USAGE.search(line):
                usage = json.loads(line.removeprefix(b"data:"))["usage"]
    except (OSError, http.client.HTTPException) as error:
        raise Refusal(f"a request of the load failed: {workload.client.redact(str(error))}") from None
    finally:
        connection.close()
    if not (usage and times):
        raise Refusal("the server did not say how many tokens it wrote for a request of the load")
    tokens = usage["completion_tokens"]
    ms_per_token = (times[-1] - times[0]) * 1e3 / (tokens - 1) if tokens > 1 else None
    return Served(began - epoch, usage["prompt_tokens"], tokens, (times[0] - began) * 1e3, ms_per_token)


def serve_load(server: Server, prompts: Sequence[Fitted], offer: Offer) -> list[Served]:
    """In the order of arrival. Those that have come when the time is up are waited for."""
    epoch, turns = time.perf_counter(), count()

    def request() -> Served:
        return _request(server, prompts[next(turns) % len(prompts)], epoch)

    def client() -> list[Served]:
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
