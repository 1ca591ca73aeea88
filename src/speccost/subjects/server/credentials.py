"""Finds secrets in a command. The command goes into records, the report and serve.sh, so it may hold none."""

import re
from collections.abc import Sequence

NAMES = r"api[-_]?key|(?:hf|access|auth)[-_]token|secret(?:[-_]access)?(?:[-_]key)?|password"
FLAG = rf"(?:--(?:[\w-]*(?:{NAMES})|token)|-hft)"
VARIABLE = r"[A-Za-z0-9_]*(?:TOKEN|_KEY|APIKEY|SECRET|PASSWORD)"
HIDDEN = "[secret]"
# The first group names the secret, and the rest of the match is its value.
PATTERNS = (
    re.compile(rf"(?<![^\s'\"=])({FLAG}[= ]|(?:-e)?{VARIABLE}=)(?![\"']?\$)\S+"),
    re.compile(rf"(?i)([\"'][\w-]*(?:{NAMES})[\"']\s*:\s*[\"'])[^\"'$]+"),  # inside JSON
    re.compile(r"(://)[^/\s:@]+:[^/\s@]+(?=@)"),
    re.compile(r"\b(hf_)[A-Za-z0-9]{30,}"),
)


def without_secrets(words: Sequence[str]) -> list[str]:
    clean, is_value = [], False
    for word in words:
        shown = HIDDEN if is_value else word
        for pattern in PATTERNS:
            shown = pattern.sub(lambda found: found[1] + HIDDEN, shown)
        clean.append(shown)
        is_value = bool(re.fullmatch(FLAG, word))
    return clean


def first_secret(words: Sequence[str]) -> str | None:
    """Return the flag or variable that holds the first secret, with its value hidden, or None."""
    clean = without_secrets(words)
    for index, (word, shown) in enumerate(zip(words, clean, strict=True)):
        if word != shown:
            return f"{clean[index - 1]} {shown}" if shown == HIDDEN else shown
    return None
