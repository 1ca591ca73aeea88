"""A digest of Python or CUDA source that ignores comments, docstrings and formatting."""

import ast
import re
from functools import cache
from typing import Any

from speccost.core.files import digest

CUDA_TOKEN = re.compile(
    r"""
    (?P<comment> //[^\n]* | /\*.*?\*/ )
    | R"(?P<fence>[^(\s]*)\(.*?\)(?P=fence)" | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | \.?\d(?:[eEpP][+-]|[\w.'])* | \w+
    | <<= | >>= | ->\*? | \.\.\. | \+\+ | -- | << | >> | && | \|\| | :: | \#\# | [-+*/%&|^!=<>]=
    | \n | \S
    """,
    re.VERBOSE | re.DOTALL,
)


@cache
def code_digest(text: str, suffix: str) -> str:
    return digest(_tree(ast.parse(text)) if suffix == ".py" else _cuda_tokens(text))


def _is_inert(node: Any, parent: ast.AST) -> bool:
    """Return whether it is a statement that does nothing, such as a docstring, or an empty part of an f-string."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    is_empty_part = isinstance(parent, ast.JoinedStr) and isinstance(node, ast.Constant) and not node.value
    return is_empty_part or isinstance(node, ast.Pass)


def _tree(node: Any) -> Any:
    """Return a syntax tree as JSON. `ast.dump` differs between versions of Python, which add empty fields."""
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {}
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            if kept := [_tree(each) for each in value if not _is_inert(each, node)]:
                fields[name] = kept
        elif value is not None and name != "kind":  # which is only the u before a string
            fields[name] = _tree(value)
    return [type(node).__name__, fields]


def _cuda_tokens(text: str) -> list[str]:
    """Return its tokens. Space counts only where it ends a directive, or parts a macro's name from a bracket."""
    tokens: list[str] = []
    text, is_directive = text.replace("\\\n", ""), False
    for match in CUDA_TOKEN.finditer(text):
        if match["comment"] or (match[0] == "\n" and not is_directive):
            continue
        takes_arguments = tokens[-2:] == ["#", "define"] and text.startswith("(", match.end())
        tokens.append(match[0] + "(" * takes_arguments)
        is_directive = match[0] == "#" or (is_directive and match[0] != "\n")
    return tokens
