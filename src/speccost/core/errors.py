"""The errors that reach users as a message, without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

EXPLAINED = 3  # the exit status of a job that has said what went wrong
IN_REFERENCE = "That was in its k=0 reference."
REFUSED_DEPTH = "the server does not start at this depth"


def fail(message: object) -> NoReturn:
    """Ends a job."""
    sys.stderr.write(f"error: {message}\n")  # in one write, as jobs fail side by side
    sys.exit(EXPLAINED)


class Refusal(Exception):
    """Something the user can mend. The message says what and how."""


@contextmanager
def naming(name: object) -> Iterator[None]:
    """Puts the name of what is at fault before a refusal's message."""
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{name}: {error}") from None


class Infeasible(Exception):
    """The cell does not fit. That is a result, and is recorded."""


class OutOfMemory(Infeasible):
    """It counts only in a process that has measured nothing else, whose leftovers could be the cause."""


class Vacuous(Refusal):
    """A window that ran, but did not measure a steady step."""


class Disturbed(Vacuous):
    """A window spoiled from outside, which may succeed if taken again."""
