"""What a device must provide. The model and the decode loop use nothing else.

Activations are 2-D, one row a token. Ops write into arrays that the caller owns and never read a length
on the host, so a run of them can be recorded once and replayed as the sequences grow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import DTypeLike, NDArray

from speccost.models.shape import Shape

Array = Any  # lives on the device; slices along its first axis are views
Matrix = Any  # a weight matrix in the device's own layout
LOOKUP_TOKENS = 4  # the longest suffix that the n-gram drafter matches
ROW_MULTIPLE = 128  # a large buffer has spare rows up to one of these; see `linear`
COLDEST = 1e-5  # a lower temperature is greedy, as in vLLM


class Span(NamedTuple):
    """`rows` tokens of each sequence: row r of sequence s is at position lengths[s] + offset + r."""

    lengths: Array
    offset: int
    rows: int

    @property
    def total(self) -> int:
        return len(self.lengths) * self.rows

    def of(self, sequences: slice) -> "Span":
        return self._replace(lengths=self.lengths[sequences])

    def shifted(self, positions: int) -> "Span":
        return self._replace(offset=self.offset + positions)

    def last(self, rows: int) -> "Span":
        return Span(self.lengths, self.offset + self.rows - rows, rows)


class Draw(NamedTuple):
    """How one sequence's tokens are sampled. The default is greedy."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0  # 0 is no limit
    seed: int = 0  # below 2**31


class Cache(NamedTuple):
    """One layer's keys and values. The first axis is the sequence; the rest is the device's own layout."""

    keys: Array
    values: Array


class HeadWeights(NamedTuple):
    """What some architectures apply to the fused product before RoPE. Empty where they do not."""

    bias: Array
    query_norm: Array
    key_norm: Array


class Routes(NamedTuple):
    """Each row's experts, best first, and their shares of its output."""

    choices: Array
    shares: Array
    scratch: Any  # the device's own


class Ops(Protocol):
    dtype: str  # of the weights
    activation: DTypeLike
    prefill_rows: int  # enough in one pass that reading the weights is a small part of it

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...
    def upload(self, host: NDArray[Any]) -> Array: ...
    def download(self, array: Array) -> NDArray[Any]: ...
    def copy(self, source: Array, out: Array) -> None: ...
    def matrix(self, host: NDArray[Any]) -> Matrix: ...
    def random_matrix(self, rows: int, columns: int, scale: float, seed: int) -> Matrix: ...
    def cache(self, shape: Shape, width: int, capacity: int) -> Cache: ...
    def routes(self, shape: Shape, rows: int) -> Routes: ...

    def opening(self, cache: Cache, tokens: int) -> list[Array]:
        """Contiguous views that hold the first sequence's first tokens, in order along their first axis."""

    def mailbox(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """Host int32 memory that ops may write, readable after `synchronize`."""

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """The cheapest way to run `work` again. It may run `work`, which must be safe to repeat."""

    def synchronize(self) -> None: ...

    def mark(self, slot: int) -> None:
        """Note when the device reaches this point."""

    def elapsed_ms(self, first: int, last: int) -> float:
        """The time between two marks, after `synchronize`."""

    def embed(self, table: Matrix, scale: float, tokens: Array, span: Span, out: Array) -> None: ...

    def norm(self, x: Array, weight: Array, eps: float, rows: int, keep: int, out: Array) -> None:
        """RMS-normalise the last `keep` of every `rows` rows."""

    def linear(self, x: Array, weight: Matrix, out: Array, add: bool = False) -> None:
        """out = x @ weight.T, or out += that. Where both begin larger buffers, the rows after them may be used."""

    def rotate(
        self, qkv: Array, extra: HeadWeights, table: Array, shape: Shape, span: Span, cache: Cache
    ) -> None:
        """Apply RoPE. Queries stay in `qkv`; keys and values go to the cache."""

    def attend(self, qkv: Array, shape: Shape, span: Span, cache: Cache, out: Array) -> None:
        """Causal grouped-query attention of each row over its own sequence."""

    def gate(self, gate_up: Array, out: Array) -> None:
        """silu(left half) * right half."""

    def route(self, scores: Array, shape: Shape, span: Span, routes: Routes) -> None:
        """Choose each row's experts by their scores, the first of equals. Their shares are a softmax.

        `scores` has a row for each row, or is a ring as for `stash`. `expand` and `contract` must follow.
        """

    def expand(self, x: Array, gate_up: Matrix, routes: Routes, out: Array) -> None:
        """`linear` and `gate` for each choice of each row, with its expert's matrix. `out` has a row a choice."""

    def contract(self, gated: Array, down: Matrix, routes: Routes, touched: Array, x: Array) -> None:
        """Add the chosen experts' outputs to x by their shares, and the count of those experts to touched[0]."""

    def stash(self, x: Array, scale: float, tap: int, span: Span, ring: Array) -> None:
        """Write each row, scaled, as piece `tap` of ring[sequence, position % ring.shape[1]]."""

    def recall(self, ring: Array, gain: Array, norms: int, eps: float, span: Span, out: Array) -> None:
        """Read the span's rows back, RMS-normalised in `norms` equal pieces if that is not 0."""

    def join(
        self,
        embedded: Array,
        states: Array,
        gains: tuple[Array, Array],
        eps: float,
        rows: int,
        keep: int,
        is_normed: bool,
        x: Array,
        out: Array,
    ) -> None:
        """Set the norm of `embedded` beside that of the last `keep` of every `rows` states.

        x gets those states, before the norm or after it.
        """

    def choose(self, logits: Array, vocab: int, token_ids: Array, span: Span, out: Array) -> None:
        """Write each row's first largest logit below `vocab` to out[sequence, position + 1].

        A row with no such logit, since all are NaN, gives -1. `token_ids` translates, unless it is empty.
        """

    def sample(self, logits: Array, vocab: int, draws: Array, span: Span, out: Array) -> None:
        """Like `choose`, with a token drawn by the sequence's `Draw`, which is a float64 row of `draws`.

        A token's weight is exp((logit - largest) / temperature). It is kept if fewer than top_k weigh more,
        and if those hold at most top_p of the top_k's weight. The kept tokens race: each takes an
        exponential time, hashed from (seed, position, token), divided by its weight, and the first wins.
        So a draw does not depend on the depth, the batch or the order of the work.

        The top_p cut is never sorted out. A winner that misses it is dropped with all that weigh no more,
        and the rest race again.
        """

    def look_up(self, tokens: Array, span: Span, out: Array) -> None:
        """Like `choose`, with the token that followed the longest, then latest, match of the suffix.

        With no match, the last token is repeated.
        """

    def accept(self, tokens: Array, wanted: Array, lengths: Array, advance: bool, out: Array) -> None:
        """Keep each sequence's drafts up to the first that is not `wanted`, then the wanted token.

        A row of `out` is the count and then the tokens, so its length sets the depth. Lengths grow by the
        count if `advance`.
        """
