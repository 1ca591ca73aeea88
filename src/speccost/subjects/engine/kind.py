"""The engine on its device: its checks, its cells, its traces and its trials."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, Self

from speccost.core.errors import Refusal
from speccost.core.files import digest
from speccost.core.record import Samples, Telemetry, Visit
from speccost.devices.cpu import require_memory
from speccost.devices.device import Device, Lease
from speccost.devices.discovery import require_cupy
from speccost.devices.leases import GpuNeed
from speccost.devices.memory import release_memory
from speccost.engine import source_digest
from speccost.engine.batch import Opening
from speccost.engine.circuit import Circuit
from speccost.engine.decode import Decoder
from speccost.engine.drafters import least_prompt
from speccost.engine.model import PREFILL_ROWS
from speccost.engine.session import BYTES, Session, libraries, make_ops, pick_dtype
from speccost.engine.weights import check_tensors
from speccost.models import checkpoint, eagle
from speccost.models.checkpoint import Checkpoint
from speccost.subjects.capabilities import Capabilities
from speccost.subjects.engine import sequences
from speccost.subjects.engine.answers import Answerer, EncodedPrompt, batches, draw_of, trace_table
from speccost.subjects.engine.keys import EngineSubject
from speccost.subjects.engine.lineup import Lineup
from speccost.subjects.engine.prefill import time_prefill
from speccost.subjects.kind import Bench, CellKind, ProcessStart
from speccost.subjects.local import LocalKind, use
from speccost.subjects.prefill import prompt_lengths
from speccost.subjects.server.vllm import Vllm
from speccost.subjects.traffic import TRAFFIC_KEYS, Trace, TrafficKind
from speccost.subjects.trials import Confirmed, Confirming
from speccost.subjects.turns import PreparedStep, Visitor, noticing_memory
from speccost.timing.watchdog import Watchdog
from speccost.timing.window import StoppingRule
from speccost.traffic.filler import filler
from speccost.traffic.fit import Fitted, Fitter, category_shares, topping_up
from speccost.traffic.prompts import Prompt

if TYPE_CHECKING:
    from speccost.traffic import text

CHECKED_PROMPTS, MOST_CONFIRMED_PROMPTS = 64, 16
PREFILL_VISITS = 2  # the fewest that give an interval
MOST_ANSWERED = 64  # prompts, for the text of cells with experts


class EngineKind(LocalKind[EngineSubject], TrafficKind[EngineSubject]):
    free_keys = (
        CellKind.free_keys | TRAFFIC_KEYS | {"acceptance", "acceptance_prompts", "hardware", "predict"}
    )

    @property
    def has_text(self) -> bool:
        return self.subject.weights == "checkpoint"

    @property
    def trace_settings(self) -> dict[str, Any] | None:
        subject = self.subject
        is_traced = not self.why_untraced and (subject.acceptance is None or self.is_acceptance_only)
        return (
            self.traffic_settings | {"acceptance_prompts": subject.acceptance_prompts} if is_traced else None
        )

    @property
    def why_untraced(self) -> str | None:
        if not self.has_text:
            return (
                "has random weights, which show no acceptance. Name trained models, and leave out `weights`"
            )
        return super().why_untraced

    @property
    def acceptance_source(self) -> str:
        return "trace" if self.trace_settings else "given"

    def capabilities(self, facts: dict[str, Any]) -> Capabilities:
        draft, keys = self.drafter, {}
        if draft == "ngram" or (draft and self.has_text):
            keys = Vllm().keys_of("ngram" if draft == "ngram" else facts.get("head") or "model", draft)
        return Capabilities(vllm_drafter=keys, model=self.subject.target if self.has_text else "MODEL")

    @cached_property
    def _lineup(self) -> Lineup:
        return Lineup(self.subject.target, self.drafter, self.has_text)

    @property
    def _models(self) -> list[Checkpoint]:
        return self._lineup.models

    @cached_property
    def _text(self) -> "text.Text":
        from speccost.traffic import text

        return text.Text(self._models[0], self.settings.keep_text)

    def inputs(self) -> dict[str, str | None]:
        return super().inputs() | {"engine": source_digest()} | self._lineup.fingerprints()

    def check_inputs(self, depth: int) -> None:
        _, context = self.traffic, self.context
        for model in self._lineup.fetch_configs():
            if context + depth > (shape := model.shape).limit:
                raise Refusal(
                    f"context {context} and {depth} drafts are past the limit of {model.name}: "
                    f"{shape.limit_key} is {shape.limit}"
                )
        if self._start_of(context) < (least := least_prompt(self._lineup.has_head, depth)):
            raise Refusal(f"a step of {depth} drafts looks back on {least} tokens: raise context {context}")

    def check(self, depth: int, here: bool) -> dict[str, Any]:
        from speccost.traffic.text import check_same_tokenizer

        super().check(depth, here)
        models, prompts = self._models, self.prompts()
        if here:
            self._dtype(bool(self.gpus()))
        if self.has_text:
            for model in models:
                checkpoint.fetch_weights(model)
                check_tensors(model)
        if self.trace_settings or self._moves_on:
            _ = self._fitter(prompts[:: max(len(prompts) // CHECKED_PROMPTS, 1)]).usable
        if len(models) == 2 and not self._lineup.has_head:
            check_same_tokenizer(models[0], models[1], self.has_text)
        return {
            "workloads": [model.shape.workload() for model in models],
            "head": eagle.USUAL if self._lineup.has_head else None,
            "caveats": self._lineup.caveats(self.settings.measure.prefill),
        }

    def _dtype(self, on_cuda: bool) -> str:
        if on_cuda:
            from speccost.engine.cuda.ops import check_shape

            for model in self._models:
                check_shape(model.shape)
        return pick_dtype(self.subject.dtype, self._models[0], on_cuda)

    def _fitter(self, prompts: Sequence[Prompt], least: int = 2) -> Fitter:
        def count(prompt: Prompt) -> int:
            try:
                tokens = len(self._text.encode(prompt))
            except Refusal as error:
                raise Refusal(f"that cannot be templated ({error})") from None
            if tokens < least:
                raise Refusal("of a single token" if least == 2 else f"of fewer than {least} tokens")
            return tokens

        limit = self._models[0].shape.limit
        return Fitter(prompts, count, count, limit, self.subject.acceptance_tokens, self.shuffling_seed)

    def _requests(self, chosen: Sequence[Fitted]) -> list[EncodedPrompt]:
        seed = self.settings.seed
        return [
            EncodedPrompt(
                each, self._text.encode(each.prompt), draw_of(each.prompt.sampling, seed, each.prompt.row)
            )
            for each in chosen
        ]

    @property
    def _moves_on(self) -> bool:
        """Whether the text decides what a step costs, so that cells need real answers and cannot hold still."""
        return self.has_text and self._lineup.has_experts

    def _start_of(self, context: int) -> int:
        return context - sequences.stretch_at(context) // 2 if self._moves_on else context

    def _pool(self, context: int) -> list[int]:
        length = max(context, sequences.LEAST_POOL)
        if self.has_text:
            return list(islice(cycle(self._text.tokenizer.encode(filler(6 * length)).ids), length))
        return Random(self.settings.seed).choices(
            range(min(each.shape.vocab for each in self._models)), k=length
        )

    def _prefilled(self, length: int) -> list[int]:
        return self._pool(length)[:length]

    def _answered(
        self, session: Session, rng: Random, progress: Callable[[], None]
    ) -> list[tuple[list[int], list[int]]]:
        """Returns some prompts, and how the target's answers to them begin."""
        usable, widest = self._fitter(self.prompts()).usable, max(self.subject.grid(self.settings)[0])
        chosen = rng.sample(usable, min(widest, MOST_ANSWERED, len(usable)))
        requests = self._requests([each._replace(budget=sequences.WRITTEN) for each in chosen])
        requests = [each._replace(tokens=each.tokens[-PREFILL_ROWS:]) for each in requests]
        answerer, opening = Answerer(session, self._text.end_tokens, progress), Opening()
        return [
            (request.tokens, text)
            for batch in batches(requests)
            for request, text in zip(batch, answerer.texts(batch, opening), strict=True)
        ]

    def _device(self, lease: Lease, logs: Path) -> Device:
        device = use(self.settings, lease, self.subject.threads)
        if device.is_cuda:
            require_cupy()
        device.setup |= {"dtype": self._dtype(device.is_cuda), **libraries(device.is_cuda)}
        for role, model in zip(("model", "draft"), self._models, strict=False):
            device.setup |= {role: model.name, f"{role}_revision": model.revision}
        device.setup["weights"] = self.subject.weights
        device.run["max_tokens"] = self._models[0].shape.limit
        if device.is_cuda:
            self._check_kernels(device, logs)
        return device

    def _check_kernels(self, device: Device, folder: Path) -> None:
        """Checks the kernels against the CPU, once for each card, driver, model shape and version of the engine."""
        checked = [device.setup, [repr(model.shape) for model in self._models], source_digest()]
        if not (passed := folder / f"kernels-passed-{digest(checked)}").exists():
            from speccost.engine.selfcheck import check_ops

            try:
                for model in self._models:
                    check_ops(make_ops(device.setup["dtype"], True), model.shape)
            except MemoryError as error:
                raise Refusal(f"the card has too little free memory to check the kernels ({error})") from None
            folder.mkdir(parents=True, exist_ok=True)
            passed.touch()

    def _load(
        self, device: Device, drafting: bool, cached_tokens: int, session: Session | None = None
    ) -> Session:
        """Adds to the session what it lacks, once it is clear that the caches will fit too."""
        dtype, models = device.setup["dtype"], self._models[: 1 + drafting]
        if not device.is_cuda:
            weights = [model.shape.stored_weights * BYTES[dtype] for model in models]
            caches = sum(model.shape.cached_per_token for model in models) * cached_tokens * 4
            held = sum(weights[: 1 + (session.draft is not None)]) if session else 0
            require_memory(sum(weights) + caches, held)
        seed = None if self.has_text else self.settings.seed
        session = session or Session.load(make_ops(dtype, device.is_cuda), models[0], None, seed)
        if drafting and session.draft is None:
            session = session.with_draft(models[1] if len(models) > 1 else "ngram", seed)
        return session

    def rule(self, device: Device) -> StoppingRule:
        """On a CPU, visits differ far more than the turns inside one, so the time is better spent on further ones."""
        rule = super().rule(device)
        is_halved = not (device.is_cuda or self.settings.measure.max_seconds)
        return replace(rule, max_seconds=rule.max_seconds / 2) if is_halved else rule

    def times_prefill(self, width: int, depth: int) -> bool:
        return self.settings.measure.prefill and self.is_narrowest(width) and depth in self.depths[:2]

    @contextmanager
    def open(self, start: ProcessStart, lease: Lease, logs: Path) -> Iterator[Bench]:
        device, measure, sampling = self._device(lease, logs), self.settings.measure, self.cost_sampling
        session: Session | None = None
        openings = Opening(), Opening()

        answered: list[tuple[list[int], list[int]]] = []
        text_seed = (
            f"{self.settings.seed} {start.repeat} {start.visit}"  # so that intervals cover the text too
        )

        def steps(runner: Decoder | Circuit) -> PreparedStep:
            decoder = runner.decoder if isinstance(runner, Circuit) else runner

            def observe(telemetry: Telemetry) -> None:
                telemetry.experts_touched, telemetry.context_tokens = (
                    decoder.experts_touched(),
                    runner.mean_context,
                )

            return PreparedStep(
                lambda stages: int(runner.step(stages if measure.phases else None)[:, 0].sum()),
                plain=lambda: steps(runner.plain()),
                draft_alone=decoder.draft_alone if decoder.depth else None,
                observe=observe,
                synchronizes=True,
                is_uniform=runner is decoder,
                spare_mib=0 if device.is_cuda else sum(each.nbytes for each in openings) / 2**20,
            )

        def visit(width: int, depth: int, context: int) -> tuple[Visit, Samples]:
            nonlocal session
            with Watchdog(measure.timeout_seconds) as watchdog, noticing_memory(device):
                loaded = self._load(device, depth > 0, width * (context + depth), session)
                if self._moves_on and not answered:
                    answered.extend(self._answered(loaded, Random(text_seed), watchdog.feed))
            if loaded is not session:
                session = loaded
                release_memory()
                gc.freeze()

            def make(depth: int) -> PreparedStep:
                draws = [draw_of(sampling, self.settings.seed, index) for index in range(width)]
                if not self._moves_on:
                    texts = sequences.alike(self._pool(context), width, context, self.settings.seed)
                    return steps(Decoder(*loaded, texts, depth, 0, openings, draws, visitor.feed))
                rng, stretch = Random(f"{text_seed} {width}"), sequences.stretch_at(context)
                texts = sequences.distinct(self._pool(context), answered, width, self._start_of(context), rng)
                decoder = Decoder(*loaded, texts, depth, stretch, openings, draws, visitor.feed)
                return steps(Circuit(decoder))

            visitor = Visitor(make, width, device, measure, self.rule(device), start)
            visit, samples = visitor.visit(depth)
            # A cell repeats the same few drafts, so its tokens say nothing about acceptance.
            visit.result.tokens_per_step = visit.result.tokens_per_step_margin = None
            visit.run = {"text": self.text_mark} if self._moves_on else {}
            if self.times_prefill(width, depth) and start.visit <= PREFILL_VISITS:
                running = loaded if depth else loaded._replace(draft=None)
                with noticing_memory(device):
                    visit.prefill = [
                        time_prefill(running, self._prefilled(length), device, measure)
                        for length in prompt_lengths(context)
                    ]
                release_memory()
            self.note_idle_power(visit, device, start, width, depth)
            return visit, samples

        yield Bench(device.setup, visit, device.run)

    @classmethod
    def traces(
        cls, wanted: Sequence[tuple[Self, int]], lease: Lease, logs: Path
    ) -> Iterator[tuple[Self, int, Trace | Refusal]]:
        """The target writes once at each context, and every drafter is tried on that text."""
        first, session, written = (
            wanted[0][0],
            None,
            dict[int, list[tuple[list[EncodedPrompt], list[list[int]]]]](),
        )
        fitter, target_opening, draft_opening = first._fitter(first.prompts()), Opening(), Opening()
        with Watchdog(first.settings.measure.timeout_seconds) as watchdog:
            for index, (kind, _) in enumerate(wanted):
                if index and kind.drafter != wanted[index - 1][0].drafter:
                    session, draft_opening = session and session._replace(draft=None), Opening()
                pool, device = fitter.at(kind.given_context), kind._device(lease, logs)
                chosen = pool[: kind.subject.acceptance_prompts]
                grouped = list(batches(kind._requests(chosen + topping_up(pool, chosen))))
                session = kind._load(device, True, max(len(each) * each[0].size for each in grouped), session)
                reach = max(kind.depths) if kind._lineup.has_head else None
                answerer = Answerer(session, first._text.end_tokens, watchdog.feed)
                if kind.context not in written:
                    written[kind.context] = [(each, answerer.texts(each, target_opening)) for each in grouped]
                answers = [
                    answer
                    for batch, texts in written[kind.context]
                    for answer in zip(
                        batch, texts, answerer.runs(batch, texts, reach or 0, draft_opening), strict=True
                    )
                ]
                lengths = [(len(request.tokens) + len(text) / 2, len(text)) for request, text, _ in answers]
                used, tokens = [each[0].fitted for each in answers], sum(count for _, count in lengths)
                mean = sum(length * count for length, count in lengths) / tokens
                cut_short = sum(
                    text[-1] not in answerer.ends and not request.fitted.has_own_budget
                    for request, text, _ in answers
                )
                conditions = kind.traced_under(fitter, used, tokens, cut_short, mean)
                rows = trace_table(answers, category_shares(pool), reach, kind.settings.keep_text)
                yield kind, 0, Trace(device.setup, rows, conditions, reach)

    def confirm(self, asked: Confirming, gpus: GpuNeed | None, logs: Path) -> Confirmed:
        depths, shares = asked.depths, asked.shares
        if not (self.has_text and (held_back := self.prompts(held_back=True))):
            return Confirmed("not run: it needs real weights and at least four prompts")
        fitter = self._fitter(held_back, least_prompt(self._lineup.has_head, max(depths.values(), default=0)))
        requests = self._requests(self.mixed(fitter, shares, MOST_CONFIRMED_PROMPTS))
        found = Confirmed("the planned depth")
        with self.lease(gpus) as lease, Watchdog(self.settings.measure.timeout_seconds) as watchdog:
            longest = max(each.size for each in requests)
            session = self._load(self._device(lease, logs), True, max(depths) * longest)
            answerer = Answerer(session, self._text.end_tokens, watchdog.feed)
            for width, planned in depths.items():
                for first in range(0, len(requests), width):
                    batch = list(islice(cycle(requests), first, first + width))
                    # In turns, so that a drifting machine treats both alike.
                    for depth in (0, planned):
                        done = answerer.trials(batch, depth)[: len(requests) - first]
                        found.trials.setdefault((width, depth, "plan" if depth else "plain"), []).extend(done)
        return found
