"""Every flag that speccost writes, for each kind of drafter, read by the real servers' own code."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
from support import configs
from support.project import ROOT
from support.servers import INSTALLED, STAND_IN, launching, needs
from support.stored import SERVER, Truth
from test_exports import SUBJECT, export

from speccost.core.errors import Refusal
from speccost.models.heads import ModelPair
from speccost.subjects.capabilities import tiers_of
from speccost.subjects.config import parse_config
from speccost.subjects.server.kind import FLAVORS
from speccost.subjects.server.sglang import Sglang
from speccost.subjects.server.vllm import follows_tiers


def named(architecture, config, **keys):
    return config | {"architectures": [architecture]} | keys


QWEN, SMALL = (named("Qwen3ForCausalLM", configs.shipped(name)) for name in ("qwen3-8b", "qwen3-0.6b"))
HEAD = QWEN | {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 2048}
EAGLE3 = named("LlamaForCausalLMEagle3", HEAD, draft_vocab_size=32000)
BLOCK = QWEN | {"num_hidden_layers": 5, "num_target_layers": 36, "block_size": 16}
TAPS = {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}
GLM = named("Glm4MoeForCausalLM", configs.GLM, num_key_value_heads=8, max_position_embeddings=8192)
MINIMAX = next(each for each in configs.EVERY_FAMILY if each["model_type"] == "minimax_m2")
GEMMA = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
PROPOSAL = {"proposal_type": "greedy", "speculative_tokens": 3}
# Each drafter, with its target.
PAIRS = {
    "ngram": ("ngram", QWEN),
    "model": (SMALL, QWEN),
    "other-vocabulary": (SMALL | {"vocab_size": 151808}, QWEN),
    "mtp": ("mtp", GLM | {"num_nextn_predict_layers": 1}),
    "mtp-of-three": ("mtp", GLM | {"num_nextn_predict_layers": 3}),
    "mtp-of-none": ("mtp", QWEN),
    "mtp-unserved": ("mtp", named("MiniMaxM2ForCausalLM", MINIMAX, num_mtp_modules=3, num_key_value_heads=8)),
    "eagle": (named("LlamaForCausalLM", HEAD), QWEN),
    "eagle3": (EAGLE3, QWEN),
    "authors": (named("LlamaForCausalLM", EAGLE3), QWEN),
    "speculators": (
        {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {"proposal_methods": [PROPOSAL], "verifier": {"name_or_path": "a/b"}},
            "draft_vocab_size": 32000,
            "transformer_layer_config": HEAD,
        },
        QWEN,
    ),
    "parallel": (named("PEagleDraftModel", EAGLE3), QWEN),
    "dflash": (named("DFlashDraftModel", BLOCK, dflash_config=TAPS), QWEN),
    "dspark": (
        named("DSparkDraftModel", BLOCK, block_size=7)
        | {"dflash_config": TAPS | {"projector_type": "dspark", "markov_rank": 256}},
        QWEN,
    ),
    "assistant": (
        named("Gemma4AssistantForCausalLM", {"model_type": "gemma4_assistant", "backbone_hidden_size": 2304})
        | {"text_config": GEMMA | {"num_hidden_layers": 4, "vocab_size_per_layer_input": 0}},
        named("Gemma4ForCausalLM", GEMMA),
    ),
}
NO_MTP = {"mtp-of-none", "mtp-unserved"}
REFUSED = {
    "vllm": {*NO_MTP, "parallel", "other-vocabulary"},
    "sglang": {*NO_MTP, "parallel", "other-vocabulary", "eagle", "authors", "speculators"},
}
DEPTHS = {1: 3, 9: 2, 10: 1}


def saved(folder, name):
    draft, target = PAIRS[name]
    return ModelPair(
        draft if isinstance(draft, str) else configs.save(folder / name, draft),
        configs.save(folder / f"target-{list(PAIRS).index(name)}", target),
    )


def subject(flavor, pair):
    launch = ["true", *{"vllm": ["serve"], "sglang": ["--model-path"]}[flavor], pair.target]
    return SERVER | {"flavor": flavor, "launch": launch, "draft": pair.draft}


def checked(flavor, pair):
    return parse_config({"subjects": [subject(flavor, pair)]}).kinds()[0].check(3, here=False)


def read_by(flavor, commands):
    folder = ROOT / "tests/servers" / flavor
    env = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "SGLANG_USE_CPU_ENGINE": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    program = [INSTALLED / f"{flavor}-env/bin/python", folder / "read_flags.py"]
    printed = subprocess.check_output(program, input=json.dumps(commands), env=env, text=True)
    return json.loads(printed.splitlines()[-1])


def commands_of(name, folder, command, rivals=()):
    """Returns the commands of a measurement and of a deployment, by their drafter and their purpose."""
    flavor, commands = FLAVORS[name], {}
    for drafter in PAIRS:
        pair = saved(folder, drafter)
        keys, launch = flavor.drafter_keys(pair.draft), command(pair.target)
        flags = {"3": flavor.flags(3, keys)}
        if drafter not in REFUSED[name]:
            flags["1"] = flavor.flags(1, keys)
            flags |= {"rival": flavor.adaptive_flags(3, keys)} if drafter in rivals else {}
            if flavor.takes_schedule(keys):
                flags["zero"] = flavor.zero_tier_flags(3, keys, folder / "zero.json")
                flags["schedule"] = flavor.schedule_flags(tiers_of(DEPTHS), keys)
        measuring = [*flavor.measuring_flags(launch), *flavor.address(8000)]
        for purpose, words in flags.items():
            commands[f"{drafter} {purpose}"] = [*flavor.environment(keys), *launch, *words, *measuring]
    return commands


@pytest.mark.parametrize("flavor", REFUSED)
def test_a_drafter_that_the_server_cannot_run_is_refused_before_any_start(tmp_path, flavor):
    refused = set()
    for name in PAIRS:
        try:
            checked(flavor, saved(tmp_path, name))
        except Refusal:
            refused.add(name)
    assert refused == REFUSED[flavor]


@pytest.mark.parametrize(
    ("name", "said"), [("parallel", "P-EAGLE"), ("other-vocabulary", "equal vocabularies")]
)
def test_nor_is_it_predicted(tmp_path, name, said):
    pair = saved(tmp_path, name)
    keys = {"name": "s", "target": pair.target, "draft": pair.draft, "hardware": "h100", "acceptance": 0.7}
    with pytest.raises(Refusal, match=said):
        parse_config({"subjects": [keys | {"kind": "prediction"}]}).kinds()[0].check_inputs(3)


@pytest.mark.parametrize(("name", "is_run"), [("mtp", True), ("mtp-of-three", False), ("dflash", False)])
def test_a_schedule_of_several_depths_needs_a_drafter_that_follows_its_tiers(decide, here, name, is_run):
    pair = saved(here, name)
    truth = Truth(lambda n, k, _: {1: (10, 11, 12), 8: (10, 11, 40)}[n][k], facts=checked("vllm", pair))
    found = decide(subject("vllm", pair), truth=truth, widths=[1, 8], depths=[1, 2])
    assert found["policy"] == ("plan" if is_run else "k=1")
    assert {"per_batch_size" in found.export(file) for file in ("serve.sh", "vllm.json")} == {is_run}


def test_a_block_drafter_may_still_be_switched_off_by_width(decide):
    dflash = SUBJECT | {"export": {"vllm": {"method": "dflash"}}}
    assert "[[1, 1, 2], [2, 5, 0]]" in export(decide, {1: 2, 4: 0}, subject=dflash).export("vllm.json")
    stepped = export(decide, {1: 2, 4: 1}, subject=dflash)
    assert stepped.export("vllm.json") is None and "in every tier" in stepped.export("README.md")


def test_an_sglang_that_cannot_see_its_key_file_still_starts(here, monkeypatch, capsys):
    (here / "script").write_text(
        'case "$*" in *--config*) echo "ValueError: Config file not found: $2"; exit 1;; esac\n'
        f'shift; exec {shlex.join(STAND_IN)} vllm "$@"\n'
    )
    with launching(["sh", "script"], "sglang", monkeypatch) as client:
        assert client.json("/v1/models")["data"]
    assert "other users can send it requests" in capsys.readouterr().out


def test_an_sglang_that_is_too_old_is_named():
    class Old:
        def json(self, path):
            return {"data": [{"id": "m"}], "version": "0.5.23.post1", "speculative_algorithm": "EAGLE"}

    with pytest.raises(Refusal, match=r"this is SGLang 0\.5\.23\.post1.*Install 1\.0\.1"):
        Sglang().describe(Old())


@needs("vllm")
@pytest.mark.slow
def test_vllm(tmp_path):
    commands = commands_of("vllm", tmp_path, lambda target: ["--model", target], rivals=["dspark"])
    found = read_by("vllm", commands)
    assert "same vocabulary size" in found.pop("other-vocabulary 3")["error"]
    assert "Eagle3PEagleDraftModel" in found.pop("parallel 3")["error"]
    # It takes the whole target for the MTP module that it lacks.
    assert {found.pop(f"{name} 3")["class"] for name in NO_MTP} == {
        "Qwen3ForCausalLM",
        "MiniMaxM2ForCausalLM",
    }
    assert {name: each["error"] for name, each in found.items() if "error" in each} == {}

    schedules = {"zero": [[1, 65536, 0]], "schedule": list(map(list, tiers_of(DEPTHS)))}
    methods = {"model": "draft_model", "mtp-of-three": "mtp", "assistant": "mtp"}
    methods |= {"authors": "eagle3", "speculators": "eagle3"}
    for name, each in found.items():
        drafter, purpose = name.split()
        assert (each["method"], each["depth"]) == (methods.get(drafter, drafter), 1 if purpose == "1" else 3)
        assert (each["schedule"], each["is_adaptive"]) == (schedules.get(purpose), purpose == "rival")
        if purpose == "schedule":
            pair = saved(tmp_path, drafter)
            ignores_tiers = each["speculator"].startswith(("DFlash", "DSpark", "MultiModule"))
            assert follows_tiers(FLAVORS["vllm"].drafter_keys(pair.draft), pair.mtp_modules) != ignores_tiers


@needs("sglang")
@pytest.mark.slow
def test_sglang(decide, here):
    sizes = [1, 2, 4, 8, 16]
    commands = commands_of("sglang", here, lambda target: ["--model-path", target, "--device", "cuda"])
    commands["no environment"] = commands["eagle3 3"][2:]
    commands["rounded"] = [*commands["eagle3 schedule"], "--cuda-graph-bs-decode", *map(str, sizes)]
    assert FLAVORS["sglang"].graph_sizes(commands["rounded"]) == sizes
    shutil.copy(
        export(decide, DEPTHS, subject=SUBJECT | {"export": {}}) and "results/s/export/sglang.json", here
    )
    found = read_by("sglang", commands)
    assert "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN" in found.pop("no environment")["error"]
    assert found.pop("rounded")["schedule"][:10] == [3, *[2] * 7, 0, 0]
    del found["other-vocabulary 3"]  # only the worker that has loaded both models compares them
    for name in REFUSED["sglang"] - {"other-vocabulary"}:
        # It would build the class that the checkpoint names, which is a whole model's or none that it has.
        each, (draft, target) = found.pop(f"{name} 3"), PAIRS[name]
        assert "error" in each or [each["class"]] == (target if draft == "mtp" else draft)["architectures"]
    assert {name: each["error"] for name, each in found.items() if "error" in each} == {}

    schedules = {"zero": [0] * 20, "schedule": [3, *[2] * 8, 1, *[0] * 10]}
    methods = {"model": "STANDALONE", "assistant": "FROZEN_KV_MTP"}
    methods |= {"mtp": "EAGLE", "mtp-of-three": "EAGLE"}
    for name, each in found.items():
        drafter, purpose = name.split()
        assert each["method"] == methods.get(drafter, drafter.upper())
        wanted = 1 if purpose == "1" else 3, 1, schedules.get(purpose)
        assert (each["depth"], each["breadth"], each["schedule"]) == wanted


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
@pytest.mark.slow
def test_llamacpp():
    """It reads its flags in order, so it gets to --version only if it has taken all before that."""
    flavor = FLAVORS["llamacpp"]

    def takes(flags):
        words = ["llama-server", *flags, *flavor.measuring_flags([]), *flavor.address(8000), "--version"]
        return subprocess.run(words, capture_output=True).returncode == 0

    for draft in ("ngram", "mtp", "small.gguf", "a-eagle3.gguf", "gemma-4-it-assistant.gguf"):
        assert takes(flavor.flags(3, flavor.drafter_keys(draft))), draft
    assert not takes(flavor.flags(3, {"type": "draft-assistant"}))
