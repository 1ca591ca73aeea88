"""Runs a command for as long as standard input stays open: python keeper.py SECRET_VARIABLE FD REMOVAL COMMAND...

The kernel closes that pipe however the parent ends, even by SIGKILL. The keeper holds the locks that it
inherits until the command and everything that it started are gone, even what left its process group.
It hands descriptor FD, unless that is empty, to the command, and keeps the secret out of its output.
Once a byte has been written to standard input, it discards the command's output.
At the end it runs the line REMOVAL, unless that is empty, to stop what a daemon runs for the command.
"""

import ctypes
import os
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

GRACE_S = 10  # for the command to end by itself once it is asked
CHILDREN_GRACE_S = 2  # for what it leaves behind
REMOVAL_TRIES, REMOVAL_S = 5, 60
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def _descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # A process shows as a zombie while its other threads still hold its memory and its GPU.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(process)
    return living


def _stop(command: subprocess.Popen[bytes]) -> None:
    def send(number: int) -> None:
        for process in _descendants():
            with suppress(psutil.Error):
                process.send_signal(number)

    send(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        command.wait(GRACE_S)
    kill_at = time.monotonic() + CHILDREN_GRACE_S
    while _descendants() and time.monotonic() < kill_at + GRACE_S:
        if time.monotonic() > kill_at:
            send(signal.SIGKILL)
        time.sleep(0.02)


def remove(removal: Sequence[str]) -> None:
    """Run the command until it succeeds. A keeper above this one may end a try, as it ends every descendant."""
    for _ in range(REMOVAL_TRIES if removal else 0):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(
                removal, stdin=subprocess.DEVNULL, capture_output=True, timeout=REMOVAL_S, check=True
            )
            return
        time.sleep(0.1)


def _poll_input(event: int, timeout_ms: int | None = None) -> bool:
    """Return whether standard input has this event. It is never read, so a byte that was sent stays visible."""
    poll = select.poll()
    poll.register(0, event)
    return any(events & event for _, events in poll.poll(timeout_ms))


def main(secret_variable: str, descriptor: str, removal: str, *words: str) -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become this process's children
    handed = [int(descriptor)] if descriptor else []
    # Should the keeper itself be killed. A container's client passes SIGTERM on, and could not pass on SIGKILL.
    last_signal = signal.SIGTERM if removal else signal.SIGKILL
    try:
        command = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=handed,
            start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, last_signal),
        )
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    done, secret = threading.Event(), os.environb.get(secret_variable.encode(), b"").strip()

    def copy_output() -> None:
        for line in command.stdout or []:
            # Asked anew for each line, so that none slips through after the parent has sent its byte.
            if not _poll_input(select.POLLIN, 0):
                with suppress(OSError):  # a full disk must not block the command
                    os.write(1, line.replace(secret, b"[key]") if secret else line)

    def stop_after(wait: Callable[[], object]) -> None:
        wait()
        done.set()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: done.set())
    (copying := threading.Thread(target=copy_output, daemon=True)).start()
    for wait in (command.wait, lambda: _poll_input(select.POLLHUP)):
        threading.Thread(target=stop_after, args=[wait], daemon=True).start()
    done.wait()
    remove(shlex.split(removal))  # at once, since a keeper above this one does not wait long
    _stop(command)
    remove(shlex.split(removal))  # the command may have been making its container until now
    copying.join(1)
    status = command.poll() or 0
    os._exit(128 - status if status < 0 else status)  # a thread may still be blocked on a pipe


if __name__ == "__main__":
    main(*sys.argv[1:])
