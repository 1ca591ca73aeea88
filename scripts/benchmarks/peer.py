"""The engine's step, written on transformers: the same passes, context and single synchronization."""

import time

import torch
import transformers

from speccost.engine.model import ASSUMED_POSITIONS, LAYER_SHIFT


def build(config, device, dtype):
    """A model with random weights. Beyond its routing, a step's cost does not depend on what was learned."""
    settings = dict(config)
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def assume_routing(model, routing, width, rows, context):
    """The very experts that the engine takes with random weights. The routers still run."""
    scores = torch.tensor(routing.scores(width, ASSUMED_POSITIONS, 0), device=model.device)
    routers = [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]
    for layer, router in enumerate(routers):
        positions = (context - 1 + LAYER_SHIFT * layer + torch.arange(rows)) % ASSUMED_POSITIONS
        chosen = scores[:, positions].flatten(0, 1).topk(routing.chosen).indices
        router._forward_hooks.clear()
        router.register_forward_hook(lambda _, __, routed, chosen=chosen: (*routed[:2], chosen))


def expert_modes(routing, rows, compiled):
    """batched_mm copies an expert for each row that chooses it, and the eager loop does not compile."""
    is_narrow = rows * routing.chosen <= routing.experts
    if compiled:
        return ["batched_mm" if is_narrow else "grouped_mm"]
    return ["eager", "grouped_mm", *(["batched_mm"] if is_narrow else [])]


def compile_mode(model):
    """Use CUDA graphs if they can capture the model. grouped_mm allows that only in bfloat16 on sm_90 and sm_100."""
    if model.device.type != "cuda":
        return None
    is_fused = model.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    return "reduce-overhead" if is_fused or model.config._experts_implementation != "grouped_mm" else None


@torch.no_grad()
def prefill_ms(model, context):
    tokens, began = (
        torch.randint(model.config.vocab_size, (1, context), device=model.device),
        time.perf_counter(),
    )
    model(tokens, logits_to_keep=1).logits.argmax().item()
    return (time.perf_counter() - began) * 1e3


def pick(logits, draw):
    if not (draw and draw.temperature):
        return logits.argmax(-1)
    scores = transformers.TemperatureLogitsWarper(draw.temperature)(None, logits.flatten(0, 1).float())
    if draw.top_k:
        scores = transformers.TopKLogitsWarper(draw.top_k)(None, scores)
    if draw.top_p < 1:
        scores = transformers.TopPLogitsWarper(draw.top_p)(None, scores)
    return scores.softmax(-1).multinomial(1).view(logits.shape[:2])


class Cached:
    """A model with `length` tokens in its cache: eager, or compiled over a static cache."""

    def __init__(self, model, width, length, room, compiled, draw=None):
        config, self.length, self.compiled = model.config, length, compiled
        if compiled:
            self.cache = transformers.StaticCache(config=config, max_cache_len=length + room)
        else:
            self.cache = transformers.DynamicCache(config=config)
        size = width, config.num_key_value_heads, length, model.model.layers[0].self_attn.head_dim
        for layer in range(config.num_hidden_layers):
            self.cache.update(*torch.randn(2, *size, device=model.device, dtype=model.dtype), layer)

        def predict(tokens, keep):
            return pick(model(tokens, past_key_values=self.cache, logits_to_keep=keep).logits, draw)

        mode = compile_mode(model)
        self.predict = (
            torch.compile(predict, mode=mode, fullgraph=True, dynamic=False) if compiled else predict
        )

    def roll_back(self, tokens):
        if self.compiled:
            torch._foreach_sub_([layer.cumulative_length for layer in self.cache.layers], tokens)
        else:
            self.cache.crop(-tokens)


def make_step(target, draft, width, depth, context, compiled, draw):
    """With no draft model the last token is proposed again, in place of an n-gram lookup."""
    torch.compiler.reset()
    verifier = Cached(target, width, context - 1, depth + 1, compiled, draw)
    drafter = depth and draft and Cached(draft, width, context - 2, depth + 1, compiled)
    last = torch.randint(target.config.vocab_size, (width, 2), device=target.device)

    @torch.no_grad()
    def step():
        torch.compiler.cudagraph_mark_step_begin()
        fed, tokens = last, [last[:, 1:]]
        for _ in range(depth):
            fed = drafter.predict(fed, 1).clone() if drafter else last[:, 1:]
            tokens.append(fed)
        tokens = torch.cat(tokens, 1)
        wanted = verifier.predict(tokens, depth + 1)
        kept = (tokens[:, 1:] == wanted[:, :-1]).cumprod(1).sum(1)
        verifier.roll_back(depth + 1)
        if drafter:
            drafter.roll_back(depth + 1)
        return kept.tolist()

    return step
