"""A model on a card that is priced from its config.json. Nothing is measured, so it has no cells."""

from typing import Annotated, Any, Literal

from pydantic import Field

from speccost.config.acceptance import Acceptance
from speccost.config.section import MOST_WIDTH, Contexts, DrafterName, Text, Whole
from speccost.core.files import digest, fingerprint
from speccost.devices.cards import Hardware
from speccost.models import checkpoint
from speccost.models.drafter import USUAL
from speccost.models.heads import ModelPair, drafter_kind
from speccost.prediction.predictor import KvCache, Predictor, Quantization, Server
from speccost.subjects.capabilities import Capabilities
from speccost.subjects.kind import Kind, LiveSubject
from speccost.subjects.server.sglang import Sglang
from speccost.subjects.server.vllm import Vllm
from speccost.traffic.summary import LEAST_CONTEXT, context_of_load

# Each server's program, and its flags for the GPUs and for the largest batch.
PROGRAMS = {
    "vllm": (["vllm", "serve"], "--tensor-parallel-size", "--max-num-seqs"),
    "sglang": (
        ["python3", "-m", "sglang.launch_server", "--model-path"],
        "--tp-size",
        "--max-running-requests",
    ),
}


class PredictionSubject(LiveSubject):
    kind: Literal["prediction"]
    target: Text
    hardware: Hardware
    draft: DrafterName | None = None
    context: Contexts | None = None
    acceptance: Acceptance | None = None
    tensor_parallel: Annotated[Whole, Field(ge=1, le=8)] = 1
    quantization: Quantization | None = None
    kv_cache: KvCache | None = None
    server: Server = "vllm"
    max_num_seqs: Whole | None = Field(None, ge=1, le=MOST_WIDTH)
    power_from: Text | None = None

    def check_depths(self, depths: list[int]) -> None:
        if max(depths) and not self.draft:
            raise ValueError(
                f"{self.name} needs a draft for depths above 0: mtp, ngram, a head or a small model"
            )
        if max(depths) and not self.acceptance:
            raise ValueError(
                f"{self.name} needs `acceptance`, which cannot be predicted. Give your server's, as in "
                "{mean_length: 2.7, depth: 3}"
            )


def _real_name(name: str, placeholder: str) -> str:
    """Returns the placeholder for a shipped shape or a kind of head, which has no weights to serve."""
    found = checkpoint.local(name)
    return placeholder if (found.folder == checkpoint.SHAPES if found else name.lower() in USUAL) else name


class PredictionKind(Kind[PredictionSubject]):
    @property
    def widths(self) -> list[int]:
        return self.subject.grid(self.settings)[0]

    @property
    def depths(self) -> list[int]:
        return self.subject.grid(self.settings)[1]

    @property
    def context(self) -> int:
        if isinstance(self.subject.context, int):
            return self.subject.context
        if (load := self.load) and load.input_tokens:
            return context_of_load(load.input_tokens, load.output_tokens)
        return LEAST_CONTEXT

    @property
    def drafter(self) -> str | None:
        return self.subject.draft

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of `Predictor.of`."""
        others = {*LiveSubject.model_fields, "kind", "power_from"}
        return {key: value for key, value in self.subject if key not in others} | {"context": self.context}

    def inputs(self) -> dict[str, str | None]:
        """A hub model's cached revision is kept, so its name stands for it."""
        models = filter(None, map(checkpoint.local, filter(None, (self.subject.target, self.subject.draft))))
        files = [
            file for model in models for file in (model.config_file, model.folder / "hf_quant_config.json")
        ]
        return {"models": digest(list(map(fingerprint, files)))}

    def check_inputs(self, depth: int) -> None:
        Predictor.of(**self.arguments)
        draft, server = self.subject.draft, self.subject.server
        # A kind of head, such as eagle3, names no checkpoint.
        if draft and server != "trtllm" and (draft.lower() not in USUAL or checkpoint.local(draft)):
            (Sglang() if server == "sglang" else Vllm()).check_models(ModelPair(draft, self.subject.target))

    @property
    def _flavor(self) -> str:
        """TensorRT-LLM cannot be measured, so vLLM takes its place in a command."""
        return "sglang" if self.subject.server == "sglang" else "vllm"

    @property
    def _command(self) -> list[str]:
        subject, (program, gpus_flag, batch_flag) = self.subject, PROGRAMS[self._flavor]
        model, wanted = _real_name(subject.target, "YOUR_MODEL"), subject.quantization
        own = checkpoint.fetch_config(subject.target).description.quantization if wanted else None
        # A server quantizes to FP8 as it loads. Any other format takes a checkpoint of its own.
        if wanted and wanted != own and (wanted, own) != ("fp8", "none"):
            model = f"YOUR_{'16_BIT' if wanted == 'none' else wanted.upper()}_CHECKPOINT"
        flags = {
            gpus_flag: subject.tensor_parallel > 1 and subject.tensor_parallel,
            "--quantization": wanted == "fp8" and wanted,
            "--kv-cache-dtype": subject.kv_cache == "fp8" and "fp8_e4m3",
            batch_flag: subject.max_num_seqs,
        }
        return [*program, model, *(str(word) for pair in flags.items() if pair[1] for word in pair)]

    def capabilities(self, facts: dict[str, Any]) -> Capabilities:
        draft, server = self.subject.draft, self.subject.server
        if server == "trtllm":
            return Capabilities(server)
        flavor = Sglang() if server == "sglang" else Vllm()
        keys, vllm_keys = (
            each.keys_of(drafter_kind(draft), _real_name(draft, "YOUR_DRAFTER")) if draft else {}
            for each in (flavor, Vllm())
        )
        modules = ModelPair(draft, self.subject.target).mtp_modules if draft == "mtp" else 1
        return Capabilities(
            server, flavor, self._command, flavor.drafter_keys(keys), vllm_keys, mtp_modules=modules
        )

    def measuring_config(self, widths: list[int], contexts: list[int]) -> dict[str, Any]:
        """Returns the config that measures the same deployment on a real server."""
        subject = self.subject
        measured = {
            "name": f"{subject.name}-measured",
            "kind": "server",
            "flavor": self._flavor,
            "launch": self._command,
            "draft": subject.draft and _real_name(subject.draft, "YOUR_DRAFTER"),
            "gpus": subject.tensor_parallel,
            "context": contexts if len(contexts) > 1 else contexts[0],
            "widths": widths,
            "depths": self.depths,
            "load": self.load and self.load.model_dump(exclude_none=True),
        }
        return {"subjects": [{key: value for key, value in measured.items() if value}]}
