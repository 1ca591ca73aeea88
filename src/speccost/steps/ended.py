"""python -m speccost.steps.ended STATUS STEP STACK

Follows a step that failed while it held a device, and says so if it timed out.
"""

import sys
from pathlib import Path

from speccost.core.errors import fail
from speccost.steps.request import Request
from speccost.timing.watchdog import explain_timeout

if __name__ == "__main__":
    status, step, stack = sys.argv[1:]
    if timeout := explain_timeout(Path(stack)):
        fail(f"{step} {timeout}\nRun again: {Request.read().again}")
    sys.exit(int(status))
