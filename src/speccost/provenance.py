"""Where and when a file was made."""

import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any


def here_and_now() -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "host": platform.node(),
        "speccost": version("speccost"),
        "python": platform.python_version(),
    }
