"""Whether a model routes its tokens to experts, so that the text changes what a step costs."""

from contextlib import suppress
from pathlib import Path

from speccost.core.errors import Refusal
from speccost.models import checkpoint

GGUF_HEAD_BYTES = 1 << 16  # the architecture's keys come before the tokenizer's


def may_have_experts(name: str | None) -> bool:
    """Return False only if the model is on this machine, is of a known architecture, and has no experts.

    `name` is a folder, a file or a hub name.
    """
    with suppress(Refusal, ValueError, OSError):
        if name and Path(name).is_file():
            with Path(name).open("rb") as file:
                head = file.read(GGUF_HEAD_BYTES)
            return not head.startswith(b"GGUF") or b".expert_used_count" in head
        if name:
            return checkpoint.cached(name).description.has_experts
    return True
