"""What the subjects that answer prompts have in common: their traffic, sampling, context and drafter."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar, cast

import pyarrow as pa

from speccost.config.sampling import GREEDY, Sampling
from speccost.core.errors import Refusal
from speccost.core.files import digest, fingerprint
from speccost.core.provenance import Conditions
from speccost.devices.device import Lease
from speccost.devices.gpu import is_busy
from speccost.devices.leases import GpuNeed, candidate_gpus, lease_gpus
from speccost.subjects.kind import LiveKind, LiveSubject
from speccost.subjects.trials import Confirmed, Confirming
from speccost.traffic import summary
from speccost.traffic.fit import Fitted, Fitter
from speccost.traffic.prompts import Prompt, PromptSample, prompt_file, read_traffic, split_prompts

L = TypeVar("L", bound=LiveSubject)
MOST_CUT_SHORT = 0.05  # of the answers, for their mean to stand for the traffic's
TRAFFIC_KEYS = frozenset({"prompts", "sampling", "acceptance_tokens"})
ACCEPTANCE_PROMPTS = 128


class _Keys(Protocol):
    """The keys of a variant, in which neither draft nor context is a list."""

    draft: str | dict[str, Any] | None
    context: int | None
    prompts: str | None
    sampling: Sampling | None
    acceptance_tokens: int


class Trace(NamedTuple):
    """The rows from which acceptance is worked out, and what they were measured on."""

    setup: dict[str, Any]
    rows: pa.Table
    conditions: Conditions | None = None  # None where the subject does not run at this depth
    reach: int | None = None  # the deepest draft that it serves, where that is limited


@dataclass
class TrafficKind(LiveKind[L]):
    """A subject that answers prompts, so that acceptance can be measured and a plan can be tried."""

    is_acceptance_only: bool = False  # then nothing is timed, and no prompt is held back
    unset_sampling: ClassVar = GREEDY  # of a request that has no sampling settings

    @property
    @abstractmethod
    def trace_settings(self) -> dict[str, Any] | None:
        """All that acceptance depends on beyond the cells' settings, or None if it is not measured."""

    @property
    def trace_depths(self) -> list[int]:
        """The depths at which to measure acceptance now. 0 stands for a trace that serves every depth."""
        return [0]

    @classmethod
    @abstractmethod
    def traces(
        cls, wanted: Sequence[tuple[Self, int]], lease: Lease, logs: Path
    ) -> Iterator[tuple[Self, int, Trace | Refusal]]:
        """Measures the acceptance of a subject's variants, each at a depth, and shares what can be shared."""

    @abstractmethod
    def confirm(self, asked: Confirming, gpus: GpuNeed | None, logs: Path) -> Confirmed:
        """Tries k=0 and the depth that is served at each width, and on a server the load."""

    @property
    def why_untraced(self) -> str | None:
        """Says why acceptance cannot be measured, in words that follow the subject's name, or None if it can."""
        return None if any(self.depths) else "has no depth above 0. Raise `max_depth`"

    def lease_to_trace(self, gpus: GpuNeed | None) -> AbstractContextManager[Lease]:
        """Acceptance alone shares a GPU with other programs if none is idle, since they cannot change a count."""
        if not (self.is_acceptance_only and gpus):
            return self.lease(gpus)
        cards, count = candidate_gpus(gpus)
        return lease_gpus(gpus, must_be_idle=sum(not is_busy(card) for card in cards) >= count)

    @property
    def _keys(self) -> _Keys:
        return cast(_Keys, self.subject)

    @property
    def draft(self) -> str | dict[str, Any] | None:
        return self._keys.draft

    @property
    def drafter(self) -> str | None:
        return json.dumps(self.draft) if isinstance(self.draft, dict) else self.draft

    @property
    def traffic(self) -> PromptSample:
        return read_traffic(self._keys.prompts, self.settings.seed)

    def prompts(self, held_back: bool = False) -> list[Prompt]:
        """Returns the sweep's prompts or those kept back, each with the sampling that applies to it.

        Acceptance alone takes them all, ranked by their identities. Two runs then sample nearly the same ones,
        even if rows were added to the file or moved.
        """
        every, sampling = self.traffic.prompts, self._keys.sampling
        if self.is_acceptance_only:
            own = sorted(every, key=lambda each: digest([self.settings.seed, each.identity]))
        else:
            own = split_prompts(every)[held_back]
        return [replace(each, sampling=sampling) for each in own] if sampling else own

    @property
    def shuffling_seed(self) -> int | None:
        """The seed that puts `prompts` in a random order, or None if they come in one."""
        return None if self.is_acceptance_only else self.settings.seed

    @cached_property
    def prompts_content(self) -> str | None:
        return fingerprint(prompt_file(self._keys.prompts))

    @property
    def text_mark(self) -> str | None:
        """Names today's prompts, in a visit whose cost depends on the text. None if the file is not here."""
        return self.prompts_content and digest([self.prompts_content, str(self._keys.sampling)])

    @property
    def given_context(self) -> int | None:
        """The context that the user or the load sets. Without one, the prompts count as they are."""
        return self.context if self._is_fitted else None

    @property
    def _is_fitted(self) -> bool:
        return bool(self._keys.context or (self.load and self.load.input_tokens))

    @property
    def context(self) -> int:
        if not self._keys.context and (load := self.load):
            if load.input_tokens:
                return summary.context_of_load(load.input_tokens, load.output_tokens)
            return summary.covering_context(self.traffic.prompts, load.output_tokens)
        return self._keys.context or summary.usual_context(self.traffic.prompts)

    @property
    def cost_sampling(self) -> Sampling:
        return self._keys.sampling or summary.usual_sampling(self.traffic.prompts, self.unset_sampling)

    @property
    def _sampling_mark(self) -> str:
        """Names what a step's cost takes from the sampling. The temperature's value does not change it."""
        if (sampling := self.cost_sampling).is_greedy:
            return "greedy"
        filters = f"top_p {sampling.top_p}, top_k {sampling.top_k}"
        return f"the default temperature, {filters}" if sampling.temperature is None else filters

    def inputs(self) -> dict[str, str | None]:
        """Returns all that a step's cost takes from the prompts."""
        found: dict[str, str | None] = dict.fromkeys(
            ["sampling"] if self._keys.context else ["sampling", "context"]
        )
        with suppress(Refusal):
            found["sampling"] = self._sampling_mark
            found |= {} if self._keys.context else {"context": str(self.context)}
        return found

    @property
    def traffic_settings(self) -> dict[str, Any]:
        keys = self._keys
        settings = {
            "prompts": keys.prompts,
            "prompts_content": self.prompts_content,
            "sampling": keys.sampling and keys.sampling.model_dump(),
            "acceptance_tokens": keys.acceptance_tokens,
            "seed": self.settings.seed,
            "is_fitted": self._is_fitted,
        }
        if not (keys.sampling or self.unset_sampling.is_greedy):
            settings["unset_sampling"] = str(self.unset_sampling)
        return settings | ({"holds_back": False} if self.is_acceptance_only else {})

    def conditions(self, made_under: Mapping[str, Any]) -> Conditions:
        """Returns the conditions of cells with these settings, for when no trace says more."""
        inputs, keys = made_under["inputs"], self._keys
        found = Conditions(context=made_under["subject"]["context"] or int(inputs["context"]))
        if "sampling" not in inputs:  # format 1
            found.sampling, found.prompts_content = "greedy", inputs.get("prompts")
            found.prompts = made_under["subject"]["prompts"] or "the shipped ones"
            return found
        found.sampling = str(keys.sampling) if keys.sampling else None
        with suppress(Refusal):
            found = found.model_copy(update=self._of_traffic())
            if inputs["sampling"] == "greedy" != self._sampling_mark:  # stored cells that are not current
                found.sampling = "greedy"
            found.lengths = summary.rough_lengths(self.traffic.prompts) if keys.prompts else []
            found.prompt_tokens = sorted(
                max(each.size // summary.BYTES_A_TOKEN, 1) for each in self.traffic.prompts
            )
        return found

    def _of_traffic(self) -> dict[str, Any]:
        sampling = self._keys.sampling or summary.describe_sampling(self.traffic.prompts, self.unset_sampling)
        return {
            "sampling": str(sampling),
            "prompts": summary.describe_file(self.traffic),
            "prompts_content": self.prompts_content,
        }

    def traced_under(
        self,
        fitter: Fitter,
        used: Sequence[Fitted],
        written: float,
        cut_short: int,
        mean_tokens: float | None,
        remarks: Sequence[str] = (),
    ) -> Conditions:
        return Conditions(
            context=self.context,
            acceptance=summary.describe_fit(used, bool(self.given_context), mean_tokens),
            lengths=fitter.lengths if self._keys.prompts else [],
            prompt_tokens=sorted(each.tokens for each in fitter.usable),
            answer_tokens=written / len(used) if used and cut_short <= MOST_CUT_SHORT * len(used) else None,
            remarks=[*remarks, *summary.remarks_on(self.traffic, fitter.skipped)],
            **self._of_traffic(),
        )

    def mixed(self, fitter: Fitter, shares: Mapping[int, float], count: int) -> list[Fitted]:
        """Returns about `count` prompts, of each context its share, evenly spread."""
        if not self.given_context:
            return fitter.usable[:count]
        parts = [fitter.at(context)[: round(share * count)] for context, share in shares.items() if share]
        placed = [((index + 0.5) / len(part), each) for part in parts for index, each in enumerate(part)]
        return [each for _, each in sorted(placed, key=lambda pair: pair[0])]
