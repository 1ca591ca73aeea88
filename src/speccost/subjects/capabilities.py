"""What the server that a subject would be deployed on can run, and the flags that make it do so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from speccost.config.section import Depth, DrafterName, FreeKeys, Section
from speccost.subjects.server.flavor import Flavor, Keys, Tier
from speccost.subjects.server.vllm import follows_tiers


def tiers_of(depths: Mapping[int, int]) -> list[Tier]:
    """Returns the schedule for these depths by width. A width between two takes the wider one's depth.

    The last tier has depth 0 and stands for every wider batch too, since nothing is known of those.
    """
    tiers: list[Tier] = []
    for width, k in {**depths, max(depths) + 1: 0}.items():
        if tiers and tiers[-1].k == k:
            tiers[-1] = tiers[-1]._replace(last=width)
        else:
            tiers.append(Tier(tiers[-1].last + 1 if tiers else 1, width, k))
    return tiers


class Deployed(Section):
    """The speculation that `launch` had, with which the recommendation is compared."""

    draft: DrafterName | FreeKeys
    depth: Depth | None = None


@dataclass(frozen=True)
class Capabilities:
    """The default stands for no server in particular, which takes any schedule."""

    server: str | None = None
    flavor: Flavor | None = None  # TensorRT-LLM has none, since it cannot be measured
    command: Sequence[str] = ()  # starts it without speculation, where that is known
    drafter: Keys = field(default_factory=dict)  # in the flavor's words
    vllm_drafter: Keys = field(default_factory=dict)
    model: str = "MODEL"  # the name under which vLLM would load it
    graph_sizes: Sequence[int] | None = None
    needs_zero_tier: bool = False  # it was started with a tier of 0, so a tier with no cost did not run
    has_relative_paths: bool = False
    mtp_modules: int | None = 1  # of the target; None if its config.json did not tell
    deployed: Deployed | None = None  # how the user's own command ran this drafter, if it did

    def graph_size(self, width: int) -> int:
        sizes = self.graph_sizes or (self.flavor.graph_sizes(self.command) if self.flavor else [])
        return next((size for size in sizes if size >= width), width)

    def misreads(self, server: str | None, depths: Mapping[int, int]) -> str | None:
        """Returns why this server's format cannot express the schedule, or None if it can."""
        tiers = tiers_of(depths)
        if server == "trtllm" and tiers[0].k != max(depths.values()):
            return "TensorRT-LLM needs the deepest draft at the smallest batch, and this schedule has it elsewhere."
        is_stepped = len({k for k in depths.values() if k}) > 1
        if server == "vllm" and is_stepped and not follows_tiers(self.vllm_drafter, self.mtp_modules):
            if self.mtp_modules is None:
                return (
                    "The target's config.json could not tell how many MTP modules it has. With several, vLLM drafts "
                    "to the deepest depth in every tier of a schedule."
                )
            return "vLLM runs this drafter to the deepest depth in every tier, so shallower tiers cost more."
        for tier in tiers[:-1] if server == "sglang" else ():
            following = min((width for width in depths if width > tier.last), default=None)
            if following and self.graph_size(following) == self.graph_size(tier.last):
                return (
                    f"SGLang rounds batch sizes {tier.last} and {following} up to the same CUDA graph size, so it "
                    "cannot give them different depths."
                )
        return None

    def objection(self, depths: Mapping[int, int], has_zero_tier: bool) -> str | None:
        """Returns why the server cannot run the schedule, or None if it can."""
        if self.flavor and not self.flavor.takes_schedule(self.drafter):
            return "This server runs this drafter at one depth only, and takes no schedule."
        if self.needs_zero_tier and not has_zero_tier:
            return "The server did not run a schedule's tier of 0 at every batch size that needs one."
        return self.misreads(self.server, depths)

    def flags(self, policy: int | Mapping[int, int]) -> list[str]:
        """Returns the flags for one depth, or for a schedule of depths by width."""
        assert self.flavor
        if isinstance(policy, int):
            return self.flavor.flags(policy, self.drafter)
        return self.flavor.schedule_flags(tiers_of(policy), self.drafter)
