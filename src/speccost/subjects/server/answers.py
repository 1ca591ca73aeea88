"""Measures acceptance on a server: the tokens a step yields while it answers the prompts to their end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from speccost.subjects.server.batch import running
from speccost.subjects.server.session import Server
from speccost.subjects.server.streams import CHAT
from speccost.traffic.fit import Fitted, Fitter, require_most, topping_up
from speccost.traffic.loops import loop_start
from speccost.traffic.prompts import Prompt

LOOP_CHARACTERS = 48
CUTS = 3  # tries to end an answer before its loop
LEAST_TOKENS = 8
WIDEST_BATCH, LEAST_BATCHES, LEAST_PROMPTS = 4, 8, 32
REJECTED = "that the server rejected, as acceptance.log explains"
PROBE_BYTES, PROBE_PIECES, TOKENS_A_MESSAGE = 16_000, 16, 4


class Count(NamedTuple):
    batch: int
    answered: list[Fitted]
    tokens: float
    steps: float
    cut_short: int  # answers that did not get to their end
    accepted: list[float] | None = None  # the steps that accepted each draft position


class Effort(NamedTuple):
    """The least that a depth's acceptance rests on, and the most prompts that are counted together."""

    steps: int
    prompts: int = LEAST_PROMPTS
    widest_batch: int = WIDEST_BATCH


def fitter_of(server: Server, budget: int, seed: int | None) -> Fitter:
    """Return a Fitter that estimates tokens from bytes, since an exact count costs the server a prefill."""
    workload, slot = server.workload, server.described.slot_tokens
    characters = min(PROBE_BYTES, (slot or PROBE_BYTES * 8) // 8)  # which fit in any script
    text = workload.text(0, characters, max(characters // PROBE_PIECES, 16))
    empty, probe = (Prompt([{"role": "user", "content": each}]) for each in (".", f"{text}."))
    fixed = workload.count(empty)
    rate = (workload.count(probe) - fixed) / probe.size

    def estimate(prompt: Prompt) -> int:
        return round(fixed + rate * prompt.size + TOKENS_A_MESSAGE * (len(prompt.messages) - 1))

    return Fitter(workload.prompts, estimate, workload.count, slot, budget, seed)


def without_tool_parser(each: Fitted, said: str) -> Fitted | None:
    """Return the prompt with `tool_choice: none` if the server lacks a tool parser. The model sees the same."""
    prompt = each.prompt
    if prompt.tools and prompt.tool_choice in (None, "auto") and "tool choice requires" in said:
        return each._replace(prompt=replace(prompt, tool_choice="none"))
    return None


def _accepted(server: Server, depth: int) -> list[float] | None:
    return server.workload.flavor.accepted_by_position(server.workload.client.metrics(), depth)


def _growth(
    before: list[float] | None, after: list[float] | None, drafts: float, slack: int
) -> list[float] | None:
    """Return how the counters by position grew, or None if that does not add up to the accepted drafts."""
    grown = [now - then for now, then in zip_longest(after or [], before or [], fillvalue=0)]
    return grown if after and abs(sum(grown) - drafts) <= slack else None


def _count(index: int, server: Server, fitter: Fitter, asked: list[Fitted], depth: int) -> Count:
    """Return the prompts that were answered, their tokens, their steps, and how many answers were cut short.

    The counters cannot say what part of an answer they belong to. So an answer that loops is asked for again,
    cut short of its loop, and the count is taken only when none loops. A prompt that leaves too little room is
    asked again for less.
    """
    workload, tries = server.workload, 0
    while asked:
        bodies = [workload.natural(each.prompt, each.budget) for each in asked]
        before = _accepted(server, depth)
        with running(workload, CHAT, depth, bodies, keep=True) as (batch, idle):
            batch.await_ends()
            grown = batch.await_idle().since(idle)
        texts, tries = [stream.text() for stream in batch.streams], tries + 1
        tokens_per_character, again = grown.tokens / max(sum(map(len, texts)), 1), []
        for each, stream, text in zip(asked, batch.streams, texts, strict=True):
            if said := stream.rejection:
                if mended := without_tool_parser(each, said):
                    again.append(mended)
                elif each.budget // 4 >= LEAST_TOKENS:
                    again.append(each._replace(budget=each.budget // 4))
                else:
                    fitter.skip(each.prompt, REJECTED)
                    print(f"The server rejected the prompt in row {each.prompt.row}: {said}", flush=True)
            elif (start := loop_start(text, LOOP_CHARACTERS)) < len(text):
                budget = int(0.9 * start * min(tokens_per_character, each.budget / len(text)))
                again += [each._replace(budget=budget)] if tries <= CUTS and budget >= LEAST_TOKENS else []
            else:
                again.append(each)
        if again == asked:
            ended = zip(asked, batch.streams, strict=True)
            cut_short = sum(stream.ending == "length" and not each.has_own_budget for each, stream in ended)
            tokens, steps = workload.flavor.decoded(grown, len(asked))
            # An answer's last step may accept drafts past its end.
            accepted = _growth(before, _accepted(server, depth), tokens - steps, depth * len(asked))
            return Count(index, asked, tokens, steps, cut_short, accepted)
        asked = again
    return Count(index, [], 0, 0, 0)


def _batches(pool: Sequence[Fitted], widest: int) -> list[list[Fitted]]:
    """Split the prompts into batches of one category each, ordered by their first prompts."""
    width = max(min(widest, len(pool) // LEAST_BATCHES), 1)
    batches, latest = list[list[Fitted]](), dict[str | None, list[Fitted]]()
    for each in pool:
        if len(batch := latest.get(each.prompt.category, [])) in (0, width):
            batches.append(batch := [])
            latest[each.prompt.category] = batch
        batch.append(each)
    return batches


def count_acceptance(
    server: Server, fitter: Fitter, pool: Sequence[Fitted], depth: int, effort: Effort
) -> Iterator[Count]:
    """Yield a count for each batch until there are enough steps. Every depth gets the same batches."""
    asked, counted, lacking = list[Fitted](), 0.0, None
    fitter.skipped.pop(REJECTED, None)
    for index, batch in enumerate(_batches(pool, effort.widest_batch)):
        if lacking is None and len(asked) >= effort.prompts and not 0 < counted < effort.steps:
            lacking = set(map(id, topping_up(pool, asked)))
        if lacking is None or id(batch[0]) in lacking:
            count = _count(index, server, fitter, batch, depth)
            asked, counted = asked + batch, counted + count.steps
            yield count
    rejected = fitter.skipped.get(REJECTED, [])
    require_most(len(asked) - len(rejected), {REJECTED: rejected})
