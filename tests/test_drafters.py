"""What each flavor makes of `draft` and `launch`, and the command that a plan ends in."""

import json
import shlex
import shutil
import subprocess

import pytest
from support.stored import SERVER, Truth

from speccost.core.errors import Refusal
from speccost.measuring.sweep import Sweep
from speccost.models.heads import drafter_kind
from speccost.subjects.config import parse_config
from speccost.subjects.server.credentials import without_secrets
from speccost.subjects.server.launch import CANNOT


def server(flavor="vllm", **keys):
    subject = {"name": "s", "kind": "server", "flavor": flavor, "launch": ["true"], "gpus": 0} | keys
    return parse_config({"subjects": [subject]}).kinds()[0]


@pytest.mark.parametrize(
    ("name", "config", "kind"),
    [
        ("head", {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000}, "eagle3"),
        (
            "head",
            {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "draft_vocab_size": 32000},
            "eagle3",
        ),
        ("head", {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}, "eagle3"),
        ("EAGLE-llama2-chat-7B", {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}, "eagle"),
        (
            "head",
            {"architectures": ["DFlashDraftModel"], "dflash_config": {}, "num_hidden_layers": 5},
            "dflash",
        ),
        (
            "head",
            {"architectures": ["DSparkDraftModel"], "dflash_config": {}, "num_hidden_layers": 5},
            "dspark",
        ),
        ("head", {"model_type": "gemma4_assistant", "num_hidden_layers": 4}, "assistant"),
        ("beagle-assistant", {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 24}, "model"),
        ("Qwen3-8B-Eagle-3.gguf", None, "eagle3"),
        ("small-assistant.gguf", None, "model"),
    ],
)
def test_a_head_is_known_by_its_config_or_its_name(tmp_path, name, config, kind):
    if config:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    assert drafter_kind(str(tmp_path / name)) == kind


@pytest.mark.parametrize(
    ("flavor", "draft", "flags"),
    [
        ("vllm", "MTP", """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'"""),
        ("vllm", "./a-dflash", '"method": "dflash", "model": "./a-dflash"'),
        ("vllm", "ngram", '"prompt_lookup_min": 1'),
        (
            "sglang",
            "mtp",
            "NEXTN --speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3",
        ),
        ("sglang", "./a-eagle3", "--speculative-algorithm EAGLE3 --speculative-draft-model-path ./a-eagle3"),
        ("llamacpp", "mtp", "--spec-type draft-mtp --spec-draft-n-max 2"),
        ("llamacpp", "a-eagle3.gguf", "-md a-eagle3.gguf --spec-type draft-eagle3"),
        ("llamacpp", "gemma-4-31B-it-assistant.gguf", "assistant.gguf --spec-type draft-mtp"),
        ("llamacpp", {"type": "draft-dflash", "model": "a.gguf"}, "-md a.gguf --spec-type draft-dflash"),
        ("metrale", "mtp", "--num-drafts 2 --mtp-gate force --mtp-k-ladder 32:2 --mtp-dcut-ratio 1.0"),
    ],
)
def test_flags(flavor, draft, flags):
    kind = server(flavor, draft=draft)
    capabilities = kind.capabilities(kind.check(2, here=True))
    assert flags in shlex.join(capabilities.flags(2)) and capabilities.flags(0) == []


@pytest.mark.parametrize(
    ("flavor", "keys", "message"),
    [
        ("sglang", {"draft": {"algorithm": "EAGLE3", "eagle_topk": 4}}, "eagle-topk must be 1"),
        ("sglang", {"draft": {"algorithm": "NGRAM", "num_draft_tokens": 9}}, "leave num-draft-tokens out"),
        (
            "vllm",
            {"draft": {"method": "mtp", "num_speculative_tokens": 3}},
            "leave num_speculative_tokens out",
        ),
        ("llamacpp", {"draft": {"n_max": 3}}, "takes `type`"),
        ("llamacpp", {"draft": "ngram", "launch": ["true", "-hfd", "a/b"]}, "leave -hfd out"),
        ("metrale", {"draft": "ngram"}, "own MTP head"),
    ],
)
def test_a_setting_that_would_be_overridden_is_refused(flavor, keys, message):
    with pytest.raises(Refusal, match=message):
        server(flavor, **keys).check(2, here=True)


@pytest.mark.parametrize(
    "words",
    [
        ["env", "HF_TOKEN=s3cret", "vllm"],
        ["vllm", "--hf-token", "s3cret"],
        ["vllm", "--api_key=s3cret"],
        ["sglang", "--admin-api-key", "s3cret"],
        ["docker", "run", "--env=VLLM_API_KEY=s3cret", "image"],
        ["sh", "-c", 'HF_TOKEN=s3cret vllm --api-key s3cret "$@"'],
        ["vllm", "--model-loader-extra-config", '{"api_key": "s3cret"}'],
        ["vllm", "https://me:s3cret@host/model"],
    ],
)
def test_a_secret_in_launch_is_refused_without_being_shown(words):
    with pytest.raises(Refusal, match="would be written to the results") as refusal:
        server(launch=words)
    assert "s3cret" not in str(refusal.value)
    assert "s3cret" not in str(server(launch=without_secrets(words)).subject)


def test_what_only_names_a_secret_is_allowed():
    words = [
        "docker",
        "-e",
        "HF_TOKEN",
        "--api-key-file",
        "keys",
        "--max-num-batched-tokens",
        "9",
        "A_KEY=$KEY",
    ]
    assert server(launch=words).subject.launch == words


@pytest.mark.parametrize("word", ["model", "--model-path=model", "model:/in/container"])
def test_a_replaced_model_folder_makes_the_cells_stale(pair, tmp_path, monkeypatch, word):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pair[0], "model")
    before = Sweep(server(launch=["true", word])).cell_digest
    assert Sweep(server(launch=["true", word], acceptance_steps=50)).cell_digest == before
    shutil.copytree(pair[1], "model", dirs_exist_ok=True)
    assert Sweep(server(launch=["true", word])).cell_digest != before


@pytest.mark.parametrize(
    ("line", "is_about_depth"),
    [
        ("  Value error, num_speculative_tokens:4 must be divisible by n_predict=3 [type=value_error]", True),
        ("ERROR [core.py:9] torch.OutOfMemoryError: CUDA out of memory.", True),
        ("  Value error, no such model [type=value_error, input_value={'num_speculative_tokens': 4}]", False),
        ("ERROR [core.py:9]     load(config.num_speculative_tokens)", False),
    ],
)
def test_only_an_error_about_the_depth_or_memory_makes_a_depth_infeasible(line, is_about_depth):
    assert bool(CANNOT.search(line)) == is_about_depth


@pytest.mark.parametrize(
    ("wide_ms", "flags", "said"),
    [
        ((12, 30), ["--spec-draft-n-max", "1"], "1.83x with k=2 at batch size 1, not 1.55x"),
        ((20, 30), [], "no one depth pays at every batch size"),
    ],
)
def test_serve_sh_is_the_users_own_command_with_the_best_fixed_depth(decide, tmp_path, wide_ms, flags, said):
    (tmp_path / "my model.gguf").touch()
    launch = ["sh", "-c", 'test -f "$1" && printf "%s\\n" "$@"', "sh", "my model.gguf", "$(it's) `text`"]
    by_width = {1: (10, 11, 12), 8: (10, *wide_ms)}
    subject = server("llamacpp", launch=launch, draft="mtp").subject.model_dump(exclude_defaults=True)
    truth = Truth(lambda n, k, _: by_width[n][k], facts={"has_relative_paths": True})
    advice = decide(subject, truth=truth, widths=[1, 8], depths=[1, 2]).export("README.md")
    script = tmp_path / "results/s/export/serve.sh"
    words = subprocess.check_output([script, "--port", "1"], cwd="/", text=True).splitlines()
    assert words[:2] == launch[4:] and words[-2:] == ["--port", "1"] and said in advice
    assert words[4:6] == flags if flags else len(words) == 4


def test_a_useless_drafter_and_a_lagging_api_process_get_their_remarks(decide):
    found = decide(SERVER, truth=Truth(rate=1e-9, telemetry={"api_lag": 2}))
    assert "Next to none of the drafts were accepted" in found.block
    assert "API process fell behind its engine" in found.block
    assert found.export("serve.sh").endswith('exec serve a/model "$@"\n')
