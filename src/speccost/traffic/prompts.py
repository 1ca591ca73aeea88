"""A seeded sample of the prompts in a user's file.

Each usable row draws a random rank. The sample is the rows of lowest rank, as many as fit the limits, so it is
uniform, takes one pass, and does not depend on the file's layout.
"""

import heapq
import random
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from pydantic import TypeAdapter

from speccost import __version__
from speccost.core.errors import Refusal
from speccost.core.files import digest, replacing
from speccost.traffic.chats import NO_TEXT, Messages, Unusable
from speccost.traffic.request import Prompt, ignored_settings, prompt_of, request_of

__all__ = ["Messages", "Prompt", "PromptSample", "Skipped", "prompt_file", "read_traffic", "split_prompts"]

SHIPPED = Path(__file__).with_name("prompts.txt")
CACHE = Path(".snakemake/speccost")  # keeps a large file's sample for the other processes of a run
MOST_PROMPTS, MOST_SAMPLE_BYTES, NAMED_ROWS = 1024, 32 << 20, 5
LARGEST_FILE_BYTES, LARGEST_UNCACHED_BYTES = 16 << 30, 2 << 20
WITHHELD = "may quote a prompt; `keep_text: true` shows it"  # ends a message about text that is left out


@dataclass(frozen=True)
class Skipped:
    count: int
    rows: list[int]  # the first few

    def describe(self, cause: str, unit: str) -> str:
        rows = ", ".join(map(str, self.rows)) + (", ..." if self.count > len(self.rows) else "")
        return f"{self.count:,} {cause} ({unit}{'s' if self.count > 1 else ''} {rows})"


@dataclass(frozen=True)
class PromptSample:
    path: Path
    unit: str  # what Prompt.row counts: "line" or "row"
    prompts: list[Prompt]  # the sample, in file order
    usable: int  # in the whole file
    skipped: dict[str, Skipped]  # by cause, worded to follow a count
    ignored: list[str]  # the sample's settings that can change the text and are not passed on


def prompt_file(given: str | None) -> Path:
    return Path(given).expanduser() if given else SHIPPED


def read_traffic(given: str | None, seed: int = 0) -> PromptSample:
    path = prompt_file(given)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise Refusal(f"cannot read {path}: it is a folder or a pipe, not a file")
        if status.st_size > LARGEST_FILE_BYTES:
            raise Refusal(f"{path} is over the limit of {LARGEST_FILE_BYTES >> 30} GiB; give a part of it")
        key = digest([str(path.resolve()), status.st_size, status.st_mtime_ns, seed, __version__])
        return _cached_sample(path, seed, key, status.st_size)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None


@lru_cache(maxsize=4)
def _cached_sample(path: Path, seed: int, key: str, size: int) -> PromptSample:
    if size <= LARGEST_UNCACHED_BYTES:
        return _sample(path, seed)
    adapter, entry = TypeAdapter(PromptSample), CACHE / f"prompts-{digest(str(path.resolve()))}"
    with suppress(OSError, ValueError), entry.open("rb") as file:
        if file.readline() == f"{key}\n".encode():
            return replace(adapter.validate_json(file.read()), path=path)
    traffic = _sample(path, seed)
    with suppress(OSError, ValueError), replacing(entry) as scratch:
        scratch.touch(mode=0o600, exist_ok=False)  # it holds the user's text
        with scratch.open("wb") as file:
            file.writelines([f"{key}\n".encode(), adapter.dump_json(traffic)])
    return traffic


def _sample(path: Path, seed: int) -> PromptSample:
    from speccost.traffic.formats import open_rows

    heap: list[tuple[float, int, Prompt, set[str]]] = []  # ranks are negated: the highest pops first
    skipped: dict[str, Skipped] = {}
    draw, usable, size, cutoff = random.Random(seed).random, 0, 0, 1.0
    with open_rows(path) as (unit, rows):
        for number, row in rows:
            try:
                request = request_of(row)
                prompt = prompt_of(request, number)
            except (Unusable, UnicodeError, TypeError, RecursionError) as error:
                # The others come from half of a surrogate pair, and from values that JSON cannot hold.
                cause = str(error) if isinstance(error, Unusable) else "with a value that cannot be sent"
                earlier = skipped.get(cause, Skipped(0, []))
                skipped[cause] = Skipped(earlier.count + 1, [*earlier.rows, number][:NAMED_ROWS])
                continue
            usable += 1
            if (rank := draw()) < cutoff:
                heapq.heappush(heap, (-rank, number, prompt, ignored_settings(request)))
                size += prompt.size
            while len(heap) > MOST_PROMPTS or size > MOST_SAMPLE_BYTES:
                negated, _, dropped, _ = heapq.heappop(heap)
                # Without the cutoff, short prompts would fill the room that a long one leaves.
                size, cutoff = size - dropped.size, -negated
    if not usable or sum(each.count for each in skipped.values()) > usable:
        raise Refusal(_why_unusable(path, unit, usable, skipped))
    prompts = sorted((prompt for _, _, prompt, _ in heap), key=lambda prompt: prompt.row)
    ignored = sorted({name for *_, names in heap for name in names})
    return PromptSample(path, unit, prompts, usable, skipped, ignored)


def _why_unusable(path: Path, unit: str, usable: int, skipped: dict[str, Skipped]) -> str:
    if not skipped:
        return f"{path} holds no prompts"
    commonest_first = sorted(skipped, key=lambda cause: -skipped[cause].count)
    causes = "; ".join(skipped[cause].describe(cause, unit) for cause in commonest_first)
    mend = 'Give the text under "prompt" or "messages"' if NO_TEXT in skipped else "Fix or remove those rows"
    return f"{path}: {'most rows are unusable' if usable else 'no row is usable'}: {causes}. {mend}"


def split_prompts(prompts: list[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
    """Return the prompts for the sweep, and those held back for `confirm`: a quarter of each category."""
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].category or "")
    kept: set[int] = set()
    for count, (before, index) in enumerate(pairwise(order), 2):
        # A category's first prompt stays in the sweep.
        if len(kept) < count // 4 and prompts[index].category == prompts[before].category:
            kept.add(index)
    kept = kept or set(range(3, len(prompts), 4))
    return (
        [prompt for index, prompt in enumerate(prompts) if index not in kept],
        [prompts[index] for index in sorted(kept)],
    )
