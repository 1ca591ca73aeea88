"""What a server fills in by itself: the sampling of a request that gives none, and the room in its KV cache."""

import json

import pytest
from support.stored import LOAD, SERVER, Truth

from speccost.config.sampling import GREEDY, SERVER_DEFAULT, Sampling
from speccost.core.provenance import Replica
from speccost.measuring.sweep import Sweep
from speccost.planning.measured import MeasuredModel
from speccost.subjects.config import parse_config
from speccost.subjects.server.kind import FLAVORS
from speccost.subjects.server.streams import CHAT, COMPLETIONS
from speccost.subjects.server.workload import Workload
from speccost.traffic.prompts import Prompt

HELLO = [{"role": "user", "content": "Hello"}]
OWN = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


class Replies:
    def __init__(self, info):
        self.info = info

    def json(self, path, body=None):
        return self.info if path == "/server_info" else {"usage": {"prompt_tokens": 9}}


def sampled(body):
    return {key: body[key] for key in OWN if key in body}


def sweep(**keys):
    return Sweep(parse_config({"subjects": [SERVER | keys]}).kinds()[0])


@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.parametrize("given", [{}, {"top_p": 0.5}, {"temperature": 0}])
def test_a_request_is_sent_with_only_the_settings_that_it_has(flavor, given):
    workload = Workload(None, FLAVORS[flavor], "m", [], 100, SERVER_DEFAULT, 0)
    assert sampled(workload.natural(Prompt(HELLO, sampling=Sampling(**given) if given else None), 9)) == given


@pytest.mark.parametrize(
    ("sampling", "info", "path", "sent"),
    [
        (SERVER_DEFAULT, {}, COMPLETIONS, OWN),
        (Sampling(temperature=2), {}, COMPLETIONS, OWN | {"temperature": 2}),
        (GREEDY, {}, COMPLETIONS, {"temperature": 0}),
        (SERVER_DEFAULT, {"sampling_defaults": "openai"}, COMPLETIONS, {"temperature": 1}),
        (SERVER_DEFAULT, {"model_path": "/on/another/machine"}, CHAT, {}),
    ],
)
def test_sglang_is_timed_with_the_defaults_that_its_chats_get(tmp_path, sampling, info, path, sent):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text(json.dumps(OWN | {"eos_token_id": 2}))
    client = Replies({"sampling_defaults": "model", "model_path": str(tmp_path)} | info)
    workload = Workload(client, FLAVORS["sglang"], "m", [Prompt(HELLO)], 10, sampling, 0)
    (body,) = workload.padded(1, 10, 5)
    assert (workload.cost_path, sampled(body), "messages" in body) == (path, sent, path == CHAT)


def test_what_was_measured_as_greedy_is_not_current(here):
    """Few enough of these requests leave it to the server that costs are still measured as greedy."""
    rows = [{"prompt": "a", "temperature": 0}] * 9 + [{"prompt": "b"}]
    (here / "few.jsonl").write_text("\n".join(map(json.dumps, rows)))
    greedy, few = sweep(sampling={"temperature": 0}), sweep(prompts="few.jsonl")
    assert greedy.inputs == few.inputs == {"sampling": "greedy"} != sweep().inputs
    assert "unset_sampling" in few.trace_settings.keys() - greedy.trace_settings.keys()


def test_a_load_is_held_to_the_measured_cache_and_never_to_the_one_that_vllm_states(decide):
    class Stated(Truth):
        def cell(self, sweep, key):
            cell = super().cell(sweep, key)
            return cell.model_copy(update={"setup": cell.setup | {"server": "vllm"}})

    run = {"gpus": 1, "max_width": 64, "cache_tokens": 2200}
    unknown = decide(SERVER, truth=Stated(run=run), load=LOAD)
    widest = unknown.table("capacity")["mean_width"].max()
    known = decide(SERVER, truth=Stated(run=run, telemetry={"cache_tokens": 2200}), load=LOAD)
    assert "size of the KV cache is not known" in unknown.block and "KV cache" not in known.block
    assert known.table("capacity")["mean_width"].max() <= 2 < widest


def test_a_context_has_the_cache_that_was_measured_at_or_below_it(decide):
    table = decide(SERVER | {"context": [1000, 4000]}).table("cost_table")
    replicas = [Replica(context=1000, cache_tokens=10_000), Replica(context=4000, cache_tokens=30_000)]
    model = MeasuredModel("s", table, replicas)
    found = [model.limits(1, context, True).cache_tokens for context in (500, 3000, 4000)]
    assert found == [10_000, 10_000, 30_000]
