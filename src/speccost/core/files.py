"""Reading and fingerprinting users' files, and writing ours atomically."""

import hashlib
import json
import os
import shutil
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from speccost.core.errors import Refusal

LARGEST_TEXT_BYTES = 64 << 20
MOST_NESTING = 100
TOO_DEEP = f"nested deeper than the limit of {MOST_NESTING} levels"
BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


class Nesting:
    """The depth of JSON's brackets, followed through a text that comes in pieces, without parsing it."""

    def __init__(self) -> None:
        self._depth, self._unfinished = 0, b""  # the quote of an open string, and half an escape

    def exceeds_limit(self, piece: bytes) -> bool:
        # Replacing an escape by as many bytes is faster than removing it.
        unescaped = (self._unfinished + piece).replace(rb"\\", b"..").replace(rb"\"", b"..")
        # Strings without brackets go first, which leaves few parts. Every other part is inside a string.
        parts = unescaped.translate(BRACKET_STEPS, NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        self._unfinished = b'"' * (len(parts) % 2 == 0) + b"\\" * unescaped.endswith(b"\\")
        steps, start = array("b", b"".join(parts[::2])), self._depth
        self._depth += sum(steps)
        return MOST_NESTING + 1 in accumulate(steps, initial=start)


def is_too_deep(text: str) -> bool:
    """Return whether JSON text is nested past the limit. Brackets inside its strings do not count."""
    may_be = text.count("[") + text.count("{") > MOST_NESTING
    return may_be and Nesting().exceeds_limit(text.encode(errors="replace"))


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_TEXT_BYTES:
            raise Refusal(f"{path} is larger than the limit of {LARGEST_TEXT_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    if is_too_deep(text := read_text(path)):
        raise Refusal(f"{path} is {TOO_DEEP}")
    try:
        value = json.loads(text)
    except ValueError as error:
        raise Refusal(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{path} must hold one JSON object")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        shutil.copyfile(source, scratch)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def fingerprint(path: Path) -> str | None:
    """Return a digest of a file's content, or None if it cannot be read. A huge file is sampled in 64 places."""
    try:
        size, sha = path.stat().st_size, hashlib.sha256()
        with path.open("rb") as file:
            if size <= LARGEST_TEXT_BYTES:
                sha.update(file.read())
            else:
                for start in range(0, size, size // 64):
                    sha.update(os.pread(file.fileno(), 4096, start))
    except OSError:
        return None
    return digest([size, sha.hexdigest()])
