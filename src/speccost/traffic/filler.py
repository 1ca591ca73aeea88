"""Real text of any length, to bring a sequence up to a context.

It is Python's language reference, which every installation has. The user's own prompts would not do: a file
of templated prompts put before one of them hands an n-gram drafter matches that no real request has.
"""

from functools import cache


@cache
def _text() -> str:
    from pydoc_data.topics import topics

    # Some topics hold others whole.
    paragraphs = (" ".join(each.split()) for name in sorted(topics) for each in topics[name].split("\n\n"))
    return "\n\n".join(
        each for each in dict.fromkeys(paragraphs) if each and not each.startswith(("+-", "|"))
    )


def filler(characters: int) -> str:
    """Return this much text. It always starts the same, so that a prefix cache serves every length."""
    return (_text() * (characters // len(_text()) + 1))[:characters]
