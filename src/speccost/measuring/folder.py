"""One run at a time in a results folder."""

import fcntl
import os

from speccost.core.errors import Refusal
from speccost.subjects.kind import RESULTS


def claim_folder() -> None:
    """Holds the folder until this process ends. Unlike Snakemake's own lock, this one does not outlive a kill."""
    try:
        RESULTS.mkdir(exist_ok=True)
        fcntl.flock(
            os.open(RESULTS / ".lock", os.O_CREAT | os.O_WRONLY, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise Refusal(f"another run is using {RESULTS.absolute()}. Wait for it, or use --directory") from None
    except OSError as error:
        raise Refusal(f"cannot write in {RESULTS.absolute()}: {error.strerror}") from None
