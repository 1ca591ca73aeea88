"""The whole configuration: the shared keys, and subjects of every kind."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from speccost.config.faults import describe
from speccost.config.section import MOST_CELLS, Listed, plain_key, plain_word
from speccost.config.settings import Settings, check_one_way_to_depths
from speccost.core.errors import Refusal
from speccost.subjects.engine.keys import EngineSubject
from speccost.subjects.engine.kind import EngineKind
from speccost.subjects.kind import CellKind, Kind, LiveSubject
from speccost.subjects.prediction import PredictionKind, PredictionSubject
from speccost.subjects.python import PythonKind, PythonSubject
from speccost.subjects.records import RecordsKind, RecordsSubject
from speccost.subjects.server.credentials import without_secrets
from speccost.subjects.server.keys import ServerSubject
from speccost.subjects.server.kind import ServerKind
from speccost.subjects.variants import variants_of

Subject = EngineSubject | PythonSubject | ServerSubject | RecordsSubject | PredictionSubject
KINDS: dict[str, type[Kind[Any]]] = {
    "engine": EngineKind,
    "python": PythonKind,
    "server": ServerKind,
    "records": RecordsKind,
    "prediction": PredictionKind,
}
TELLING_KEYS = {
    "target": "engine",
    "factory": "python",
    "flavor": "server",
    "launch": "server",
    "url": "server",
    "files": "records",
}


def _with_kind(given: Any) -> Any:
    if not isinstance(given, Mapping):
        raise ValueError("needs keys and their values, such as {name: mine, target: MODEL, draft: ngram}")
    keys = {plain_key(key): value for key, value in given.items() if value is not None}
    told = {TELLING_KEYS[key] for key in keys if key in TELLING_KEYS}
    engine, predicted = EngineSubject.model_fields.keys(), PredictionSubject.model_fields.keys()
    if told == {"engine"} and keys.keys() & (predicted - engine):
        told = {"prediction"}
    elif told == {"engine"} and "hardware" in keys and not keys.keys() & (engine - predicted):
        told.add("prediction")
    choices = ", ".join(map(repr, KINDS))
    if "kind" not in keys and len(told) != 1:
        raise ValueError(f"needs the key `kind`, one of {choices}: its other keys do not tell which")
    kind = plain_word(keys["kind"]) if "kind" in keys else told.pop()
    if not (isinstance(kind, str) and kind in KINDS):
        raise ValueError(f"`kind` needs one of {choices}, not {kind!r}")
    spelled = next((key for key in given if plain_key(key) == "kind"), "kind")
    return {key: value for key, value in given.items() if key != spelled} | {"kind": kind}


class Config(Settings):
    subjects: Annotated[
        list[Annotated[Subject, Field(discriminator="kind"), BeforeValidator(_with_kind)]], Listed
    ] = Field(min_length=1)

    @model_validator(mode="after")
    def _subjects_fit(self) -> Self:
        names = Counter(subject.name.casefold() for subject in self.subjects)
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two subjects are named {twice[0]!r}")
        grids = [(each, *each.grid(self)) for each in self.subjects if isinstance(each, LiveSubject)]
        cells = self.repeats * sum(
            len(variants_of(each)) * len(widths) * len(depths) for each, widths, depths in grids
        )
        if cells > MOST_CELLS:
            raise ValueError(f"the sweep has {cells} cells; the limit is {MOST_CELLS}")
        for subject, _, depths in grids:
            check_one_way_to_depths(subject.depths, subject.max_depth)
            subject.check_depths(depths)
            given = getattr(subject, "acceptance", None)
            if given and isinstance(given.rates, list) and len(given.rates) < max(depths):
                raise ValueError(
                    f"{subject.name}: acceptance needs a rate for each of {max(depths)} draft positions"
                )
        measured = [
            each.name
            for each in self.subjects
            if isinstance(each, EngineSubject | ServerSubject | PythonSubject)
        ]
        for each in self.subjects:
            load = each.load or self.load
            if load and not (load.input_tokens or isinstance(each, EngineSubject | ServerSubject)):
                raise ValueError(
                    f"{each.name} has no prompts, so its load needs input_tokens and output_tokens"
                )
            if isinstance(each, PredictionSubject) and each.power_from not in (None, *measured):
                raise ValueError(f"{each.name}: power_from needs the name of a subject that is measured")
        return self

    def kinds(self) -> list[Kind[Any]]:
        """Returns one for each variant of each subject."""
        return [
            KINDS[each.kind](plain, self, variant)
            for each in self.subjects
            for plain, variant in variants_of(each)
        ]


def config_of(kind: Kind[Any]) -> dict[str, Any]:
    """Returns the configuration with this subject alone, with all its variants, as `parse_config` takes it."""
    options: dict[str, Any] = {"mode": "json", "exclude_defaults": True}
    shared = kind.settings.model_dump(exclude={"subjects"}, **options)
    return shared | {
        "subjects": [(kind.variant.whole if kind.variant else kind.subject).model_dump(**options)]
    }


def as_measured(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the subject that a record was made of, with those of the given keys that no cost depends on."""
    kind = KINDS[stored["kind"]]
    assert issubclass(kind, CellKind)
    free = kind.free_keys if given.get("kind") == stored["kind"] else {"name", "export", "load"}
    # Records leave these out, and nothing that only reads records uses them.
    needed: dict[str, Any] = (
        {"depth": 0} if stored.get("url") else {"files": ["stored"]} if kind is RecordsKind else {}
    )
    needed |= {"launch": without_secrets(stored["launch"])} if stored.get("launch") else {}
    return {key: value for key, value in given.items() if key in free - {"depth"}} | dict(stored) | needed


def parse_config(given: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(given)
    except ValidationError as error:
        lines = describe(error, given, Config)
        raise Refusal("the configuration is not valid:\n  " + "\n  ".join(lines)) from None
