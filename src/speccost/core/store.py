"""Parquet files that carry a format version, the digest of their settings and their provenance."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from speccost.core.errors import Refusal
from speccost.core.files import digest, replacing

FORMAT_VERSION = 2
VERSION_KEY = b"speccost.format_version"
DIGEST_KEY = b"speccost.digest"
PROVENANCE_KEY = b"speccost.provenance"


class Stamp(NamedTuple):
    digest: str
    provenance: dict[str, Any]


def write_table(path: Path, table: pa.Table, stamp: Stamp) -> None:
    metadata = {
        VERSION_KEY: str(FORMAT_VERSION),
        DIGEST_KEY: stamp.digest,
        PROVENANCE_KEY: json.dumps(stamp.provenance),
    }
    with replacing(path) as scratch:
        pq.write_table(table.replace_schema_metadata(metadata), scratch, write_page_checksum=True)


def _open(path: Path) -> tuple[pq.ParquetFile, Stamp]:
    try:
        file = pq.ParquetFile(path, page_checksum_verification=True)
        metadata = file.metadata.metadata or {}
        if (version := int(metadata[VERSION_KEY])) > FORMAT_VERSION:
            raise Refusal(f"{path} has format version {version}; upgrade speccost to read it")
        return file, Stamp(metadata[DIGEST_KEY].decode(), json.loads(metadata[PROVENANCE_KEY]))
    except FileNotFoundError:
        raise Refusal(f"{path} is missing") from None
    except KeyError:
        raise Refusal(f"{path} was not written by speccost") from None
    except (OSError, ValueError, pa.ArrowException):
        raise Refusal(f"{path} is damaged or is not Parquet") from None


def read_stamp(path: Path) -> Stamp:
    return _open(path)[1]


def find_stamp(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if the file is missing or cannot be read."""
    with suppress(Refusal):
        return read_stamp(path)
    return None


def carries(path: Path, wanted: str) -> Stamp | None:
    """Returns the file's stamp, if it has this digest."""
    stamp = find_stamp(path)
    return stamp if stamp and stamp.digest == wanted else None


def read_table(path: Path) -> tuple[pa.Table, Stamp]:
    file, stamp = _open(path)
    try:
        return file.read(use_threads=False), stamp
    except (OSError, pa.ArrowException):
        raise Refusal(f"{path} is damaged") from None


def content_of(stamp: Stamp) -> str:
    """Return a digest of a measured file. The stamp stands for the whole, since it has the figures and the time."""
    return digest(stamp)
