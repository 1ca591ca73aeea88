"""Numbers as people write them: 70%, 8k, and several in one string."""

import re
from collections.abc import Sequence
from typing import Any

from speccost.config.typed import Typed, as_decimal


def number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number")
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[0-9]+([,'\s][0-9]+)+", value):
        raise ValueError(f"needs one number, with a point for decimals and no other separator, not {value!r}")
    return value if (read := as_decimal(value)) is None else read


def whole(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{3})+", value):
        raise ValueError(f"needs a whole number with no thousands separator, not {value!r}")
    return number(value)


def share(value: Any) -> Any:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]*\.?[0-9]+)\s*%", value.strip())
    return float(f"{found[1]}e-2") if found else value  # dividing by 100 would round twice


def tokens(value: Any) -> Any:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]*\.?[0-9]+)[kK]", value.strip())
    return float(found[1]) * 1024 if found else value


def _is_series(numbers: list[int]) -> bool:
    """Recognise a series such as 1,10,100 or 64,128, which nobody means as one number."""
    rises = len(numbers) > 2 and numbers == sorted(numbers)
    return rises or all(each.bit_count() == 1 for each in numbers if each >= 100)


def refuse_thousands(items: Sequence[Any], are_large: bool = False) -> None:
    """Refuse items such as 4,096 that may be one number. With `are_large`, refuse even 64,128."""
    text = ""
    for item in items:
        # --config gives the items of a list as text, and does not say whether a space was between them.
        touches = item.touches_comma if isinstance(item, Typed) else are_large and isinstance(item, str)
        text += ("," if touches else ", ") + str(item)
    for run in re.findall(r"(?<![\w.])[0-9]+(?:(?:[,\s]|, (?=0[0-9]{2}\b))[0-9]+)+(?![\w.])", text):
        if not (pair := re.search(r"\b([1-9][0-9]{0,2})\D+([0-9]{3})\b", run)):
            continue
        numbers = [int(each) for each in re.findall("[0-9]+", run)]
        if are_large or re.search(r"\b0[0-9]{2}\b", run) or not _is_series(numbers):
            apart = ", ".join(map(str, numbers))
            raise ValueError(
                f"{run} may hold a thousands separator. Write one number as {pair[1]}{pair[2]}, "
                f"or several with a space after each comma, as in {apart!r}"
            )


def refuse_split_numbers(items: Sequence[Any]) -> None:
    """Refuse a number such as 4,096 that YAML has split in two, in a list that also holds text."""
    refuse_thousands([item if isinstance(item, Typed) and item.isdigit() else "_" for item in items])


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def several(value: Any, are_large: bool = False) -> list[Any]:
    """Return the items of a list, of `1,2,4` or of `1 2 4`."""
    items = listed(value)
    if are_large or len(items) == 1 or any(re.fullmatch("0[0-9]{2}", str(item)) for item in items):
        refuse_thousands(items, are_large)  # in brackets, [1,100] is two widths
    split = (re.findall(r"[^,\s]+", item) if isinstance(item, str) else [item] for item in items)
    return [part for parts in split for part in parts]
