"""HTTP to one server: a fresh connection each time, no proxy, no redirect, and a bound on every wait."""

import http.client
import json
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from speccost.core.errors import Refusal, Vacuous
from speccost.traffic.prompts import WITHHELD

LONGEST_REPLY = 32 << 20
# A match is reported in the fixed words on the right, never in the server's.
KNOWN_CAUSES = {
    "tool choice requires": "this tool choice requires a tool-call parser on the server",
    "context (length|size)|max_model_len|maximum model length": "the request exceeds the server's context length",
    "chat template|roles must alternate": "the chat template is missing or does not accept the messages",
    "out of memory": "the server is out of memory",
}


class Unreachable(Vacuous):
    """The server gave no reply, or failed with a 5xx status."""


class Rejected(Refusal):
    """The server will not take this request, as when it exceeds the context, but may take others."""


@dataclass(frozen=True)
class Metrics:
    """One /metrics page."""

    lines: list[str]
    wanted: dict[str, str] = field(default_factory=dict)

    def only(self, **labels: str) -> Self:
        """Return the page without the series that have other values for these labels."""
        return replace(self, wanted=labels)

    def series(self, name: str, **labels: str) -> list[Any]:
        # Only this name's lines are parsed: a whole page can take longer than a step.
        lines = "".join(f"{line}\n" for line in self.lines if line.startswith((f"{name}{{", f"{name} ")))
        samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
        return [
            sample
            for sample in samples
            if labels.items() <= sample.labels.items()
            and all(sample.labels.get(key, value) == value for key, value in self.wanted.items())
        ]

    def get(self, name: str, **labels: str) -> float | None:
        """Return the sum of the matching series, or None if there is none."""
        series = self.series(name, **labels)
        return sum(sample.value for sample in series) if series else None

    def count(self, name: str, **labels: str) -> float:
        """Return that sum, or 0: some counters are missing from the page until they first move."""
        return self.get(name, **labels) or 0

    def refuse_replicas(self, name: str, label: str) -> None:
        if len({sample.labels.get(label) for sample in self.series(name)}) > 1:
            raise Refusal("the server is data-parallel, so it has no single step to time. Run one engine")


class Client:
    def __init__(self, url: str, key_variable: str, timeout_s: float, keep_text: bool = False) -> None:
        self.url, self.timeout_s = url.rstrip("/").removesuffix("/v1"), timeout_s
        self._variable, self._keep_text = key_variable, keep_text
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise Refusal(f"${key_variable} holds characters that an API key cannot have")

    def quote(self, said: bytes) -> str:
        """Return what a message may show of the server's words. All such text must pass through here."""
        text = said.decode(errors="replace")
        if self._keep_text:
            return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:400]
        causes = [cause for pattern, cause in KNOWN_CAUSES.items() if re.search(pattern, text, re.I)]
        return " ".join([*causes[:1], f"(the server's message {WITHHELD})"])

    def connection(self) -> http.client.HTTPConnection:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        return kind(parts.netloc, timeout=self.timeout_s)

    @contextmanager
    def send(
        self, path: str, body: Any, connection: http.client.HTTPConnection | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield the reply to a POST of `body`, or to a GET if that is None. Any failure raises a Refusal."""
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(connection or self.connection()) as connection:
                connection.request(method, urlsplit(self.url).path + path, data, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(path, response.status, response.read(1 << 16))
                    yield response
        except (OSError, http.client.HTTPException) as error:
            # The error for a malformed reply holds the reply's text.
            cause = error if isinstance(error, OSError) else f"invalid HTTP {self.quote(str(error).encode())}"
            raise Unreachable(f"the server at {self.url} did not answer {path}: {cause}") from None

    def _refusal(self, path: str, status: int, said: bytes) -> Refusal:
        message = f"{self.url}{path} answered {status}: {self.quote(said)}"
        if status in (401, 403):
            return Refusal(f"{message}. Put its API key in ${self._variable}.")
        if status in (400, 413, 422):
            return Rejected(message)
        return Unreachable(message) if status in (500, 502, 503, 504) else Refusal(message)

    def text(self, path: str, body: Any = None) -> str:
        with self.send(path, body) as response:
            return response.read(LONGEST_REPLY).decode(errors="replace")

    def json(self, path: str, body: Any = None) -> Any:
        try:
            return json.loads(self.text(path, body))
        except ValueError:
            raise Refusal(f"{self.url}{path} did not answer with JSON; is `flavor` right?") from None

    def metrics(self) -> Metrics:
        return Metrics(self.text("/metrics").splitlines())
