"""Prints what vLLM's own argument and config code makes of each command in the JSON on standard input."""

import json
import sys
import traceback

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

registry._run_in_subprocess = lambda inspect_model: inspect_model()  # saves a process for each architecture
type(current_platform).support_static_graph_mode = classmethod(lambda _: True)  # as on a GPU
parser = make_arg_parser(FlexibleArgumentParser())


def read(words):
    validate_parsed_serve_args(given := parser.parse_args(words))
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config(UsageContext.OPENAI_API_SERVER)
    found = config.speculative_config
    draft = found.draft_model_config
    return {
        "method": found.method,
        "depth": found.num_speculative_tokens,
        "schedule": found.num_speculative_tokens_per_batch_size,
        "is_adaptive": found.enable_adaptive_verification,
        "class": draft and draft.architecture,
        "speculator": found.speculator_config.speculator_class.rpartition(".")[2],
    }


answers = {}
for name, words in json.load(sys.stdin).items():
    try:
        answers[name] = read(words)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        answers[name] = {"error": str(error)}
print(json.dumps(answers))
