"""Prints what SGLang's own argument and config code makes of each command in the JSON on standard input."""

import json
import os
import sys
import traceback
from unittest.mock import patch

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.adaptive_spec_params import AdaptiveSpeculativeParams


def read(words):
    (given := prepare_server_args(words)).resolve_once()
    found, steps = resolving_view(given), None
    # As the worker that loads the drafter does.
    draft = found.speculative_algorithm != "NGRAM" and ModelConfig.from_server_args(
        given,
        found.speculative_draft_model_path,
        is_draft_model=True,
        context_length=ModelConfig.from_server_args(given).context_len,
    )
    if found.speculative_adaptive:
        schedule = AdaptiveSpeculativeParams(found.speculative_num_steps, found.speculative_adaptive_config)
        schedule.set_cuda_graph_bs(found.cuda_graph_bs_decode)
        steps = [schedule.get_steps_for_batch(n) for n in range(1, 21)]
    return {
        "method": found.speculative_algorithm,
        "depth": found.speculative_num_draft_tokens - 1,
        "breadth": found.speculative_eagle_topk,
        "schedule": steps,
        "class": draft and draft.hf_config.architectures[0],
    }


answers = {}
for name, words in json.load(sys.stdin).items():
    variables = dict(word.split("=") for word in words[: words.index("--model-path")] if "=" in word)
    try:
        with patch.dict(os.environ, variables):
            answers[name] = read(words[words.index("--model-path") :])
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        answers[name] = {"error": repr(error)}
print(json.dumps(answers))
