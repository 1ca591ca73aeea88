"""The recommended policy as a command, and in the formats of vLLM, SGLang and TensorRT-LLM."""

import json
import shlex
import textwrap
from collections.abc import Callable
from dataclasses import replace

import yaml

from speccost.exports.context import Exported, Exporting
from speccost.subjects.capabilities import tiers_of
from speccost.subjects.server.container import launcher_of
from speccost.subjects.server.script import exec_line
from speccost.subjects.server.sglang import chain, words
from speccost.subjects.server.vllm import schedule_config

NO_SPECULATION = Exported(None, "No speculation is recommended, so there is nothing to set.")


def _instead(source: Exporting, flags: Callable[[int], str]) -> str:
    if depth := source.fixed_depth:
        return f"Run `{flags(depth)}`, the best single depth."
    return "No single depth is a clear gain: run without speculation, or sweep only the batch sizes that you serve."


def command(source: Exporting) -> Exported:
    server = source.drafter.server
    if not source.recommendation.choice:
        return Exported(None, "No option serves the traffic.")
    flags = server.flags(source.depth) if server.flavor else []
    if not server.command:
        restart = f" Restart yours with `{shlex.join(flags)}`." if flags else ""
        return Exported(None, f"The server's own command is not known.{restart}")
    file = server.flavor.export_name if server.flavor else None
    before = server.flavor.environment(server.drafter) if server.flavor and flags else []
    line = exec_line(launcher_of(server.command).setting(before), flags, file)
    lines = [
        "#!/bin/sh",
        *(f"# {each}" for text in (source.summary, source.origin) for each in textwrap.wrap(text, 100)),
    ]
    lines += (
        ['here=$(cd "$(dirname "$0")" && pwd) || exit'] if server.has_relative_paths or file in flags else []
    )
    # The run's folder, which relative paths start from, holds results/NAME/export.
    lines += ['cd "$here/../../.." || exit'] if server.has_relative_paths else []
    placeholders = " First replace each name that starts with YOUR_." if "YOUR_" in line else ""
    return Exported(
        "\n".join([*lines, line]),
        f"It starts the server, and passes on the flags that you add, such as the port.{placeholders}",
    )


def vllm(source: Exporting) -> Exported:
    """vLLM's ranges include both ends, and the last one's depth holds past it."""
    if not (depth := source.depth):
        return NO_SPECULATION
    server = source.drafter.server
    keys = source.drafter.kind.subject.export.vllm or server.vllm_drafter
    if isinstance(depth, dict) and (why := replace(server, vllm_drafter=keys).misreads("vllm", depth)):
        return Exported(None, f"{why} {_instead(source, '--spec-tokens {}'.format)}")
    config = (
        keys | {"num_speculative_tokens": depth}
        if isinstance(depth, int)
        else schedule_config(tiers_of(depth), keys)
    )
    drafter = "" if config.keys() & {"method", "model"} else " --spec-method METHOD --spec-model DRAFTER"
    return Exported(
        json.dumps(config) + "\n",
        f'Run `vllm serve {shlex.quote(server.model)} --speculative-config "$(cat vllm.json)"{drafter}`.',
    )


def sglang(source: Exporting) -> Exported:
    """SGLang's keys are lower bounds, which it matches after it rounds the width up to a graph size."""

    def flags(depth: int) -> str:
        return " ".join(words(chain(depth, source.drafter.server.drafter)))

    if not (depth := source.depth):
        return NO_SPECULATION
    if isinstance(depth, int):
        return Exported(None, f"One depth needs no file: run `{flags(depth)}`.")
    server = source.drafter.server
    if why := server.misreads("sglang", depth):
        return Exported(None, f"{why} {_instead(source, flags)}")
    steps = {
        str(server.graph_size(tier.first - 1) + 1 if tier.first > 1 else 1): {"candidate_steps": [tier.k]}
        for tier in tiers_of(depth)
    }
    return Exported(
        json.dumps(steps | {"origin": source.origin}) + "\n",
        f"Run with `--speculative-adaptive --speculative-adaptive-config sglang.json {flags(max(depth.values()))}`. "
        "Only EAGLE, EAGLE3 and NEXTN follow it. With another algorithm SGLang warns and keeps one depth, and "
        f"NGRAM also needs `--speculative-ngram-max-bfs-breadth 1`. For those: {_instead(source, flags)}",
    )


def trtllm(source: Exporting) -> Exported:
    """Newer releases read a schedule's keys as upper bounds. Release 1.2.1, and the drafters of two models or
    n-grams, read them as lower bounds and need the key 1. With both ends of each tier as keys, both readings agree.
    """
    if not (depth := source.depth):
        return NO_SPECULATION
    config = source.drafter.kind.subject.export.trtllm | {"max_draft_len": depth}
    if isinstance(depth, dict):
        if why := source.drafter.server.misreads("trtllm", depth):
            return Exported(None, f"{why} {_instead(source, 'max_draft_len: {}'.format)}")
        schedule = {width: tier.k for tier in tiers_of(depth) for width in (tier.first, tier.last)}
        config |= {"max_draft_len": max(depth.values()), "draft_len_schedule": schedule}
    return Exported(
        f"# {source.origin}\n" + yaml.safe_dump({"speculative_config": config}, sort_keys=False),
        "Merge it into the speculative_config that names your drafter.",
    )
