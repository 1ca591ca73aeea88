"""A sweep made of whatever cells are stored, of any format, for rebuilding tables with nothing else at hand.

The records of one digest and generation belong together. Of those groups it takes the one that comes nearest
to the configuration, and says how it differs.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from speccost.core.errors import Refusal
from speccost.core.files import digest
from speccost.core.record import Key, differences
from speccost.core.store import Stamp, find_stamp, read_table
from speccost.core.words import listed
from speccost.measuring.history import RECORD, History, StoredCell, key_of, read_stored
from speccost.measuring.study import Study
from speccost.measuring.sweep import Sweep
from speccost.subjects.config import as_measured, config_of, parse_config

Group = dict[Key, StoredCell]
FORMAT_1_DEFAULTS = {"subject.context": 256, "subject.output_tokens": 1024}


def stored_facts(sweep_stamp: Stamp | None) -> dict[str, Any]:
    provenance = sweep_stamp.provenance if sweep_stamp else {}
    # Format 1 had them beside the other keys.
    facts: dict[str, Any] = provenance.get("facts", {"workloads": provenance.get("workloads")})
    return facts


def _groups(folder: Path, history: Path) -> list[Group]:
    groups: dict[tuple[str, int], Group] = {}
    own = "cells/n*.parquet", f"unfinished/*/n*/{RECORD}.parquet"
    for found in (history.glob("*/n*.parquet"), *map(folder.glob, own)):
        for stored in filter(None, map(read_stored, sorted(found))):
            if key := key_of(stored.path):
                groups.setdefault((stored.cell.digest, stored.cell.generation), {})[key] = stored
    return [group for group in groups.values() if any(each.cell.setup for each in group.values())]


def _whole_grid(group: Group, wanted: set[Key]) -> Group:
    """Returns the most cells that leave no hole: of the wanted ones if there are any such, or else of all."""
    for keys in (wanted.intersection(group), set(group)):
        present, grids = {key[:2] for key in keys}, []
        for depth in {key.k for key in keys}:
            widths = {
                n
                for n, _ in present
                if all((n, k) in present for k in {0, *(k for _, k in present if k <= depth)})
            }
            grids.append(
                (depth > 0 and bool(widths), {key for key in keys if key.n in widths and key.k <= depth})
            )
        if grid := max(grids, key=lambda each: (each[0], len(each[1])), default=(False, set()))[1]:
            return {key: group[key] for key in sorted(grid)}
    return {}


def _settings(group: Group) -> dict[str, Any]:
    return next(each.cell.settings for each in group.values() if each.cell.setup)


def _age(group: Group) -> tuple[str, int]:
    return max((each.cell.run.get("time", ""), each.cell.generation) for each in group.values())


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    parts = {name: part if isinstance(part, dict) else {"": part} for name, part in settings.items()}
    return {f"{name}.{key}".rstrip("."): value for name, part in parts.items() for key, value in part.items()}


def stored_config(folder: Path) -> dict[str, Any] | None:
    """Returns the config of the folder's last run. Format 1 did not keep it, so there it is pieced together."""
    variants = sorted(
        filter(None, map(find_stamp, folder.glob("variants/*/sweep.parquet"))),
        key=lambda each: each.provenance["time"],
    )
    for stamp in (find_stamp(folder / "sweep.parquet"), find_stamp(folder / "plan.parquet"), *variants[-1:]):
        if stamp and "config" in stamp.provenance:
            config: dict[str, Any] = stamp.provenance["config"]
            return config | {"subjects": [config["subjects"][0] | {"name": folder.name}]}
    if not (groups := _groups(folder, folder / "history")):
        return None
    group = max(
        groups,
        key=lambda group: (any(each.path.parent.name == "cells" for each in group.values()), _age(group)),
    )
    settings, plan = (
        _settings(group),
        find_stamp(folder / "plan.parquet") or find_stamp(folder / "outdated/plan.parquet"),
    )
    planned = plan.provenance if plan else {}
    rates = planned.get("acceptance_given")
    given = {
        "name": folder.name,
        "kind": settings["subject"]["kind"],
        "acceptance": {"conditional": rates} if isinstance(rates, list) else rates,
    }
    keys = _keys_read(folder) or list(group)
    return {
        "subjects": [as_measured(settings["subject"], given)],
        "widths": sorted({key.n for key in keys}),
        "depths": sorted({key.k for key in keys}),
        "repeats": min(max(key.repeat for key in keys), 100),
        "energy": "off"
        if planned.get("meter") == "none: energy is off" or settings.get("energy") is False
        else "auto",
        "energy_instrument": "power" if planned.get("instrument") == "power" else "auto",
        "search": "pruned" if planned.get("plan", {}).get("budget") is not None else "full",
        "plan": planned.get("plan"),
        "seed": settings.get("seed"),
        "measure": settings.get("measure"),
    }


def _keys_read(folder: Path) -> list[Key]:
    with suppress(Refusal):
        return [Key(**row) for row in read_table(folder / "sweep.parquet")[0].to_pylist()]
    return []


def _format_1_trace_digests(sweep: Sweep) -> Iterator[str]:
    """In format 1 the prompts were among a cell's settings, and only its digest says how long an answer could be."""
    kind, settings = sweep.kind, sweep.trace_settings or {}
    subject = kind.subject.model_dump(
        mode="json", exclude=set(kind.free_keys - {"prompts"}), exclude_defaults=True
    )
    if subject.get("context") == FORMAT_1_DEFAULTS["subject.context"]:
        del subject["context"]
    for tokens in (settings["acceptance_tokens"], *range(2, 32_769)):
        yield digest([[subject, sweep.inputs, sweep.method], tokens])


def _stored_trace(sweep: Sweep) -> tuple[Path | None, list[str]]:
    """Returns the configuration's trace, or else the newest of these cells' subject with a caveat on how it differs."""
    if not sweep.trace_settings:
        return None, []
    paths = [sweep.path("acceptance"), *sweep.history.glob("*/acceptance.parquet")]
    stamps = {path: stamp for path in paths if (stamp := find_stamp(path))}
    by_digest = {stamp.digest: path for path, stamp in reversed(stamps.items())}
    wanted = _format_1_trace_digests(sweep) if sweep.method == 1 and stamps else [sweep.trace_digest]
    if exact := next(filter(None, map(by_digest.get, wanted)), None):
        return exact, []
    others = [path for path, stamp in stamps.items() if stamp.provenance.get("basis") == sweep.trace_basis]
    if not others:
        return None, []
    newest = max(others, key=lambda path: stamps[path].provenance["time"])
    changed = differences(stamps[newest].provenance["settings"], sweep.trace_settings)
    return newest, [f"Acceptance was measured under other settings than the configuration's: {changed}."]


def _stored_sweep(asked: Sweep) -> Sweep | None:
    kind, today, asked_digest = asked.kind, {}, None
    with suppress(Refusal):  # imported records' files need not be here
        today, asked_digest = _flat(asked.made_under), asked.cell_digest
    wanted = set(asked.keys) if kind.is_live else set()
    subject = kind.subject.model_dump(mode="json")

    def nearness(grid: Group) -> tuple[Any, ...]:
        same_subject = all(subject.get(key) == value for key, value in _settings(grid)["subject"].items())
        return (
            same_subject,
            len(wanted.intersection(grid)),
            next(iter(grid.values())).cell.digest == asked_digest,
            _age(grid),
        )

    groups = _groups(asked.folder, asked.history)
    if kind.variant:  # another drafter's or context's cells would pass for this one's
        groups = [
            group
            for group in groups
            if all(_settings(group)["subject"].get(key) == subject[key] for key in ("draft", "context"))
        ]
    if not (grids := list(filter(None, (_whole_grid(group, wanted) for group in groups)))):
        return None
    cells = max(grids, key=nearness)
    settings, first, config = _settings(cells), next(iter(cells.values())).cell, config_of(kind)
    grid = {
        "widths": sorted({key.n for key in cells}),
        "max_depth": None,
        "depths": sorted({key.k for key in cells}),
    }
    measured = as_measured(settings["subject"], config["subjects"][0])
    measured |= grid if "measure" in settings else {}
    as_stored: Any = parse_config(config | {"subjects": [measured]}).subjects[0]
    sweep = Sweep(replace(kind, subject=as_stored))
    sweep.keys, sweep.inputs, sweep.method = list(cells), settings["inputs"], settings["method_version"]
    sweep.cell_digest, sweep.depths = first.digest, sorted({key.k for key in cells})

    caveats, stored = [], _flat(settings | {"subject": {key: measured[key] for key in settings["subject"]}})
    # Across methods, the defaults and the fingerprints differ of themselves.
    comparable = [
        key for key in stored if key in today and (sweep.method == asked.method or key.startswith("subject."))
    ]
    if sweep.method == 1:  # a default that has changed since is no change of the user's
        given = kind.subject.model_fields_set
        comparable = [
            key
            for key in comparable
            if key.removeprefix("subject.") in given or stored[key] != FORMAT_1_DEFAULTS.get(key, ())
        ]
    if changed := differences(*({key: each[key] for key in comparable} for each in (stored, today))):
        caveats.append(f"The cells were measured under other settings than the configuration's: {changed}.")
    if missing := len(wanted - set(cells)):
        caveats.append(
            f"{missing} of the configuration's {len(wanted)} cells are left out: their width is not whole."
        )
    if History(sweep).generation > first.generation:
        caveats.append("Measuring everything again has not finished, so these are the cells from before it.")
    sweep.trace_file, about_trace = _stored_trace(sweep)
    sweep.cell_files, sweep.caveats = {key: each.path for key, each in cells.items()}, caveats + about_trace
    return sweep


def stored_study(asked: Study) -> Study | None:
    """Returns as much of the subject as has stored cells. Every drafter that is kept has the same contexts."""
    found: dict[str | None, list[Sweep]] = {}
    for sweep in filter(None, map(_stored_sweep, asked.sweeps)):
        found.setdefault(sweep.kind.drafter, []).append(sweep)
    contexts = {
        draft: [each.kind.variant and each.kind.variant.context for each in own]
        for draft, own in found.items()
    }
    most = max(contexts.values(), key=len, default=[])
    sweeps = [sweep for draft, own in found.items() if contexts[draft] == most for sweep in own]
    if not sweeps and (kind := asked.sweeps[0].kind).variant:  # the cells may be from before there was a list
        sweeps = list(filter(None, [_stored_sweep(Sweep(replace(kind, variant=None)))]))
    lacking = [each.name for each in asked.sweeps if each.name not in (sweep.name for sweep in sweeps)]
    for sweep in sweeps if lacking else ():
        sweep.caveats.append(f"This leaves out {listed(lacking)}, whose cells are not all measured.")
    return Study([sweep.kind for sweep in sweeps], sweeps) if sweeps else None
