"""Turns pydantic's validation errors into messages that name the key and what it needs."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from speccost.config.section import Section, plain_key
from speccost.config.typed import as_decimal

NEAR = 0.7  # difflib's ratio, from which a key counts as a misspelling of another
NEEDS = {
    "int": "needs a whole number",
    "float": "needs a number",
    "finite_number": "needs a finite number",
    "bool": "needs true or false",
    "string": "needs text",
    "list": "needs a list, such as [a, b]",
    "dict": "needs keys and their values",
    "model": "needs keys and their values",
    "literal_error": "needs {expected}",
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be below {lt}",
    "less_than_equal": "must be at most {le}",
    "string_too_short": "must not be empty",
    "too_short": "must not be empty",
    "too_long": "takes at most {max_length} items",
}


def _sections(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for part in get_args(annotation):
        yield from _sections(part)


def _homes(key: str, section: type[Section], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the paths to the sections that have this key. A subject's path starts with `subjects` and its kind."""
    if kind := section.model_fields.get("kind"):
        path += get_args(kind.annotation)
    if key in section.model_fields:
        yield path
        return
    for name, field in section.model_fields.items():
        for inner in _sections(field.annotation):
            yield from _homes(key, inner, (*path, name))


def _where_it_goes(key: str, root: type[Section]) -> str | None:
    if not (homes := list(_homes(key, root))):
        return None
    home = min(homes, key=len)
    if home[:1] != ("subjects",):
        return f"under `{'.'.join(home)}` at the top level" if home else "at the top level, with no indent"
    kinds = " or ".join(each[1] for each in homes if each[2:] == home[2:])
    under = f"under `{'.'.join(home[2:])}` " if home[2:] else ""
    return f"{under}in an entry of `subjects`, of kind {kinds}"


def _path(fault: ErrorDetails, given: Any) -> str:
    """Return the fault's place as the user wrote it, without the type names and indices that pydantic adds."""
    path = ""
    for step in fault["loc"][: -1 if fault["type"] == "extra_forbidden" else None]:
        if isinstance(given, list | tuple) and isinstance(step, int) and step < len(given):
            path, given = f"{path}[{step}]", given[step]
        elif isinstance(given, Mapping) and isinstance(step, str):
            keys = {plain_key(key): value for key, value in given.items()}
            if plain_key(step) in keys:
                path, given = f"{path}.{step}", keys[plain_key(step)]
    return path.lstrip(".")


def _unknown_key(spelled: str, known: list[str], root: type[Section]) -> str:
    if place := _where_it_goes(key := plain_key(spelled), root):
        return f"`{key}` goes {place}"
    nearest = difflib.get_close_matches(key, known, 1, NEAR)
    return f"unknown key {spelled!r}" + (f"; the nearest is {nearest[0]!r}" if nearest else "")


def _problem(fault: ErrorDetails, root: type[Section]) -> str:
    kind, value, context = fault["type"], fault["input"], fault.get("ctx", {})
    if kind == "missing":
        return f"needs the key `{fault['loc'][-1]}`"
    if kind == "extra_forbidden":
        return _unknown_key(str(fault["loc"][-1]), value, root)
    if kind == "value_error":
        return str(context["error"])
    limits = {name: f"{limit:g}" if isinstance(limit, float) else limit for name, limit in context.items()}
    need = NEEDS.get(kind, NEEDS.get(kind.partition("_")[0], "needs another value")).format(**limits)
    if isinstance(value, Mapping | list) or value == "":
        return need
    if isinstance(value, str) and (number := as_decimal(value)) is not None:
        value = number
    problem = f"{need}, not {'nothing' if value is None else repr(value)}"
    if 1 in (context.get("le"), context.get("lt")) and isinstance(value, int | float) and 1 < value <= 100:
        return f"{problem}. A share is written as {value / 100:g}, or as {value:g}%"
    return problem


def describe(error: ValidationError, given: Any, root: type[Section] = Section) -> list[str]:
    """Return a line for each fault in `given`. A misplaced key is looked for among the sections of `root`."""
    faults = [(_path(fault, given), fault) for fault in error.errors()]
    # A key that takes several forms fails in each. The form that was meant is the one with another complaint.
    specific = [path for path, fault in faults if not fault["type"].endswith("_type")]
    lines = [
        f"{path or 'config'}: {_problem(fault, root)}"
        for path, fault in faults
        if not fault["type"].endswith("_type")
        or not any(each == path or each.startswith(f"{path}[") for each in specific)
    ]
    return list(dict.fromkeys(lines))
