"""An EAGLE-3 head as the engine runs it, in the layouts of its authors, of SpecForge and of speculators."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from speccost.core.errors import Refusal, naming
from speccost.models.checkpoint import OTHER_KINDS, PICKLE, TEXT_FILES, Checkpoint, StoredTensor
from speccost.models.drafter import flattened, head_drafter, kind_of, usual_head
from speccost.models.families import FAMILIES
from speccost.models.keys import Keys
from speccost.models.pickled import pickled_tensors
from speccost.models.shape import Shape, fields_of

USUAL = "eagle3"  # as a drafter's name, a head of the usual shape
EMBEDDING, UNEMBEDDING, OFFSETS = "model.embed_tokens.weight", "lm_head.weight", "model.d2t"
TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class EagleShape(Shape):
    """The sizes of a head. `vocab` is the draft vocabulary, and the first attention reads two hidden states."""

    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    target_hidden: int
    target_vocab: int
    tap_norms: int  # that the taps pass through: none, one over them all, or one each
    norms_residual: bool
    norms_output: bool

    @property
    def intake_weights(self) -> int:
        """The number of weights that reduce the target's tapped layers to one hidden state, once a step."""
        return len(self.taps) * self.target_hidden * self.hidden

    @property
    def streamed_weights(self) -> int:
        return super().streamed_weights + self.hidden * self.qkv

    @property
    def stored_weights(self) -> int:
        return self.streamed_weights + self.intake_weights

    def workload(self) -> dict[str, int]:
        return super().workload() | {
            "intake_weights": self.intake_weights,
            "unembedding_weights": self.vocab * self.hidden,
        }


@dataclass(frozen=True, kw_only=True)
class EagleCheckpoint(Checkpoint):
    target: Checkpoint

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.config_file == self.target.config_file:
            return usual_head(USUAL, self.target.description)
        return super().config

    @cached_property
    def shape(self) -> EagleShape:
        target = self.target.shape
        with naming(self.name):
            return self._shape(target)

    def _shape(self, target: Shape) -> EagleShape:
        drafter = head_drafter(USUAL, self.config, self.target.description, self.quant_file)
        if drafter.kind != USUAL:
            raise Refusal(_other_head(drafter.kind))
        config = flattened(self.config)
        # As vLLM does, a head serves all of its target's positions, whatever its own config.json says.
        config = FAMILIES[config["model_type"]].defaults | config | {"max_position_embeddings": target.limit}
        keys, taps = Keys(config), _taps(self.config, target.layers)
        if keys.get("use_aux_hidden_state") is False:
            raise Refusal(f"use_aux_hidden_state=False is not supported. {OTHER_KINDS}")
        if keys.get("norm_before_fc") and keys.get("fc_norm"):
            raise Refusal(f"norm_before_fc together with fc_norm is not supported. {OTHER_KINDS}")
        vocab = keys.size("draft_vocab_size", keys.size("vocab_size"))
        fields = fields_of(replace(drafter.parts["body"], vocab=vocab), config | {"attention_bias": False})
        # vLLM goes by the class's name, and in speculators' layout by the layer's type.
        is_speculators = "transformer_layer_config" in self.config
        has_qwen_layers = is_speculators or "Qwen3" in str(keys.get("architectures"))
        fields["qkv_bias"] = bool(keys.get("attention_bias"))
        fields["qk_norm"] = fields["qk_norm"] and has_qwen_layers
        return EagleShape(
            **fields,
            taps=taps,
            target_hidden=target.hidden,
            target_vocab=target.vocab,
            tap_norms=len(taps) if keys.get("fc_norm") else int(bool(keys.get("norm_before_fc"))),
            norms_residual=bool(keys.get("norm_before_residual", is_speculators)),
            norms_output=bool(keys.get("norm_output")),
        )

    @property
    def caveats(self) -> list[str]:
        without_specforges = Keys(self.config).typed("eagle_config", dict) | {TAPS: []}
        taps = self.shape.taps
        in_vllm = _taps(self.config | {"eagle_config": without_specforges}, self.target.shape.layers)
        if taps == in_vllm:
            return []
        return [
            f"The head reads the inputs of layers {list(taps)}. vLLM would give it {list(in_vllm)}, and accept "
            f'other drafts, unless its config.json has "{TAPS}": {list(taps)} at the top level.'
        ]

    @property
    def downloads(self) -> list[list[str]]:
        return [[name for name in super().downloads[0] if name not in TEXT_FILES], [PICKLE]]

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The head's tensors, renamed to the names that they would have in a whole model."""
        is_pickled = (file := self.folder / PICKLE).exists() and not self.has_safetensors
        found = pickled_tensors(file) if is_pickled else super().tensors
        return {
            name
            if name == UNEMBEDDING
            else f"model.{name.removeprefix('model.').replace('midlayer.', 'layers.0.')}": each
            for name, each in found.items()
        }


def _taps(config: dict[str, Any], layers: int) -> tuple[int, ...]:
    keys, nested = Keys(config), Keys(Keys(config).typed("eagle_config", dict))
    if keys.get("aux_hidden_state_layer_ids"):
        raise Refusal(
            f"vLLM does not read aux_hidden_state_layer_ids. In config.json, list the layers in {TAPS}"
        )
    # The first list that is there counts. Some name the layers whose outputs are read, which are the next ones' inputs.
    spellings = (keys, TAPS, 0), (keys, "target_layer_ids", 1), (nested, TAPS, 1), (nested, "layer_ids", 0)
    given = ((found, shift) for where, key, shift in spellings if (found := where.typed(key, list)))
    listed, shift = next(given, ([2, layers // 2, layers - 3], 0))
    if any(type(layer) is not int for layer in listed):
        raise Refusal(f"the head reads layers {listed}, which must be whole numbers")
    taps = sorted(layer + shift for layer in listed)
    if len(set(taps)) < len(taps) or taps[0] < 0 or taps[-1] > layers:
        raise Refusal(f"the head reads layers {taps}, which must be different ones, from 0 to {layers}")
    return tuple(taps)


def _other_head(kind: str) -> str:
    return f"a head for the engine must be EAGLE-3 and not {kind}. {OTHER_KINDS}"


def as_drafter(found: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Return a whole draft model as it is, and a head joined to the target that it takes its sizes from."""
    if not (kind := kind_of(found, target.shape.hidden)):
        return found
    if kind != USUAL:
        raise Refusal(f"{found.name}: {_other_head(kind)}")
    return EagleCheckpoint(found.name, found.config_file, found.revision, target=target)


def usual_for(target: Checkpoint, kind: str = USUAL) -> Checkpoint:
    if kind != USUAL:
        raise Refusal(_other_head(kind))
    return EagleCheckpoint(USUAL, target.config_file, target=target)
