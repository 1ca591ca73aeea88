"""How the recommendation compares with the speculation that the user's own command has."""

from collections.abc import Iterator

from speccost.core.words import counted, listed
from speccost.decision.option import Option
from speccost.decision.recommend import Recommendation
from speccost.report.grid import figure, gain, some

MOST_WIDTHS = 4


def _under_load(option: Option) -> str | None:
    found = option.capacity
    if not (found and found.replicas and found.ms_per_token):
        return None
    count = counted(found.gpus or found.replicas.value, "GPU" if option.scenario.gpus else "replica")
    return f"{'at most ' * option.rests_on_the_edge}{count} at a mean TPOT of {figure(found.ms_per_token.value, 3)} ms"


def _by_width(choice: Option, own: Option, plain: Option) -> Iterator[str]:
    for n, base in some(list(plain.by_width.items()), MOST_WIDTHS):
        ours, theirs = choice.by_width[n], own.by_width.get(n)
        if theirs and (choice.draft, ours.k) == (own.draft, theirs.k):
            yield f"the same at batch size {n}"
        elif theirs and (before := theirs.gain(base)) and (after := ours.gain(base)):
            yield f"{gain(after.over(before))} as fast at batch size {n}"
        else:
            yield f"not compared at batch size {n}, where yours has no cost"


def against_deployed(found: Recommendation) -> Iterator[str]:
    """Takes one subject's own recommendation."""
    choice, options = found.choice, [each for each in found.options if each.deployed and each.depth]
    if not (choice and options):
        return
    own = next((each for each in options if each.deployed and each.depth == each.deployed.depth), None)
    if not own:
        yield "Your `launch` is not compared, since it runs no measured depth: a tree, a varying depth, or none stated."
    elif own is choice:
        yield "That is the speculation that your `launch` already has."
    elif (own.draft, own.depths) == (choice.draft, choice.depths) and not choice.loaded:
        yield f"Your `launch` runs {own}, which is the same at every measured batch size."
    elif not choice.loaded:
        yield f"Your `launch` runs {own}. The recommendation is {listed(_by_width(choice, own, found.plain))}."
    elif needs := _under_load(own):
        yield f"Your `launch` runs {own}, which needs {needs}, against {_under_load(choice)}."
    else:
        yield f"Your `launch` runs {own}, which is ruled out. {own.ruled_out}"
