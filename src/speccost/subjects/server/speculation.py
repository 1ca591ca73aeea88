"""Takes the speculation out of a `launch` line of vLLM or SGLang, as a drafter and a depth."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from speccost.core.errors import Refusal
from speccost.subjects.server.arguments import Argument, in_full, words_of
from speccost.subjects.server.flavor import Keys
from speccost.subjects.server.line import Line

VLLM_DEPTH = "num_speculative_tokens"
VLLM_CONFIG = ("--speculative-config", "-sc")
VLLM_SHORTCUTS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": VLLM_DEPTH}
VLLM_VARYING = ("num_speculative_tokens_per_batch_size", "enable_adaptive_verification")
SGLANG = "--speculative-"
SGLANG_SHAPE = (
    *("num-steps", "num-draft-tokens", "eagle-topk", "ngram-min-bfs-breadth", "ngram-max-bfs-breadth"),
    *("dflash-block-size", "dfly-block-size", "dspark-block-size", "adaptive", "adaptive-config"),
)
SGLANG_FLAGS = [SGLANG + key for key in ("algorithm", "draft-model-path", *SGLANG_SHAPE)]


class Speculation(NamedTuple):
    launch: list[str]  # without it
    draft: str | Keys
    depth: int | None  # None for a tree, a depth that varies, or one that is left to the server


def _count(keys: Keys, key: str) -> int | None:
    if keys.get(key) is None:
        return None
    if not (str(keys[key]).isdecimal() and int(keys[key])):
        raise Refusal(f"{key} in `launch` needs a whole number above 0")
    return int(keys[key])


def _json_or_text(text: str | None) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text or "")
    return text


def _vllm(arguments: Sequence[Argument]) -> tuple[str | Keys, int | None]:
    """As in vLLM, the last whole config counts, and keys that follow a dot replace it."""
    whole, dotted, shortcuts = Keys(), Keys(), Keys()
    for name, text, _ in arguments:
        value, path = _json_or_text(text), name.replace("-", "_").split(".")[1:]
        if name in VLLM_SHORTCUTS:
            shortcuts[VLLM_SHORTCUTS[name]] = text
        elif len(path) == 1:
            dotted[path[0]] = value
        elif not path and isinstance(value, dict):
            whole = {key.replace("-", "_"): each for key, each in value.items()}
        else:
            raise Refusal("--speculative-config in `launch` needs a JSON object, in single quotes")
    keys = (dotted or whole) | shortcuts
    draft = {key: value for key, value in keys.items() if key not in (VLLM_DEPTH, *VLLM_VARYING)}
    if not draft.keys() & {"method", "model"}:
        raise Refusal("the speculation in `launch` names no method and no model")
    depth = None if any(map(keys.get, VLLM_VARYING)) else _count(keys, VLLM_DEPTH)
    return "mtp" if draft == {"method": "mtp"} else draft, depth


def _sglang(arguments: Sequence[Argument]) -> tuple[str | Keys, int | None]:
    keys: Keys = {
        in_full(name, SGLANG_FLAGS).removeprefix(SGLANG): True if value is None else value
        for name, value, _ in arguments
    }
    if "algorithm" not in keys:
        raise Refusal(f"`launch` has {arguments[0].name}, but no {SGLANG}algorithm")
    algorithm = str(keys["algorithm"]).upper()
    rows = _count(keys, "num-draft-tokens") or _count(keys, "dflash-block-size")
    depth = rows and rows - 1
    if algorithm == "DSPARK":
        depth = _count(keys, "dspark-block-size") or depth
    elif algorithm in ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE"):
        depth = _count(keys, "num-steps")
    # Unless it is told otherwise, NGRAM drafts a tree.
    breadth = (
        _count(keys, "ngram-max-bfs-breadth") if algorithm == "NGRAM" else _count(keys, "eagle-topk") or 1
    )
    draft = {key: value for key, value in keys.items() if key not in SGLANG_SHAPE} | {"algorithm": algorithm}
    short = {"NEXTN": "mtp", "NGRAM": "ngram"}.get(algorithm) if len(draft) == 1 else None
    return short or draft, (depth or None) if breadth == 1 and "adaptive" not in keys else None


def speculation_in(line: Line) -> Speculation | None:
    """A --config file that speculates is written out as flags, since no flag could turn its speculation off."""

    def speculates(argument: Argument) -> bool:
        if line.flavor == "vllm":
            return (
                in_full(argument.name.partition(".")[0], VLLM_CONFIG) in VLLM_CONFIG
                or argument.name in VLLM_SHORTCUTS
            )
        return line.flavor == "sglang" and argument.name.startswith(SGLANG)

    if not (found := list(filter(speculates, line.arguments))):
        return None
    arguments = line.with_file_written_out() if any(map(speculates, line.filed or ())) else line.written
    launch = [*line.launcher.head, *words_of(each for each in arguments if not speculates(each))]
    return Speculation(launch, *(_vllm if line.flavor == "vllm" else _sglang)(found))
