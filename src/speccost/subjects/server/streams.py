"""Streaming requests, each read by a thread in occasional large reads.

Steps and tokens come from the server's counters, so the events are not decoded one by one. Each stream
sleeps while the kernel buffers, then takes what has come and searches it. That keeps the client's share
of the CPU small at any token rate.
"""

import http.client
import json
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from speccost.core.errors import Refusal
from speccost.subjects.server.client import Client, Rejected

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Quotes inside a JSON string are escaped, so generated text cannot match these.
TEXT = re.compile(rb'"(?:text|content|reasoning_content|reasoning|arguments)":\s*("(?:[^"\\\n]|\\.)+")')
COMPLETED = re.compile(rb'"text":')  # past its end a model may write only tokens that have no text
ENDED = re.compile(rb'"finish_reason":\s*"(\w+)"|"error":\s*([{"][^\n]{0,300})|(?:^|\n)data: \[DONE\]')
TAIL_BYTES = 1 << 16
READS_PER_S = 1000  # over all the streams


class Stream(threading.Thread):
    def __init__(self, client: Client, path: str, body: dict[str, Any], pause_s: float, keep: bool) -> None:
        super().__init__(daemon=True)
        self._client, self._path, self._body, self.pause_s, self._keep = client, path, body, pause_s, keep
        self._closing = threading.Event()
        self._socket: socket.socket | None = None
        self.received = b""  # all of it if kept, or else the tail
        self.is_decoding = False
        self.ending: str | None = None  # the finish_reason, or the error
        self.failed = False
        self.rejection: str | None = None  # the error, if the server would not take this request

    def run(self) -> None:
        try:
            with closing(self._client.connection()) as connection:
                connection.connect()
                self._socket = connection.sock
                if not self._closing.is_set():
                    with self._client.send(self._path, self._body, connection) as response:
                        self._read(response)
        except (OSError, Refusal) as error:
            self.rejection = str(error) if isinstance(error, Rejected) else None
            self.failed, self.ending = True, str(error)

    def _read(self, response: http.client.HTTPResponse) -> None:
        while self.ending is None:
            data = response.fp.read1(1 << 20)
            recent = self.received[-256:] + data
            self.received = self.received + data if self._keep else (self.received + data)[-TAIL_BYTES:]
            self.is_decoding = self.is_decoding or bool(TEXT.search(recent) or COMPLETED.search(recent))
            if not data:
                self.failed, self.ending = True, "the connection closed"
            elif (found := ENDED.search(recent)) and found[2]:
                self.failed, self.ending = True, f"the server sent an error: {self._client.quote(found[2])}"
            elif found:
                self.ending = (found[1] or b"done").decode()
            if self._closing.wait(self.pause_s):
                return

    def close(self) -> None:
        self._closing.set()
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def text(self, received_bytes: int | None = None) -> str:
        """Return the answer so far, or as it stood after this many bytes had come."""
        pieces = TEXT.findall(self.received[:received_bytes])
        return "".join(json.loads(piece.decode(errors="replace"), strict=False) for piece in pieces)


@contextmanager
def streaming(client: Client, path: str, bodies: list[dict[str, Any]], keep: bool) -> Iterator[list[Stream]]:
    pause_s = max(0.01, len(bodies) / READS_PER_S)
    streams = [Stream(client, path, body | {"stream": True}, pause_s, keep) for body in bodies]
    try:
        for stream in streams:
            stream.start()
            time.sleep(0.0005)  # a burst could overflow the server's listen queue
        yield streams
    finally:
        for stream in streams:
            stream.close()
