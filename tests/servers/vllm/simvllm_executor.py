"""vLLM's executor with the model replaced by a clock. ../README.md gives its arithmetic."""

import os
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

DEFAULTS = {"BASE_MS": 20, "ROW_MS": 0.25, "PREFILL_MS": 0.005, "CACHED_MS": 0, "DRAFT_MS": 2, "LOADED_MS": 0}
DEFAULTS |= {"ACCEPT": 0.6, "HEAT": 0, "REACH": 1e9, "END": 120, "BLOCKS": 20000}
BASE, ROW, PREFILL, CACHED, DRAFT, LOADED, ACCEPT, HEAT, REACH, END, BLOCKS = (
    float(os.environ.get(f"SIM_{name}", default)) for name, default in DEFAULTS.items()
)
WINDOW = int(os.environ.get("SIM_WINDOW", 0))
LOG = Path(os.environ.get("SIM_LOG", os.devnull)).open("a")  # noqa: SIM115


class SimExecutor(Executor):
    def _init_executor(self):
        self.device, self.free_at, self.requests, self.random = ThreadPoolExecutor(1), 0, {}, random.Random(0)
        self.spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.bfloat16)

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self):
        pass

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        layers = {"layer": FullAttentionManager.layer_config(self.spec)}
        if WINDOW:
            layers["windowed"] = SlidingWindowManager.layer_config(self.spec, sliding_window=WINDOW)
        return [
            {
                "get_kv_cache_layer_configs": layers,
                "get_supported_kv_cache_layouts": ["LBNHC"],
                "determine_available_memory": int(BLOCKS) * self.spec.page_size_bytes,
                "compile_or_warm_up_model": CompilationTimes(0, 0),
                "get_supported_tasks": ("generate",),
            }.get(method)
        ]

    def execute_model(self, step, non_block=False):
        for name in step.finished_req_ids:
            self.requests.pop(name, None)
        for new in step.scheduled_new_reqs:
            self.requests[new.req_id] = dict(
                left=len(new.prefill_token_ids) - new.num_computed_tokens,
                written=len(new.prefill_token_ids) - len(new.prompt_token_ids),
                params=new.sampling_params,
                prompt=len(new.prompt_token_ids),
            )
        self.step, done = step, Future()
        done.set_result(None if step.total_num_scheduled_tokens else ModelRunnerOutput(req_ids=[]))
        return done if non_block else done.result()

    def sample_tokens(self, grammar_output, non_block=False):
        step, tokens, ms = self.step, [], BASE + DRAFT * self.step.num_spec_tokens_to_schedule
        is_loaded, is_steady = bool(self.vllm_config.speculative_config), True
        ms += LOADED * is_loaded
        for name, count in step.num_scheduled_tokens.items():
            request = self.requests[name]
            context = request["prompt"] + request["written"]
            ms += PREFILL * count if request["left"] > 0 else ROW * count + CACHED * context
            is_steady &= request["left"] <= 0 and request["params"].ignore_eos
            chance = (ACCEPT - HEAT * request["params"].temperature) * (context <= REACH)
            request["left"] -= count
            emitted = int(request["left"] <= 0)
            for _ in step.scheduled_spec_decode_tokens.get(name, ()):
                if self.random.random() >= chance:
                    break
                emitted += 1
            tokens.append([self.random.randrange(1000, 20000) for _ in range(emitted)])
            request["written"] += emitted
            if emitted and request["written"] > END and not request["params"].ignore_eos:
                tokens[-1][-1] = self.model_config.hf_config.eos_token_id
        self.free_at = due = max(self.free_at, time.perf_counter()) + ms / 1e3
        drafts = max(map(len, step.scheduled_spec_decode_tokens.values()), default=0)
        # The step's end, its width and depth, whether a drafter is loaded, and whether it is of a cost window.
        print(due, len(tokens), drafts, is_loaded, is_steady, sep=",", file=LOG, flush=True)
        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), sampled_token_ids=tokens)
        done = self.device.submit(lambda: time.sleep(max(due - time.perf_counter(), 0)) or output)
        return done if non_block else done.result()

    def take_draft_token_ids(self):
        names = list(self.step.num_scheduled_tokens)
        return DraftTokenIds(names, [[1000] * self.step.num_spec_tokens_to_schedule for _ in names])
