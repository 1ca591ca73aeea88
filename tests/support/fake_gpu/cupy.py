"""A CuPy that passes the install check, unless FAKE_CUPY says that it is missing."""

import os
from types import SimpleNamespace

if os.environ.get("FAKE_CUPY") == "missing":
    raise ModuleNotFoundError("No module named 'cupy'")
cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 1))
