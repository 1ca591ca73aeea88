"""The files of this machine that a server's command and drafter name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from speccost.core.files import digest, fingerprint
from speccost.subjects.server.flavor import Keys

MODEL_FILES = (".json", ".safetensors", ".gguf", ".bin", ".pt", ".jinja", ".model")


def names_in(launch: Sequence[str], draft: str | Keys | None) -> list[str]:
    """Returns every word that could be a path. One may be a shell line, a flag with its value, or a mount."""
    words = [*launch, *(draft.values() if isinstance(draft, dict) else [draft])]
    texts = [word for word in words if isinstance(word, str)]
    return sorted({name for word in texts for name in (word, *re.split(r"[\s=:]", word)) if name})


def any_is_relative(names: Sequence[str]) -> bool:
    return any(not name.startswith("/") and os.path.lexists(name) for name in names)


def model_fingerprint(path: Path) -> str | None:
    """Returns None for a word that names no model."""
    try:
        if (path / "config.json").is_file() or (path / "params.json").is_file():
            return digest(
                {file.name: fingerprint(file) for file in path.iterdir() if file.suffix in MODEL_FILES}
            )
    except OSError:  # such as a word too long to be a path
        return None
    return fingerprint(path) if path.suffix in (".gguf", ".yaml", ".yml", ".jinja") else None
