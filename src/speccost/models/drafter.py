"""What a drafter runs in a step of k drafts, for each sequence.

| Kind | Passes | Rows |
|---|---|---|
| a small model | k | 1 |
| MTP, EAGLE, EAGLE-3 | k | k + 1 in the first, which takes in what was verified; then 1 |
| P-EAGLE | 1 | those k + 1, and k - 1 masks |
| DFlash | 1 | the last token and k masks |
| DSpark | 1, then k low-rank corrections | k |

A head that reads several of the target's layers first reduces them to one, for each of the k + 1 rows.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from speccost.core.errors import Refusal
from speccost.models import checkpoint
from speccost.models.blocks import feed_forward, grouped_attention
from speccost.models.description import ANY, Block, Description, Layer, Matrix
from speccost.models.families import FAMILIES
from speccost.models.keys import Keys, head_kind
from speccost.models.quantization import quantized, read_scheme

BLOCK_KINDS = ("dflash", "dspark")
USUAL = ("eagle3", "eagle", *BLOCK_KINDS)
NESTED = ("transformer_layer_config", "eagle_config", "dflash_config")
VOCAB_PADDING = 256  # models of one tokenizer differ by up to so many unused rows


class DraftPass(NamedTuple):
    part: str  # a key of DrafterShape.parts
    rows: int
    logits: int
    times: int = 1


@dataclass(frozen=True)
class DrafterShape:
    kind: str
    parts: dict[str, Description]  # "body", and perhaps "intake" and "correction"; none for ngram
    most_depth: int = ANY
    modules: int = 1  # bodies that are used in rotation

    def passes(self, k: int) -> list[DraftPass]:
        if k == 0 or not self.parts:
            return []
        passes = {
            "model": [DraftPass("body", 1, 1, k)],
            "peagle": [DraftPass("body", 2 * k, k)],
            "dflash": [DraftPass("body", k + 1, k)],
            "dspark": [DraftPass("body", k, k), DraftPass("correction", 1, 1, k)],
        }.get(self.kind, [DraftPass("body", k + 1, 1), DraftPass("body", 1, 1, k - 1)])
        return [each for each in (DraftPass("intake", k + 1, 0), *passes) if each.part in self.parts]


def drafter_for(name: str, target: Description) -> DrafterShape:
    """Return the drafter that `name` stands for: ngram, mtp, a kind of head such as eagle3, or a model."""
    if (word := name.lower()) == "ngram":
        return DrafterShape("ngram", {})
    if word == "mtp":
        return _mtp(target)
    if word in USUAL and not checkpoint.local(name):
        return head_drafter(word, usual_head(word, target), target, {})
    found = checkpoint.fetch_config(name)
    if not (kind := kind_of(found, target.hidden)):
        if abs((model := found.description).vocab - target.vocab) > VOCAB_PADDING:
            raise Refusal(
                f"{name} has another tokenizer: {model.vocab} tokens against the target's {target.vocab}. "
                "Use a small model of the target's family"
            )
        return DrafterShape("model", {"body": model})
    try:
        return head_drafter(kind, found.config, target, found.quant_file)
    except Refusal as error:
        raise Refusal(f"{name}: {error}") from None


def kind_of(found: checkpoint.Checkpoint, target_hidden: int) -> str | None:
    """Return which kind of head the checkpoint is, or None if it is a whole model."""
    # No language model has one layer of its target's width, but the first EAGLE heads say nothing more.
    is_thin = (found.config.get("num_hidden_layers"), found.config.get("hidden_size")) == (1, target_hidden)
    return head_kind(found.config, found.name) or ("eagle" if is_thin else None)


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    for key in NESTED:
        config = config | Keys(config).typed(key, dict)
    return config


def _projection(*matrices: Matrix) -> Layer:
    return (Block("projection", matrices, len(matrices) + 1),)


def _borrowed_head(target: Description) -> Matrix | None:
    return target.head and target.head._replace(is_borrowed=True)


def _mtp(target: Description) -> DrafterShape:
    if not target.mtp_modules:
        raise Refusal(
            "the target has no MTP module. Set `draft` to a head such as eagle3, a small model, or ngram"
        )
    layers = _projection(Matrix("fc", 2 * target.hidden, target.hidden, 1)), target.mtp_layer
    body = replace(target, layers=layers, head=_borrowed_head(target), embedding=0)
    return DrafterShape("mtp", {"body": body}, modules=target.mtp_modules)


def usual_head(kind: str, target: Description) -> dict[str, Any]:
    """Return the config.json of a typical head: the target's own layer if that is plain, or one as wide."""
    is_block, hidden = kind in BLOCK_KINDS, target.hidden
    first = next((each for block in target.blocks for each in block.attention), None)
    heads, kv_heads, size = max(hidden // 1024, 1) * 8, 8, 128
    if first and first.width == first.cached:
        heads, kv_heads, size = first.heads, first.kv_heads, first.cached // 2
    dense = [block.matrices[0].outputs for block in target.blocks if block.kind == "feed-forward"]
    inner = dense[0] if dense else hidden * (3 if is_block else 6)
    config: dict[str, Any] = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": (8 if target.has_experts else 5) if is_block else 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "vocab_size": target.vocab,
    }
    own: dict[str, dict[str, Any]] = {
        "eagle3": {"draft_vocab_size": min(32000, target.vocab)},
        "dflash": {"block_size": 16},
        "dspark": {"block_size": 7, "markov_rank": 256},
    }
    return config | own.get(kind, {})


def head_drafter(
    kind: str, config: dict[str, Any], target: Description, quant_file: dict[str, Any]
) -> DrafterShape:
    if kind not in USUAL:
        raise Refusal(
            "an assistant head, which shares the target's KV cache, is not supported. Measure it with `kind: server`"
        )
    config = flattened(config)
    if (family := config.get("model_type")) not in ("llama", "qwen2", "qwen3", "mistral"):
        raise Refusal(f"a head of architecture {family!r} is not supported. Measure it with `kind: server`")
    keys = Keys(FAMILIES[family].defaults | config)
    keys.skip(*NESTED, "transformer_layer_architecture", "use_aux_hidden_state")
    keys.skip("confidence_head_alpha", "confidence_head_with_markov", "enable_confidence_head")
    for key, known in (("attention_mode", "gqa"), ("markov_head_type", "vanilla")):
        if keys.get(key, known) != known:
            raise Refusal(f"{key} {keys.get(key)!r} is not supported. Measure it with `kind: server`")
    if keys.get("projector_type") == "dspark":
        kind = "dspark"
    elif kind == "eagle3" and (
        keys.get("parallel_drafting") or "peagle" in str(keys.get("architectures")).lower()
    ):
        kind = "peagle"
    taps = _check_target(keys, target) or (5 if kind in BLOCK_KINDS else 3)
    layers, hidden = FAMILIES[family].stack(keys).layers, keys.hidden
    intake = [Matrix("fc", taps * target.hidden, hidden, 1)]
    head = _borrowed_head(target)
    if own_vocab := keys.count("draft_vocab_size"):
        head = Matrix("lm_head", hidden, own_vocab)
    body = Description(kind, hidden, target.vocab, (), head)
    parts, most_depth = {}, ANY
    if kind == "eagle":
        layers, intake = [_projection(Matrix("fc", 2 * hidden, hidden, 1)), *layers], []
    elif kind in ("eagle3", "peagle"):
        window = layers[0][0].attention[0].window
        layers[0] = grouped_attention(keys, window, inputs=2 * hidden), feed_forward(keys)
    else:
        # What was verified becomes keys and values in every layer.
        both = [
            each for layer in layers for each in layer[0].matrices if each.name[-6:] in ("k_proj", "v_proj")
        ]
        intake.append(both[0]._replace(outputs=sum(each.outputs for each in both), is_borrowed=True))
        most_depth = keys.size("block_size") - (kind == "dflash")
    if kind == "dspark":
        rank, rows = keys.size("markov_rank"), own_vocab or target.vocab
        parts["correction"] = replace(body, head=Matrix("markov", rank, rows), embedding=rank * target.vocab)
        body = replace(body, head=Matrix("lm_head", hidden, rows), embedding=hidden * target.vocab)
    if intake:
        parts["intake"] = Description(kind, hidden, target.vocab, (_projection(*intake),))
    scheme = read_scheme(keys, quant_file)
    keys.refuse_unread()
    return DrafterShape(
        kind, parts | {"body": quantized(replace(body, layers=tuple(layers)), scheme)}, most_depth
    )


def _check_target(keys: Keys, target: Description) -> int:
    """Refuse a head made for another target. Return how many layers it reads, or 0 if it does not say."""
    layers = len(target.layers)
    taps = keys.typed(
        keys.spelled(
            "target_layer_ids", "eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "layer_ids"
        ),
        list,
    )
    faults = [
        f"its {what} is {its}, and the target's {theirs}"
        for what, its, theirs, slack in (
            ("hidden size", keys.size("target_hidden_size", keys.hidden), target.hidden, 0),
            ("vocabulary", keys.size("vocab_size"), target.vocab, VOCAB_PADDING),
            ("count of target layers", keys.size("num_target_layers", layers), layers, 0),
        )
        if abs(its - theirs) > slack
    ]
    if any(type(tap) is not int or tap > layers for tap in taps):
        faults.append(f"it reads layers {taps}, and the target has {layers}")
    if faults:
        raise Refusal(
            f"the head was made for another target: {faults[0]}. "
            f"Set `draft` to a head that was trained for this target, or for a typical one to {', '.join(USUAL)}"
        )
    return len(taps)
