"""Gives SGLang its API key in a private file. Any user can read a command line, and it takes no key from a variable."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

from speccost.subjects.server.arguments import words_of
from speccost.subjects.server.container import launcher_of
from speccost.subjects.server.line import Line

# SGLang's own words, as when a script runs it in a container or as another user, or names a --config file of its own.
UNREAD = re.compile(
    r"Config file not found|Multiple config files|Permission denied: '\S*speccost-\w+\.yaml'"
    r"|argument --api-key|incompatible with --api-key"
)
OPEN = "The server could not take its API key, so this machine's other users can send it requests."


@contextmanager
def with_key_file(line: Line, key: str) -> Iterator[Line]:
    """Yields the line with that file as its --config. SGLang takes only one, so the user's own is written out."""
    with NamedTemporaryFile("w", prefix="speccost-", suffix=".yaml") as file:  # only its owner can read it
        file.write(json.dumps({"api-key": key}))
        file.flush()
        words = [*line.launcher.head, *words_of(line.with_file_written_out()), "--config", file.name]
        yield Line(line.flavor, launcher_of(launcher_of(words).showing(file.name)))
