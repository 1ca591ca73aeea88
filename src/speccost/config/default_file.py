"""The config that `speccost init` writes, which serves where none is named."""

import sys
from pathlib import Path

DEFAULT_FILE = Path("speccost.yaml")


def find_default_file(directory: Path) -> Path | None:
    """Return the speccost.yaml of the run's folder, or else of the current one, and print its name."""
    for file in (directory / DEFAULT_FILE, DEFAULT_FILE):
        if file.is_file():
            print(f"Using {file}", file=sys.stderr)
            return file
    return None
