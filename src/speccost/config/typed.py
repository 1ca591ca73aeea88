"""Values as they were typed. YAML guesses a type from the spelling; here the key that takes the value decides."""

import re
from collections.abc import Mapping
from typing import Any

DECIMAL = r"[-+]?(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


class Typed(str):
    """The text of a scalar that had no quotes."""

    guess: Any  # what YAML makes of it
    line: int
    touches_comma: bool  # as 096 does in [4,096]


def as_text(value: Any) -> Any:
    """Return a scalar as text. Refuse one such as 3.10 or `on`, if its spelling was lost when it was parsed."""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if isinstance(value, Mapping | list | tuple):
        return value
    raise ValueError(f"needs text, but was read as {'nothing' if value is None else value}: put it in quotes")


def as_decimal(text: str) -> int | float | None:
    if not re.fullmatch(DECIMAL, text.strip()):
        return None
    return float(text) if re.search("[.eE]", text) else int(text)
