"""A server as a subject: launched at each depth, or already running at one."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn, Self

import pyarrow as pa

from speccost.config.sampling import SERVER_DEFAULT
from speccost.core.errors import REFUSED_DEPTH, Infeasible, Refusal
from speccost.core.files import digest
from speccost.core.record import ZERO_TIER, Key, Samples, Visit
from speccost.devices.device import Lease
from speccost.devices.discovery import gpus_wanted
from speccost.devices.leases import GpuNeed, lease_cpu, lease_gpus
from speccost.devices.locks import hold
from speccost.models.experts import may_have_experts
from speccost.models.heads import ModelPair
from speccost.subjects.capabilities import Capabilities
from speccost.subjects.kind import Bench, CellKind, ProcessStart
from speccost.subjects.local import check_machine, lease_alone
from speccost.subjects.server.answers import LEAST_PROMPTS, Effort, count_acceptance, fitter_of
from speccost.subjects.server.batch import WrongDepth
from speccost.subjects.server.confirm import Trier
from speccost.subjects.server.container import launcher_of
from speccost.subjects.server.cost import CostWindow
from speccost.subjects.server.flavor import Flavor, Keys
from speccost.subjects.server.keys import ServerSubject
from speccost.subjects.server.lag import streaming_lag
from speccost.subjects.server.launch import Exited
from speccost.subjects.server.line import Line, read_line
from speccost.subjects.server.llamacpp import LlamaCpp
from speccost.subjects.server.metrale import Metrale
from speccost.subjects.server.named_files import any_is_relative, model_fingerprint, names_in
from speccost.subjects.server.parallel import describe_gpus, gpus_of, own_count
from speccost.subjects.server.prefill import time_prefills
from speccost.subjects.server.script import read_script
from speccost.subjects.server.session import Server, serving
from speccost.subjects.server.sglang import Sglang
from speccost.subjects.server.vllm import Vllm
from speccost.subjects.traffic import ACCEPTANCE_PROMPTS, TRAFFIC_KEYS, Trace, TrafficKind
from speccost.subjects.trials import Confirmed, Confirming
from speccost.timing.window import StoppingRule
from speccost.traffic.fit import category_shares

FLAVORS: dict[str, Flavor] = {
    "vllm": Vllm(),
    "sglang": Sglang(),
    "llamacpp": LlamaCpp(),
    "metrale": Metrale(),
}
COUNTS = pa.schema(
    {
        "k": pa.int64(),
        "batch": pa.int64(),
        "rows": pa.list_(pa.int64()),
        "category": pa.string(),
        "share": pa.float64(),
        "prompts": pa.int64(),
        "tokens": pa.float64(),
        "steps": pa.float64(),
        "accepted": pa.list_(pa.float64()),
    }
)
ONE_START = (
    "Each depth was measured in one start of the server, apart from k=0, so the intervals leave out how much "
    "starts differ. With `launch` they include it."
)


def _refuse(why: Infeasible, *_: int) -> NoReturn:
    raise why


class ServerKind(TrafficKind[ServerSubject]):
    free_keys = (
        CellKind.free_keys
        | TRAFFIC_KEYS
        | {"depth", "deployed", "api_key_env", "acceptance_steps", "acceptance_prompts"}
    )
    one_depth_a_start = True
    default_seconds = 10
    unset_sampling = SERVER_DEFAULT

    @property
    def flavor(self) -> Flavor:
        return FLAVORS[self.subject.flavor]

    @property
    def visits(self) -> int:
        """Two starts of each depth are the fewest that show how much starts differ."""
        return 2 if self.subject.launch else 3

    @property
    def caveats(self) -> list[str]:
        return [] if self.subject.launch else [ONE_START]

    @property
    def acceptance_source(self) -> str:
        return "server"

    @property
    def trace_settings(self) -> dict[str, Any] | None:
        least = self.subject.model_dump(include={"acceptance_steps", "acceptance_prompts"}, exclude_none=True)
        return self.traffic_settings | least if any(self.depths) else None

    @property
    def why_untraced(self) -> str | None:
        if self.subject.depth == 0:
            return "runs at depth 0, where nothing is drafted. Restart it with a drafter, and set `depth` to match"
        return super().why_untraced

    @property
    def _effort(self) -> Effort:
        """Acceptance alone counts each prompt by itself, so that two runs can be paired prompt by prompt."""
        steps, prompts = self.subject.acceptance_steps, self.subject.acceptance_prompts
        if self.is_acceptance_only:
            return Effort(steps, prompts or ACCEPTANCE_PROMPTS, widest_batch=1)
        return Effort(steps, prompts or LEAST_PROMPTS)

    @property
    def trace_depths(self) -> list[int]:
        return [k for k in self.depths if k and self.subject.depth in (None, k)]

    @property
    def takes_any_device(self) -> bool:
        return bool(self.subject.launch) and gpus_of(self._line, self.subject.gpus) is None

    @cached_property
    def _line(self) -> Line:
        return read_line(self.subject.launch or [], self.subject.flavor)

    @property
    def remarks(self) -> list[str]:
        return describe_gpus(self._line) if self.subject.gpus is None else []

    @cached_property
    def _drafter(self) -> Keys:
        return self.flavor.drafter_keys(self.draft)

    @cached_property
    def has_zero_tier(self) -> bool:
        return bool(self.subject.launch and any(self.depths) and self.flavor.takes_schedule(self._drafter))

    @property
    def _cached_mtp_modules(self) -> int:
        """This stands in for the fact that older cells lack."""
        return ModelPair("mtp", self.flavor.target(self._line.as_served), download=False).mtp_modules or 1

    def capabilities(self, facts: dict[str, Any]) -> Capabilities:
        keys, server = facts.get("drafter") or self._drafter, self.subject.flavor
        portable = Vllm().drafter_keys(self.draft) if self.draft in ("ngram", "mtp") else {}
        deployed = self.subject.deployed
        return Capabilities(
            server,
            self.flavor,
            self.subject.launch or (),
            keys,
            keys if server == "vllm" else portable,
            needs_zero_tier=self.has_zero_tier,
            has_relative_paths=bool(facts.get("has_relative_paths")),
            mtp_modules=facts.get("mtp_modules", self._cached_mtp_modules),
            deployed=deployed if deployed and deployed.draft == self.draft else None,
        )

    @property
    def _names(self) -> list[str]:
        return names_in(self.subject.launch or [], self.draft)

    @property
    def _sampling_mark(self) -> str:
        is_filled_in = self.flavor.costs_lack_defaults and not self.cost_sampling.is_greedy
        return super()._sampling_mark + (", with the model's defaults" if is_filled_in else "")

    def inputs(self) -> dict[str, str | None]:
        models = {f"file {name}": model_fingerprint(Path(name)) for name in self._names}
        if (file := self._line.file) and str(file) not in self._names:  # it is under a container's mount
            models[f"file {file}"] = model_fingerprint(file)
        return (
            models | ({"gpus": own_count(self._line)} if self.subject.gpus is None else {}) | super().inputs()
        )

    def times_prefill(self, width: int, depth: int) -> bool:
        """Prefill is timed at every depth, since a drafter may refuse the shallowest."""
        return self.settings.measure.prefill and self.is_narrowest(width) and depth != ZERO_TIER

    def can_measure(self, key: Key) -> bool:
        return self.subject.depth in (None, key.k)

    def gpus(self) -> GpuNeed | None:
        if not self.subject.is_local:
            return None
        if self.takes_any_device:
            return gpus_wanted("auto")
        need = gpus_of(self._line, self.subject.gpus) or 0
        # The line's indices are of the whole machine, and say nothing of a share of it.
        is_foreign = need != self.subject.gpus and "CUDA_VISIBLE_DEVICES" in os.environ
        return len(need) if is_foreign and not isinstance(need, int) else need

    def check_inputs(self, depth: int) -> None:
        subject, flavor, _ = self.subject, self.flavor, self.traffic
        flavor.check_drafter(flavor.drafter_keys(self.draft))
        self._line.check(flavor.reserved)
        if subject.launch and depth and flavor.needs_draft and not subject.draft:
            raise Refusal("depths above 0 need a draft")

    def check(self, depth: int, here: bool) -> dict[str, Any]:
        subject, flavor = self.subject, self.flavor
        self.check_inputs(depth)
        if not subject.launch:
            return {}
        if here and not shutil.which(subject.launch[0]):
            raise Refusal(
                f"launch: there is no program {subject.launch[0]!r}. Give the command as a list of words"
            )
        if here:
            check_machine(self.settings, self.gpus() or 0)
        keys = flavor.drafter_keys(self.draft, download=True)
        flavor.check_drafter(keys)
        facts: dict[str, Any] = {"drafter": keys, "has_relative_paths": any_is_relative(self._names)}
        target = flavor.target(self._line.as_served)
        if depth and isinstance(self.draft, str):
            flavor.check_models(ModelPair(self.draft, target))
        if self.draft == "mtp" or str(keys.get("method")).endswith("mtp"):
            facts["mtp_modules"] = ModelPair("mtp", target).mtp_modules
        return facts

    def lease(self, gpus: GpuNeed | None) -> AbstractContextManager[Lease]:
        return lease_alone(gpus) if self.subject.launch else self._lease_url(gpus)

    def lease_to_trace(self, gpus: GpuNeed | None) -> AbstractContextManager[Lease]:
        """The cards behind a `url` are leased only to be metered and watched, which acceptance alone does not need."""
        return super().lease_to_trace(None if self.is_acceptance_only and self.subject.url else gpus)

    @contextmanager
    def _lease_url(self, gpus: GpuNeed | None) -> Iterator[Lease]:
        with (
            hold(f"server-{digest(self.subject.url)}"),
            lease_gpus(gpus, must_be_idle=False) if gpus else lease_cpu(alone=self.subject.is_local) as lease,
        ):
            yield lease

    def _serve(
        self, command: Sequence[str], lease: Lease, log: Path, held_back: bool = False, is_again: bool = False
    ) -> AbstractContextManager[Server]:
        if not is_again:
            log.unlink(missing_ok=True)
        requests = self.prompts(held_back), self.context, self.cost_sampling
        return serving(self.subject, self.settings, self.flavor, command, lease, log, *requests)

    def _log(self, logs: Path, name: str, is_drafting: bool = True) -> Path:
        drafter = f"{self.variant.drafter}_" if self.variant and is_drafting else ""
        return logs / f"server_{drafter}{name}.log"

    @contextmanager
    def _at_depth(
        self, depth: int, lease: Lease, log: Path, is_again: bool = False
    ) -> Iterator[Server | Infeasible]:
        """Starts the server at this depth, and gives it or why it will not run there."""
        launch, file = self.subject.launch or [], log.with_suffix(".json").absolute()
        with ExitStack() as held:
            # A tier of 0 needs a depth beside it: the deepest that the server takes.
            for tried in self.depths[:0:-1] if depth == ZERO_TIER else [depth]:
                if depth == ZERO_TIER:
                    flags = self.flavor.zero_tier_flags(tried, self._drafter, file)
                else:
                    flags = self.flavor.flags(depth, self._drafter) if launch else []
                words = self._line.launcher.setting(self.flavor.environment(self._drafter) if flags else [])
                words = launcher_of(words).showing(str(file)) if str(file) in flags else words
                server: Server | Infeasible
                try:
                    server = held.enter_context(self._serve([*words, *flags], lease, log, is_again=is_again))
                    break
                except Exited as error:
                    if not (depth and (error.cause or depth == ZERO_TIER)):
                        raise
                    server, is_again = (
                        Infeasible(f"{REFUSED_DEPTH}: {error.cause or f'see {log.name}'}"),
                        True,
                    )
                    if not error.cause:
                        break
            yield server

    @contextmanager
    def open(self, start: ProcessStart, lease: Lease, logs: Path) -> Iterator[Bench]:
        name = "zero_tier" if start.depth == ZERO_TIER else f"k{start.depth}"
        log = self._log(logs, f"{name}_r{start.repeat}", is_drafting=bool(start.depth))
        with self._at_depth(start.depth or 0, lease, log, start.is_again) as started:
            if isinstance(started, Infeasible):
                yield Bench({}, partial(_refuse, started))
                return
            at_context = cache(started.at)
            has_experts = may_have_experts(started.described.source if self.subject.is_local else None)

            def visit(width: int, depth: int, context: int) -> tuple[Visit, Samples]:
                server = at_context(context)
                if (slots := server.described.slots) and width > slots:
                    raise Infeasible(f"the server has {slots} slots; raise {self.flavor.width_flag}")
                window = CostWindow(
                    server, self.settings.measure, self.rule(server.device), width, depth, self._least_drafts
                )
                try:
                    result, samples = window.measure()
                except WrongDepth:
                    if depth != ZERO_TIER:
                        raise
                    raise Infeasible("the server does not follow a schedule with this drafter") from None
                if start.visit == 1 and depth != ZERO_TIER and result.telemetry.api_lag:
                    result.telemetry.api_lag = streaming_lag(server, width, depth) or result.telemetry.api_lag
                visit = Visit(result=result)
                if self.times_prefill(width, depth):
                    visit.prefill = time_prefills(server, depth, self.settings.measure)
                self.note_idle_power(visit, server.device, start, width, depth)
                text_matters = has_experts or (depth > 0 and self._least_drafts is not None)
                visit.run = {"text": self.text_mark} if text_matters else {}
                return visit, samples

            limit = {"max_tokens": started.described.slot_tokens}
            yield Bench(started.device.setup, visit, started.device.run | limit)

    @classmethod
    def traces(
        cls, wanted: Sequence[tuple[Self, int]], lease: Lease, logs: Path
    ) -> Iterator[tuple[Self, int, Trace | Refusal]]:
        """One start of a drafter at a depth serves every context."""

        def start_of(pair: tuple[Self, int]) -> tuple[str, int]:
            return pair[0].drafter or "", pair[1]

        failed: dict[str, Refusal] = {}
        for (drafter, depth), pairs in groupby(sorted(wanted, key=start_of), start_of):
            left = sorted((kind for kind, _ in pairs), key=lambda kind: kind.context)
            try:
                if drafter not in failed:
                    for trace in left[-1]._traces_at(depth, list(left), lease, logs):
                        yield left.pop(0), depth, trace
            except Refusal as error:
                failed[drafter] = error
            yield from ((kind, depth, failed[drafter]) for kind in left)

    def _traces_at(self, depth: int, variants: Sequence[Self], lease: Lease, logs: Path) -> Iterator[Trace]:
        subject, measure = self.subject, self.settings.measure
        with self._at_depth(depth, lease, self._log(logs, f"acceptance_k{depth}")) as server:
            if isinstance(server, Infeasible):
                yield from (Trace({}, COUNTS.empty_table()) for _ in variants)
                return
            if not subject.launch:  # only a window shows that it runs at the depth that was stated
                CostWindow(server, measure, StoppingRule(1, 5, 0.1), 1, depth, self._least_drafts).measure()
            fitter = fitter_of(server, subject.acceptance_tokens, self.shuffling_seed)
            remarks = server.workload.remarks_on_defaults()
            for kind in variants:
                pool, rows = fitter.at(kind.given_context), []
                counts = [
                    count
                    for count in count_acceptance(server, fitter, pool, depth, self._effort)
                    if count.answered
                ]
                shares, lengths = category_shares(pool), 0.0
                for batch, answered, tokens, steps, _, accepted in counts:
                    category, named = answered[0].prompt.category, [each.prompt.row for each in answered]
                    row = depth, batch, named, category, shares[category], len(answered), tokens, steps
                    rows.append(dict(zip(COUNTS.names, (*row, accepted), strict=True)))
                    lengths += tokens * (sum(each.tokens for each in answered) + tokens / 2) / len(answered)
                used = [each for count in counts for each in count.answered]
                written = sum(count.tokens for count in counts)
                mean = lengths / written if lengths else None
                table = pa.Table.from_pylist(rows, COUNTS)
                yield Trace(
                    server.device.setup,
                    table,
                    kind.traced_under(
                        fitter,
                        used,
                        written + len(used),
                        sum(count.cut_short for count in counts),
                        mean,
                        remarks,
                    ),
                )

    def confirm(self, asked: Confirming, gpus: GpuNeed | None, logs: Path) -> Confirmed:
        launch = self.subject.launch
        if not (launch and self.prompts(held_back=True)):
            return Confirmed(
                "not run: it needs `launch`, to start the server at each depth, and four prompts or more"
            )
        runs, depths = {"plain": (launch, dict.fromkeys(asked.depths, 0))}, asked.depths
        if deepest := max(depths.values(), default=0):
            runs["plan"] = read_script(asked.exports / "serve.sh", self.flavor.export_name), depths
            if rival := self.flavor.adaptive_flags(deepest, self._drafter):
                runs["adaptive"] = [*launch, *rival], dict.fromkeys(depths, deepest)
        trier = Trier(self, asked, self.subject.acceptance_steps)
        with self.lease(gpus) as lease:
            for name, (command, by_width) in runs.items():
                log = logs / f"server_confirm_{name}.log"
                print(f"{self.subject.name} confirm: starting the {name} server", flush=True)
                try:
                    with self._serve(command, lease, log, held_back=True) as server:
                        trier.run(server, name, by_width)
                except Refusal:
                    if name != "adaptive":
                        raise
                    trier.found.ran += f" (the server did not run with adaptive verification: see {log.name})"
        return trier.found

    @property
    def _least_drafts(self) -> float | None:
        """The fewest drafts a step of a drafter that proposes only what it finds. One at a url must show some."""
        if not any(word in str(self.draft).lower() for word in ("ngram", "suffix")):
            return None
        return 0 if self.subject.launch else 0.01
