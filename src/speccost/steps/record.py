"""python -m speccost.steps.record VARIANT OUTPUT REQUEST [BLOCK]

Puts a cell's finished record, or a trace, in its place, or fails with the reason that there is none. It runs
once for each cell, so it imports next to nothing.
"""

import json
import shutil
import sys
from pathlib import Path

from speccost.core.errors import EXPLAINED, fail
from speccost.core.files import copy_file, digest

SAID = ".said"  # beside a block's outcomes, once a job has given the failure that several cells share


def record(subject: str, output: Path, request: Path, block: Path | None = None) -> str | None:
    """Returns what went wrong, or None."""
    outcomes = json.loads((block or request).read_text())
    outcome = (outcomes[subject] if block else outcomes["work"][subject]["outcomes"]).get(output.stem)
    if outcome is None:  # it is current, or not in the grid
        return (
            None if output.exists() else f"{output.stem} is not measured for {subject} in this configuration"
        )
    if block and "shared failure" in outcome:
        try:
            block.with_suffix(SAID + digest(outcome["shared failure"])).touch(exist_ok=False)
        except FileExistsError:
            sys.exit(EXPLAINED)
        return str(outcome["shared failure"])
    if "failure" in outcome:
        return str(outcome["failure"])
    source = Path(outcome["record"])
    copy_file(source, output)
    if source.parent.name == output.stem:
        shutil.rmtree(source.parent)  # with the visits that it was made from
    elif not block:
        print(f"{subject} {output.stem} (restored)")
    return None


if __name__ == "__main__":
    try:
        failure = record(sys.argv[1], *map(Path, sys.argv[2:]))
    except OSError as error:
        failure = f"cannot write {sys.argv[2]}: {error}. Mend that and run again"
    if failure:
        fail(failure)
