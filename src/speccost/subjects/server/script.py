"""The line of serve.sh that starts the server. `confirm` reads it back, to run it on its own port and cards."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from speccost.core.files import read_text
from speccost.subjects.server.container import launcher_of


def exec_line(command: Sequence[str], flags: Sequence[str], file: str | None) -> str:
    """A flag that is the name `file` stands for that file in the script's folder, which is in $here."""
    path = f"$here/{file}"
    shown = launcher_of(command).showing(path) if file in flags else command
    words = [*shown, *(path if word == file else word for word in flags)]
    quoted = (
        f'"{word}"' if word.startswith(path) and word not in command else shlex.quote(word) for word in words
    )
    return f'exec {" ".join(quoted)} "$@"\n'


def read_script(script: Path, file: str | None) -> list[str]:
    words = shlex.split(read_text(script).partition("\nexec ")[2])[:-1]
    return [word.replace(f"$here/{file}", f"{script.parent.absolute()}/{file}") for word in words]
