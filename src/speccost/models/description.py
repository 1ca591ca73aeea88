"""A model as a list of blocks: the matrices that each multiplies by, and what it keeps of a sequence.

A block is one residual branch, so most layers are two. Norms, biases and convolutions are left out, as they
are under a thousandth of any real model. So is a multimodal model's vision tower.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from speccost.models.routing import Routing

ANY = 1 << 30  # stands for no limit, on a window, a depth or a split over GPUs


class Format(NamedTuple):
    name: str
    bytes: float  # of one weight, with its share of the scales
    activation_bits: int  # the precision of its products, on a card that supports it


PLAIN = Format("none", 2, 16)


class Matrix(NamedTuple):
    name: str  # as the checkpoint has it, below the layer
    inputs: int
    outputs: int
    split: int = ANY  # the most GPUs that it is divided among; any more hold copies
    is_routed: bool = False  # there is one for each expert
    is_borrowed: bool = False  # stored as part of something else
    format: Format = PLAIN

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    cached: int  # values a token, for each KV head
    width: int  # products of one head with one token: its key's size and its value's
    prefill_width: int  # latent attention expands its cache for a prefill
    window: int = ANY  # or the chunk, which is priced as a full one
    picked: int = ANY  # tokens that an indexer picks for each row
    is_indexer: bool = False  # whole on every GPU, with a cache of one byte a value


class State(NamedTuple):
    """The state that a recurrent block keeps for one sequence, whatever its length."""

    heads: int
    values: int
    bytes: int


class Block(NamedTuple):
    kind: str
    matrices: tuple[Matrix, ...]
    kernels: int  # that run one after another, once the usual ones are fused
    attention: tuple[Attention, ...] = ()
    state: State | None = None
    routing: Routing | None = None

    def copies(self, matrix: Matrix) -> int:
        return self.routing.experts if self.routing and matrix.is_routed else 1


Layer = tuple[Block, ...]


@dataclass(frozen=True)
class Description:
    family: str
    hidden: int
    vocab: int
    layers: tuple[Layer, ...]
    head: Matrix | None = None
    embedding: int = 0  # weights that are only looked up; none where the head is the same matrix
    limit: int = ANY  # positions
    cache_format: str = "none"
    mtp_modules: int = 0
    mtp_layer: Layer = ()

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    @cached_property
    def parameters(self) -> int:
        """The number of weights, not counting the MTP modules."""
        matrices = [(matrix, block.copies(matrix)) for block in self.blocks for matrix in block.matrices]
        if self.head:
            matrices.append((self.head, 1))
        return self.embedding + sum(each.size * copies for each, copies in matrices if not each.is_borrowed)

    @cached_property
    def formats(self) -> set[Format]:
        return {matrix.format for block in self.blocks for matrix in block.matrices}

    @cached_property
    def quantization(self) -> str:
        """The name of the narrowest weight format among the model's layers."""
        return min(self.formats, key=lambda format: (format.bytes, format.name)).name

    @cached_property
    def has_experts(self) -> bool:
        return any(block.routing for block in self.blocks)

    @cached_property
    def mixers(self) -> int:
        """The number of blocks that look at earlier tokens, by attention or a recurrent state."""
        return sum(bool(block.attention or block.state) for block in self.blocks)

    @cached_property
    def features(self) -> set[str]:
        attention = [each for block in self.blocks for each in block.attention]
        found = {block.kind for block in self.blocks}
        if any(each.window < ANY for each in attention):
            found.add("windowed attention")
        if any(each.is_indexer for each in attention):
            found.add("sparse attention")
        return found

    def splits_over(self, gpus: int) -> bool:
        """Return whether tensor parallelism over `gpus` is possible. GPUs beyond the KV heads hold copies."""
        attention = [each for block in self.blocks for each in block.attention if not each.is_indexer]
        heads = [each.heads for each in attention] + [each.state.heads for each in self.blocks if each.state]
        return all(count % gpus == 0 for count in heads) and all(
            each.kv_heads % gpus == 0 or gpus % each.kv_heads == 0 for each in attention
        )
