"""Reads config files a second time, for what Snakemake's reading loses: the typed text, and keys given twice."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
import yte
from yte.exceptions import YteError

from speccost.config.typed import Typed
from speccost.core.errors import Refusal
from speccost.core.files import MOST_NESTING, TOO_DEEP, read_text

MOST_ALIASED = 1_000_000  # characters that a file's aliases may stand for, in all


class _Loader(yaml.SafeLoader):
    """A YAML loader that keeps each bare scalar's text, and refuses repeated keys and unbounded nesting."""

    def __init__(self, file: Path) -> None:
        self.file, self.text, self._level, self._aliased = file, read_text(file), 0, 0
        self._extents: dict[Any, tuple[int, int]] = {}  # each node's levels and characters, aliases expanded
        try:
            json.loads(self.text)
            self.is_json = True
        except (ValueError, RecursionError) as error:
            self.is_json = isinstance(error, RecursionError)  # compose_node then refuses it
        # JSON is YAML but for its tabs.
        super().__init__(self.text.replace("\t", " ") if self.is_json else self.text)

    def _refusal(self, at: Any, problem: str) -> Refusal:
        return Refusal(f"{self.file} line {at.start_mark.line + 1}: {problem}")

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if self._level > MOST_NESTING:
            raise self._refusal(event, TOO_DEEP)
        self._level += 1
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise self._refusal(event, f"*{event.anchor} is used inside its own anchor, &{event.anchor}")
            self._aliased += self._extents[node][1]
            if self._aliased > MOST_ALIASED:
                raise self._refusal(event, f"aliases expand past the limit of {MOST_ALIASED:,} characters")
        elif isinstance(node, yaml.ScalarNode):
            self._extents[node] = 0, 1 + len(node.value)
        else:
            children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            levels, characters = zip((0, 1), *map(self._extents.__getitem__, children), strict=True)
            self._extents[node] = 1 + max(levels), sum(characters)
        if self._level + self._extents[node][0] > MOST_NESTING:
            raise self._refusal(event, TOO_DEEP)
        return node

    def _touches_comma(self, node: yaml.Node) -> bool:
        return not self.is_json and self.text.endswith(",", 0, node.start_mark.index)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Here merge keys are not yet expanded, so a key that overrides a merged one is not a repeat.
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in lines:
                raise self._refusal(key, f"{key.value!r} is given twice, first on line {lines[key.value]}")
            if key.value.isdigit() and value.value == "" and self._touches_comma(key):
                mend = "Write a number without separators, and a list in [ ]"
                raise self._refusal(key, f"inside {{ }} the comma before {key.value} ends the value. {mend}")
            lines[key.value] = key.start_mark.line + 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError):  # such as a date in month 13, or `!!bool maybe`
            raise self._refusal(node, f"YAML cannot read {node.value}; put it in quotes") from None
        if not isinstance(node, yaml.ScalarNode) or node.style or not node.value:
            return value
        if self.text.startswith("!", node.start_mark.index):  # a tag states the type
            return value
        typed = Typed(node.value)
        typed.guess, typed.line = value, node.start_mark.line + 1
        typed.touches_comma = self._touches_comma(node)
        return typed


def _load(file: Path) -> tuple[Any, Callable[[], Any]]:
    """Return the file's content with its typed text, and a function that reads it as Snakemake does."""
    try:
        loader = _Loader(file)
        read = json.loads if loader.is_json else partial(yte.process_yaml, require_use_yte=True)
        return loader.get_single_data(), partial(read, loader.text)
    except yaml.YAMLError as error:
        raise Refusal(f"{file} is not valid YAML: {error}") from None


def _parts(tree: Any) -> Iterator[Any]:
    yield tree
    for part in tree.values() if isinstance(tree, Mapping) else tree if isinstance(tree, list) else ():
        yield from _parts(part)


def _with_text(value: Any, written: Any) -> Any:
    """Return the value, with the typed text put back wherever the value is still the file's."""
    if isinstance(value, Mapping) and isinstance(written, Mapping):
        keys = {getattr(key, "guess", key): key for key in written}
        # A key whose value is null is left out, also one that takes text.
        return {
            keys.get(key, key): item
            if item is None or key not in keys
            else _with_text(item, written[keys[key]])
            for key, item in value.items()
        }
    if isinstance(value, list) and isinstance(written, list) and len(value) == len(written):
        return list(map(_with_text, value, written))
    return written if isinstance(written, Typed) and repr(written.guess) == repr(value) else value


def _count_restored(given: Mapping[str, Any], written: Mapping[str, Any]) -> int:
    """Return how many of the given values would get their text back from this part of a file."""
    shared = {key: given[key] for key in written if key in given}
    pairs = zip(_parts(shared), _parts(_with_text(shared, written)), strict=True)
    return sum(isinstance(after, Typed) and not isinstance(before, Typed) for before, after in pairs)


def _refuse_lost_text(given: Mapping[str, Any], file: Path, written: Any) -> None:
    """Refuse a number such as 010 that a template or a parent workflow moved to where its text is not found."""
    nested = (part for value in given.values() if not isinstance(value, int) for part in _parts(value))
    bare = {part for part in nested if type(part) is int}
    for part in _parts(written):
        is_bare = isinstance(part, Typed) and type(part.guess) is int and part.guess in bare
        if is_bare and str(part.guess) != part:
            raise Refusal(f"{file} line {part.line}: YAML reads {part} as {part.guess}; put it in quotes")


def as_typed(given: Mapping[str, Any], files: Iterable[str | Path]) -> Mapping[str, Any]:
    """Return Snakemake's merged config with the typed text of its files put back. An earlier file wins."""
    # A pipe cannot be read twice.
    trees = {file: _load(file)[0] for file in map(Path, files) if file.is_file()}
    for tree in trees.values():
        # A module is given only a part of the file, and is not told which.
        sections = [part for part in _parts(tree) if isinstance(part, Mapping)]
        given = _with_text(given, max(sections, key=partial(_count_restored, given), default={}))
    for file, tree in trees.items():
        _refuse_lost_text(given, file, tree)
    return given


def read_config(file: Path) -> Mapping[str, Any]:
    """Return the config that the workflow gets from this file."""
    written, read = _load(file)
    if not isinstance(written, dict | None):
        raise Refusal(f"{file} must hold keys and their values")
    try:
        given: Mapping[str, Any] = _with_text(read(), written) if written else {}
    except (YteError, yaml.YAMLError) as error:
        raise Refusal(f"{file}: {error}") from None
    _refuse_lost_text(given, file, written)
    return given
