"""The GPUs that a `launch` line runs on, and the kinds of parallelism that cannot be measured."""

import math

from speccost.core.errors import Refusal
from speccost.core.words import counted, listed
from speccost.devices.leases import GpuNeed
from speccost.subjects.server.line import Line

# Each size multiplies the GPUs. Expert parallelism and the other kinds divide the same GPUs in another way.
RANKS = {
    "vllm": (
        ("--tensor-parallel-size", "-tp"),
        ("--pipeline-parallel-size", "-pp"),
        ("--prefill-context-parallel-size", "-pcp"),
    ),
    "sglang": (("--tp-size", "--tensor-parallel-size"), ("--pp-size", "--pipeline-parallel-size")),
}
REPLICAS = {
    "vllm": (("--data-parallel-size", "-dp"), ("--data-parallel-size-local", "-dpl")),
    "sglang": (
        ("--dp-size", "--data-parallel-size"),
        ("--attn-dp-size", "--attention-data-parallel-size"),
        ("--dwdp-size",),
    ),
}
DATA_PARALLEL = (
    "makes the server data-parallel. Its engines have no common step, so speccost cannot measure it. "
    "Leave that out to measure one engine, with tensor parallelism if the model needs several GPUs"
)


def refuse_several_engines(line: Line) -> None:
    for spellings in REPLICAS.get(line.flavor, ()):
        if (size := line.size(spellings) or 1) > 1:
            raise Refusal(f"{spellings[0]} {size} {DATA_PARALLEL}")
    if line.flavor == "vllm" and line.launcher.variables.get("VLLM_DP_SIZE", "1") != "1":
        raise Refusal(f"VLLM_DP_SIZE {DATA_PARALLEL}")
    if line.flavor == "vllm" and (size := line.size(("--api-server-count", "-asc")) or 1) > 1:
        raise Refusal(
            f"--api-server-count {size} spreads the server's counters over several processes, as data "
            "parallelism does, so speccost cannot time a step. Leave it out"
        )
    nodes = ("--nnodes", "-n") if line.launcher.is_direct else ("--nnodes",)
    if line.flavor in RANKS and (size := line.size(nodes) or 1) > 1:
        raise Refusal(f"--nnodes {size} needs other machines. Start the server yourself, and give its `url`")


def _ranks(line: Line) -> int | None:
    """Returns how many GPUs the server's arguments make it use, or None if they do not tell."""
    sizes = [line.size(spellings) for spellings in RANKS.get(line.flavor, ())]
    is_whole = sizes and line.launcher.is_direct
    return math.prod(filter(None, sizes)) if line.filed is not None and (is_whole or any(sizes)) else None


def gpus_of(line: Line, given: int | list[int] | None) -> GpuNeed | None:
    """Returns a count or indices, from the line and the `gpus` key. None means one GPU if there is one."""
    cards, ranks = line.launcher.cards, _ranks(line)
    if cards == [] and given:
        raise Refusal(f"`gpus` is {given}, but `launch` gives the server no GPU. Change one of them")
    if given == 0 and line.launcher.asks_for_cards:
        raise Refusal("`gpus` is 0, but `launch` gives the server GPUs. Leave `gpus` out")
    if cards == [] or given == 0:  # ranks may also be processes on a CPU
        return 0
    if cards and ranks and ranks > len(cards):
        raise Refusal(f"`launch` has parallel sizes for {ranks} GPUs, but gives the server only {len(cards)}")
    count = ranks or len(cards or ())
    if given and count and count != (given if isinstance(given, int) else len(set(given))):
        raise Refusal(f"`gpus` is {given}, but `launch` runs on {counted(count, 'GPU')}. Leave `gpus` out")
    if cards and all(name.isdecimal() for name in cards):
        indices = [int(name) for name in cards[:count]]
        if isinstance(given, list) and set(given) != set(indices):
            raise Refusal(f"`gpus` is {given}, but `launch` runs on GPU {listed(indices)}. Leave `gpus` out")
        return indices
    if given is None and (count > 1 or line.launcher.asks_for_cards):
        return count or 1
    return given


def _count(line: Line) -> int:
    need = gpus_of(line, None) or 0
    return need if isinstance(need, int) else len(need)


def describe_gpus(line: Line) -> list[str]:
    """Returns what a dry run says of the GPUs that follow from the line alone."""
    if (need := gpus_of(line, None)) is None:
        return []
    named = "" if isinstance(need, int) else f": {listed(need)}"
    return [f"`launch` runs on {counted(_count(line), 'GPU') if need else 'the CPU'}{named}."]


def own_count(line: Line) -> str | None:
    """Returns the count of a line that takes several cards by itself, as a setting of its cells.

    Cells that lack this setting were charged for one card, and must not pass as current.
    """
    return str(count) if line.launcher.asks_for_cards and (count := _count(line)) > 1 else None
