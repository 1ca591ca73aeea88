"""Batched speculative decoding of Llama-family models, dense or with experts, on the CPU and on CUDA."""

from pathlib import Path

from speccost.core.files import digest
from speccost.engine.code import code_digest

ELSEWHERE = ("models/routing.py", "subjects/engine/prefill.py", "subjects/engine/sequences.py")


def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    """Return a digest of the code that a step or a prefill runs, and of that which picks its text and experts.

    Comments, docstrings and formatting are no part of it.
    """
    files = [file for kind in ("py", "cu", "cuh") for file in (package / "engine").rglob(f"*.{kind}")]
    files += [package / name for name in ELSEWHERE]
    return digest(
        {
            file.relative_to(package).as_posix(): code_digest(file.read_text(encoding="utf-8"), file.suffix)
            for file in files
        }
    )
