"""Derives a sweep's default context and sampling from the prompts, and describes them for the output."""

from collections import Counter
from collections.abc import Sequence
from statistics import median

from speccost.config.sampling import GREEDY, Sampling
from speccost.traffic.fit import USUAL_ANSWER, Fitted
from speccost.traffic.prompts import NAMED_ROWS, SHIPPED, Prompt, PromptSample, Skipped

LEAST_CONTEXT = 256
BYTES_A_TOKEN = 4
ROUGHNESS, LONG_TAIL = 1.15, 2
SAMPLED_SHARE = 0.25  # of the requests, from which most batches hold one that samples
MOST_CAUSES = 5
SOURCES = {
    "own": "of about this length",
    "padded": "padded to this length",
    "cut": "shortened to this length",
}


def rough_lengths(prompts: Sequence[Prompt]) -> list[int]:
    """Return each prompt's length with half of its answer, in tokens estimated from bytes."""
    return sorted(
        each.size // BYTES_A_TOKEN + min(each.max_tokens or USUAL_ANSWER, USUAL_ANSWER) // 2
        for each in prompts
    )


def usual_context(prompts: Sequence[Prompt]) -> int:
    """Return the median length, rounded down to 256, 384, 512, 768..., so that similar files agree."""
    middle = max(int(median(rough_lengths(prompts))), LEAST_CONTEXT)
    step = 1 << (middle.bit_length() - 2)
    return middle // step * step


def covering_context(prompts: Sequence[Prompt], output_tokens: int | None) -> int:
    """Return a context that covers 99% of the prompts, or only the median if that is under half as long."""
    sizes = sorted(each.size // BYTES_A_TOKEN for each in prompts)
    middle, most = (
        context_of_load(round(ROUGHNESS * sizes[at]), output_tokens)
        for at in (len(sizes) // 2, -1 - len(sizes) // 100)
    )
    return max(most if most <= LONG_TAIL * middle else middle, LEAST_CONTEXT)


def context_of_load(input_tokens: int, output_tokens: int | None) -> int:
    """Return the mean length while decoding, rounded up by at most an eighth, so that similar loads agree."""
    mean = max(input_tokens + (output_tokens or USUAL_ANSWER) // 2, 64)
    step = 1 << (mean.bit_length() - 4)
    return -(-mean // step) * step


def _settings(prompts: Sequence[Prompt], unset: Sampling) -> Counter[Sampling]:
    settings = (each.sampling or unset for each in prompts)
    return Counter(GREEDY if each.is_greedy else each for each in settings)


def usual_sampling(prompts: Sequence[Prompt], unset: Sampling) -> Sampling:
    """Return the one sampling setting at which a step's cost is measured. A request with none has `unset`."""
    sampled = [pair for pair in _settings(prompts, unset).most_common() if not pair[0].is_greedy]
    return sampled[0][0] if sum(count for _, count in sampled) >= SAMPLED_SHARE * len(prompts) else GREEDY


def describe_sampling(prompts: Sequence[Prompt], unset: Sampling) -> str:
    """Describe the requests' own sampling settings, for a subject that sets no `sampling`."""
    counts, usual = _settings(prompts, unset), usual_sampling(prompts, unset)
    if len(counts) == 1:
        (only,) = counts
        return f"{only} (each request's own)" if any(each.sampling for each in prompts) else str(only)
    shares = [f"{count / len(prompts):.0%} {setting}" for setting, count in counts.most_common(3)]
    more = ["others"] if len(counts) > 3 else []
    return f"each request's own ({'; '.join([*shares, *more])}), with step costs measured at {usual}"


def describe_file(traffic: PromptSample) -> str:
    if traffic.path == SHIPPED:
        return f"the {traffic.usable} shipped ones, not your own traffic"
    sampled = f"a sample of {len(traffic.prompts):,} of " if len(traffic.prompts) < traffic.usable else ""
    return f"{sampled}the {traffic.usable:,} in {traffic.path.name}"


def describe_fit(used: Sequence[Fitted], is_fitted: bool, mean_tokens: float | None) -> str:
    counts = Counter[str](each.source for each in used)
    parts = [f"{counts[source]} prompts {words}" for source, words in SOURCES.items() if counts[source]]
    said = " and ".join(parts) if is_fitted and parts else f"{len(used)} prompts as they are"
    return f"from {said}" + (f", in sequences of about {mean_tokens:,.0f} tokens" if mean_tokens else "")


def remarks_on(traffic: PromptSample, skipped_later: dict[str, list[int]]) -> list[str]:
    """Return notes on skipped rows and ignored settings. `skipped_later` has the rows that the model refused."""
    skipped = dict(traffic.skipped)
    for cause, rows in list(skipped_later.items())[:MOST_CAUSES]:
        skipped[cause] = Skipped(len(rows), sorted(rows)[:NAMED_ROWS])
    file, ignored = traffic.path.name, ", ".join(traffic.ignored)
    remarks = [f"Skipped in {file}: {each.describe(cause, traffic.unit)}." for cause, each in skipped.items()]
    if ignored:
        remarks.append(f"These request settings were ignored, and can change acceptance: {ignored}.")
    return remarks
