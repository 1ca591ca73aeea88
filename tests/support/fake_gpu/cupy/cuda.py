"""Streams, events and graphs.

Work runs as late as CUDA allows: when its own stream is waited for. So a missing wait shows as a wrong result.
"""

import time
import weakref
from collections.abc import Callable, Collection
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

from cupy._card import (
    CAPTURE_INVALIDATED,
    ILLEGAL_ADDRESS,
    NOT_IN_CAPTURE,
    NOT_READY,
    OUT_OF_MEMORY,
    OVERHEAD,
    CUDADriverError,
    CUDARuntimeError,
    card,
)

INVALID_HANDLE = 400
streams, _handles = (
    {},
    count(0x7F00_0000_0010, 16),
)  # as large as real ones, so that one cut to 32 bits is lost


class Work(NamedTuple):
    run: Callable[[], object] | None
    blocks: Collection = ()
    seconds: float = 2e-6  # made up


def refuse_in_capture(what):
    """CUDA spoils the capture too. CuPy's relaxed mode lets an allocation pass, but a graph would not own it."""
    for stream in streams.values():
        if stream.captured is not None:
            stream.is_spoiled = True
            raise CUDARuntimeError(NOT_IN_CAPTURE, f"{what} is not permitted while a stream is capturing")


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_handles)
        self.captured, self.is_spoiled, self.clock, self._queued = None, False, 0, []
        streams[self.ptr] = self

    def use(self):
        global _current
        _current = self
        return self

    def submit(self, work):
        card()
        (self._queued if self.captured is None else self.captured).append(work)

    @property
    def done(self):
        return not self._queued

    def synchronize(self):
        refuse_in_capture("a wait")
        queued, self._queued, self.clock = self._queued, [], time.perf_counter()
        for work in queued:
            if work.run:
                work.run()
            self.clock = max(self.clock + work.seconds, time.perf_counter())
        if (left := self.clock - time.perf_counter()) > 1e-4:
            time.sleep(left)

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        refuse_in_capture("a second capture")
        self.captured, self.is_spoiled = [], False

    def end_capture(self):
        nodes, self.captured = self.captured, None
        if self.is_spoiled:
            raise CUDARuntimeError(
                CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"
            )
        return Graph(nodes)


_current = Stream(null=True)


def get_current_stream():
    return _current


class Graph:
    """As CuPy's, it is instantiated when its capture ends, and keeps no array alive."""

    def __init__(self, nodes):
        if not card().take("graph"):
            raise CUDARuntimeError(OUT_OF_MEMORY)
        weakref.finalize(self, lambda: setattr(card(), "used", card().used - OVERHEAD["graph"]))
        runs, blocks = (
            [node.run for node in nodes if node.run],
            {each for node in nodes for each in node.blocks},
        )
        self._work = Work(lambda: [run() for run in runs], blocks, sum(node.seconds for node in nodes))

    def launch(self, stream=None):
        refuse_in_capture("the launch of a graph")
        if any(block.is_freed for block in self._work.blocks):
            raise CUDARuntimeError(ILLEGAL_ADDRESS, "a graph uses an array that was freed")
        (stream or _current).submit(self._work)


class Event:
    _reached = None  # a list, which gets the time

    def record(self, stream=None):
        stream, reached = stream or _current, []
        # One that is recorded in a capture only orders the graph's nodes, and has no time.
        self._reached = reached if stream.captured is None else None
        stream.submit(Work(lambda: reached.append(stream.clock)))


def get_elapsed_time(start_event, end_event):
    times = start_event._reached, end_event._reached
    if None in times:
        raise CUDARuntimeError(INVALID_HANDLE, "an event was not recorded outside a capture")
    if not all(times):
        raise CUDARuntimeError(NOT_READY, "an event has not been reached")
    return (times[1][0] - times[0][0]) * 1e3


class Device:
    def __init__(self):
        self.compute_capability = "{}{}".format(*card().settings["capability"])
        self.attributes = {"MultiProcessorCount": card().settings["processors"]}


driver = SimpleNamespace(CUDADriverError=CUDADriverError)
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=lambda: 1,
    memGetInfo=lambda: (card().total - card().used, card().total),
)
