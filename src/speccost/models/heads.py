"""What kind of drafter a name stands for."""

from contextlib import suppress
from typing import Any

from speccost.core.errors import Refusal
from speccost.models import checkpoint
from speccost.models.keys import head_kind

BUILT_IN = ("ngram", "mtp")


def _config(name: str, download: bool) -> dict[str, Any]:
    if download:
        with suppress(Refusal, ValueError):
            checkpoint.fetch_config(name)
    with suppress(Refusal, ValueError):  # a GGUF file, or a name that only the server can resolve
        return checkpoint.cached(name).config
    return {}


def drafter_kind(name: str, download: bool = False) -> str:
    """Return one of BUILT_IN or keys.HEADS, or "model", judging by config.json or else by the name."""
    if name in BUILT_IN:
        return name
    config = {} if name.lower().endswith(".gguf") else _config(name, download)
    return head_kind(config, name) or "model"
