"""A section of the configuration, and the types of its values. Unknown keys are refused."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from speccost.config import numbers
from speccost.config.free import as_json
from speccost.config.typed import as_text

MOST_WIDTH, MOST_DEPTH, MOST_CELLS, MOST_CONTEXT, MOST_LISTED = 65_536, 64, 20_000, 1 << 20, 16


def plain_word(value: Any) -> Any:
    """Return a fixed word in lower case. False becomes "off", since that is how YAML reads a bare off."""
    if not (value is False or isinstance(value, str)):
        return value
    word = str(value).strip().lower()
    return "off" if word in ("false", "no") else word


def plain_key(key: Any) -> str:
    return re.sub("[- ]", "_", str(key).strip().lower())


def also(spellings: Mapping[str, str]) -> BeforeValidator:
    """Return a validator for a fixed word that also accepts these other spellings."""
    return BeforeValidator(lambda value: spellings.get(str(word := plain_word(value)), word))


def _one_or_more(item: Any, items_of: Callable[[Any], list[Any]], is_sorted: bool = False) -> BeforeValidator:
    """Return a validator that drops duplicates and unwraps a list of one, so equal configs are stored alike."""
    adapter = TypeAdapter(list[item], config=ConfigDict(defer_build=True))

    def validate(given: Any) -> Any:
        items: list[Any] = []
        for each in adapter.validate_python(items_of(given)):
            if each not in items:
                items.append(each)
            if len(items) > MOST_LISTED:
                raise ValueError(f"takes at most {MOST_LISTED} items")
        if not items:
            raise ValueError("must not be empty")
        return items[0] if len(items) == 1 else sorted(items) if is_sorted else items

    return BeforeValidator(validate)


def _drafters(given: Any) -> list[Any]:
    drafters = []
    for item in numbers.listed(given):
        # A file's name may hold a comma. Path.exists would raise on a text that is too long for a name.
        if isinstance(item, str) and "," in item and not os.path.exists(item):  # noqa: PTH110
            drafters += [name.strip() for name in item.split(",") if name.strip()]
        else:
            drafters.append(item)
    return drafters


Word, Listed = BeforeValidator(plain_word), BeforeValidator(numbers.listed)
Several = BeforeValidator(lambda value: numbers.several(value))
Whole = Annotated[int, BeforeValidator(numbers.whole)]
Real = Annotated[float, BeforeValidator(numbers.number)]
Share = Annotated[Real, BeforeValidator(numbers.share)]
Verbatim = Annotated[str, BeforeValidator(as_text)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(as_text)]
FreeKeys = Annotated[dict[str, Any], BeforeValidator(as_json)]
DrafterName = Annotated[
    Text, AfterValidator(lambda name: name.lower() if name.lower() in ("ngram", "mtp") else name)
]
Drafters = Annotated[str | list[str], _one_or_more(DrafterName, _drafters)]
ServerDrafters = Annotated[
    str | dict[str, Any] | list[str | dict[str, Any]], _one_or_more(DrafterName | FreeKeys, _drafters)
]
Rate = Annotated[Share, Field(ge=0, le=1)]
Depth = Annotated[Whole, Field(ge=0, le=MOST_DEPTH)]
Context = Annotated[Whole, Field(ge=4, le=MOST_CONTEXT), BeforeValidator(numbers.tokens)]
Contexts = Annotated[
    int | list[int],
    _one_or_more(Context, lambda given: numbers.several(given, are_large=True), is_sorted=True),
]
Widths = Annotated[
    list[Annotated[Whole, Field(ge=1, le=MOST_WIDTH)]],
    Several,
    Field(min_length=1),
    AfterValidator(lambda widths: sorted(set(widths))),
]
Depths = Annotated[list[Depth], Several, Field(min_length=1), AfterValidator(lambda ks: sorted({0, *ks}))]
Metric = Annotated[Literal["latency", "energy", "stall", "memory"], Word]
PerMetric = dict[Metric, Annotated[Share, Field(ge=0, le=1e6)]]


class Section(BaseModel):
    """A mapping in the config. Its keys may be in any letter case, and one whose value is null is left out."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True, extra="forbid"
    )

    @model_validator(mode="before")
    @classmethod
    def _plain_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        keys: dict[str, Any] = {}
        for spelled, value in given.items():
            key = plain_key(spelled)
            if key not in cls.model_fields:
                # pydantic reports it among all other faults, and the report then has the keys to suggest.
                keys[str(spelled)] = list(cls.model_fields)
            elif key in keys:
                raise ValueError(f"{key!r} is given twice, in different spellings")
            else:
                keys[key] = value
        return {key: value for key, value in keys.items() if value is not None}
