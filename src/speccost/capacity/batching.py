"""Continuous batching, from one arrival or ending to the next.

All decoding sequences advance together, so one clock counts their tokens, and a request ends when the clock
has moved by its work. Steps between two events are taken at once. Requests join in order, between steps, while
the batch, the cache and the step's budget of prompt tokens have room. Their prefill lengthens that step, or is a
step of its own where the server does not mix the two. The first token comes at its end.
"""

import math
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from numba import njit

from speccost.capacity.lengths import Floats

# A client's next request just misses the step that starts as its last one ends.
TURNAROUND_MS = 1e-3


class Scheduler(NamedTuple):
    """A replica's limits, and its steps by width: one takes base_ms + token_ms x (the sum of its contexts)."""

    base_ms: Floats
    token_ms: Floats
    least_ms: Floats
    tokens: Floats
    tier: Floats  # the row of `Requests.work` that has this width's depth
    cache_tokens: float
    prefill_tokens: int
    shares_steps: bool  # between prefill and decoding


class Requests(NamedTuple):
    arrival_ms: Floats  # infinite until a client sends it; one more infinity closes the list
    prompt: Floats
    prefill_ms: Floats
    stall_ms: Floats
    context: Floats
    work: Floats  # a row for each depth at which it may join; negative if the prefill ends it


class Timeline(NamedTuple):
    first_ms: Floats
    last_ms: Floats
    steps: Floats  # by width
    joined: int
    prefill_ms: float
    idle_ms: float
    end_ms: float


@njit(cache=True)
def serve(scheduler: Scheduler, requests: Requests, start: int, stop: int, clients: int) -> Timeline:
    """Runs until the requests from `start` to `stop` have ended. With clients, each ending sends the next one."""
    arrivals, prompts, prefills, stalls, contexts, works = requests
    base_ms, token_ms, least_ms, tokens_at, tier, cache, budget, shares_steps = scheduler
    total, left, max_width = len(prompts), stop - start, len(base_ms) - 1
    first, last, steps_at = np.zeros(total), np.zeros(total), np.zeros(max_width + 1)
    running = [(0.0, 0) for _ in range(0)]  # Numba needs the type of an empty list
    now = clock = held = prefilling = idle = 0.0
    n = head = 0
    sent = clients if clients else total
    while left:
        due, joining = arrivals[head], head
        if not n and due > now:
            idle, now = idle + due - now, due
        ms, tokens = max(base_ms[n] + token_ms[n] * held, least_ms[n]), tokens_at[n]
        if due > now or n == max_width or (n and held + contexts[head] > cache):
            steps = math.ceil((running[0][0] - clock) / tokens)
            if now < due < now + steps * ms:
                steps = math.ceil((due - now) / ms)
            now += steps * ms
            clock += steps * tokens
            steps_at[n] += steps
        else:
            stall, room = stalls[head] if n else prefills[head], budget - prompts[head]
            held += contexts[head]
            head += 1
            while (
                arrivals[head] <= now
                and prompts[head] <= room
                and n + head - joining < max_width
                and held + contexts[head] <= cache
            ):
                stall += stalls[head]
                room -= prompts[head]
                held += contexts[head]
                head += 1
            now += stall
            prefilling += stall
            if n and shares_steps:
                now += ms
                clock += tokens
                steps_at[n] += 1
            n += head - joining
            work = works[int(tier[n])]
            while joining < head:
                first[joining] = now
                heappush(running, (clock + work[joining], joining))
                joining += 1
        while n and running[0][0] <= clock:
            index = heappop(running)[1]
            last[index] = now
            held -= contexts[index]
            n -= 1
            if start <= index < stop:
                left -= 1
            if sent < total:
                arrivals[sent] = max(now, arrivals[sent - 1]) + TURNAROUND_MS
                sent += 1
    return Timeline(first, last, steps_at, head, prefilling, idle, now)
