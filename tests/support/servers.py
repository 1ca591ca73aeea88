"""Servers that a test starts by hand."""

import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from support.project import wait_for

STAND_IN = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, folder, port):
    def is_up():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{port}/health", timeout=5
            )
        except OSError:
            return False

    address = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*map(str, command), *address], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(is_up)
            yield server
        finally:
            server.kill()
