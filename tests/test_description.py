"""What config.json and hf_quant_config.json mean."""

import re
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from check_models import reference_parameters
from support import configs
from support.configs import DEEPSEEK, GEMMA, QWEN_HYBRID, save, shipped

from speccost import RooflineModel
from speccost.core.errors import Refusal
from speccost.devices.cards import Hardware
from speccost.models import checkpoint
from speccost.models.drafter import drafter_for
from speccost.models.experts import may_have_experts
from speccost.models.families import FAMILIES
from speccost.models.reading import describe
from speccost.models.work import Pass, Shard

LLAMA, QWEN = shipped("llama-3.1-8b"), shipped("qwen3-8b")
NVIDIA_FP8 = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
EAGLE3 = QWEN | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 32000}
DFLASH = QWEN | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 5,
    "block_size": 16,
    "num_target_layers": 36,
    "dflash_config": {"target_layer_ids": [1, 9, 17, 25, 33]},
}
MIB = 2**20


@pytest.mark.parametrize("config", configs.EVERY_FAMILY, ids=lambda config: config["model_type"])
def test_the_weights_are_those_of_transformers(config):
    assert describe(config).parameters == reference_parameters(config)


def test_every_family_is_counted_against_transformers():
    assert {config["model_type"] for config in configs.EVERY_FAMILY} == set(FAMILIES)


@pytest.mark.parametrize(
    "config",
    [each for each in configs.EVERY_FAMILY if each["model_type"] != "kimi_k2"],
    ids=lambda config: config["model_type"],
)
def test_a_config_saved_by_transformers_means_the_same(config):
    saved = transformers.AutoConfig.for_model(**config).to_dict()
    assert describe(saved).layers == describe(config).layers


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-0.6b", 0.6),
        ("qwen3-8b", 8.2),
        ("qwen3-32b", 32.8),
        ("qwen3-30b-a3b", 30.5),
        ("gpt-oss-120b", 116.8),
        ("llama-3.3-70b", 70.6),
    ],
)
def test_shipped_shapes_have_the_published_sizes(name, billions):
    assert round(checkpoint.cached(name).description.parameters / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("config", "gpus", "context", "drafts", "expected"),
    [
        (LLAMA, 1, 1024, 0, 128 * MIB),
        (LLAMA, 16, 1024, 0, 16 * MIB),
        (shipped("gpt-oss-120b"), 1, 1024, 0, 18 * 2048 * (1024 + 128)),
        (configs.LLAMA4, 1, 32768, 0, 4096 * (12 * 32768 + 36 * 8192)),
        (GEMMA, 1, 4096, 0, 25 * 8192 * 1024 + 5 * 4096 * 4096),
        (DEEPSEEK, 8, 1024, 0, 61 * 576 * 2 * 1024),
        (configs.INDEXED, 8, 4096, 0, 61 * (576 * 2 + 128) * 4096),
        (QWEN_HYBRID, 1, 1024, 3, 64 * MIB + 4 * (144 * MIB + 48 * 10240 * 6)),
        (configs.NEMOTRON, 2, 1024, 1, (MIB + 2 * 2 * (4 * MIB + 10240 * 6)) / 2),
    ],
)
def test_what_a_sequence_holds_on_each_gpu(config, gpus, context, drafts, expected):
    assert Shard(describe(config), gpus).sequence_bytes(context, drafts) == expected


def test_a_step_reads_the_experts_that_its_rows_touch():
    shard, expert = Shard(describe(shipped("qwen3-30b-a3b"))), 48 * 3 * 2048 * 768 * 2

    def touched(n, rows):
        return (
            sum(each.bytes for each in shard.work(Pass(n, rows, rows, 8)) if each.kind == "experts") / expert
        )

    assert [round(touched(n, 1)) for n in (1, 4, 8192)] == [8, 26, 128]
    assert 18 < touched(1, 4) < 25


def test_sparse_attention_reads_only_what_it_picks():
    def read(config):
        return sum(
            each.bytes
            for each in Shard(describe(config)).work(Pass(1, 1, 1, 65536))
            if each.kind == "attention"
        )

    assert read(configs.INDEXED) == 61 * (2048 * 1152 + 65536 * 128) < read(DEEPSEEK)


def compressed(kind, bits, group, activations=None, **keys):
    weights = {"type": kind, "num_bits": bits, "group_size": group}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": activations and {"num_bits": activations},
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}} | keys


MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "model.layers.1.self_attn.qkv_proj": {"quant_algo": "FP8"},
        "model.layers.1.mlp.up_proj": {"quant_algo": "W4A16_NVFP4"},
    },
}


@pytest.mark.parametrize(
    ("inline", "file", "attention", "up"),
    [
        ({"quant_method": "fp8"}, None, (1, 8), (1, 8)),
        (None, NVIDIA_FP8, (1, 8), (1, 8)),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128},
            None,
            (0.5 + 2.5 / 128, 16),
            (0.5 + 2.5 / 128, 16),
        ),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            None,
            (2, 16),
            (17 / 32, 8),
        ),
        (
            None,
            {"quant_algo": "NVFP4", "exclude_modules": ["model.language_model.layers.1.self_attn*"]},
            (2, 16),
            (9 / 16, 4),
        ),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.10", "mlp.up"]}, None, (1, 8), (1, 8)),
        (compressed("int", 4, 32, ignore=["re:.*self_attn.*"]), None, (2, 16), (0.5 + 2.5 / 32, 16)),
        (compressed("float", 4, 16, 4), None, (9 / 16, 4), (9 / 16, 4)),
        (MIXED, None, (1, 8), (9 / 16, 16)),
    ],
)
def test_quantization_comes_from_either_file(inline, file, attention, up):
    model = describe(LLAMA | {"quantization_config": inline}, file and {"quantization": file})
    formats = {each.name: each.format[1:] for block in model.layers[1] for each in block.matrices}
    assert (formats["self_attn.q_proj"], formats["mlp.up_proj"], model.head.format.name) == (
        attention,
        up,
        "none",
    )


def test_a_nested_config_takes_the_outer_quantization_and_names_its_experts():
    layers = {
        f"model.language_model.layers.0.experts.{index}.up_proj": {"quant_algo": "NVFP4"} for index in (5, 6)
    }
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "kv_cache_scheme": "FP8"}
    model = describe({"model_type": "gemma4", "text_config": GEMMA, "quantization_config": quantization})
    narrow = [each.name for block in model.blocks for each in block.matrices if each.format.name == "nvfp4"]
    assert (narrow, model.cache_format) == (["experts.0.up_proj"], "fp8")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"model_type": "falcon"}, "architecture 'falcon'"),
        ({"model_type": "mllama", "text_config": LLAMA}, "architecture 'mllama'"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (DEEPSEEK | {"model_type": "deepseek_v4", "compress_ratios": [4]}, "compressed attention"),
        (GEMMA | {"num_kv_shared_layers": 20}, "a cache shared between layers"),
        (LLAMA | {"num_local_experts": 8}, "num_local_experts"),
        (LLAMA | {"kv_lora_rank": 512}, "kv_lora_rank"),
        (LLAMA | {"layer_types": ["conv"] * 32}, "'conv'"),
        (LLAMA | {"layer_types": ["full_attention"]}, "lists 1 layers"),
        (LLAMA | {"hidden_size": "4096"}, "whole number for hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, "at most"),
        (LLAMA | {"dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        (LLAMA | {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq bits 3"),
        (LLAMA | {"quantization_config": compressed("int", 8, None)}, "int8"),
        (LLAMA | {"quantization_config": NVIDIA_FP8 | {"kv_cache_quant_algo": "NVFP4"}}, "KV cache"),
        (configs.NEMOTRON | {"quantization_config": MIXED}, "matches no known weight matrix"),
        (EAGLE3, "a drafter's head"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(config, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        describe(config)


@pytest.mark.parametrize(
    ("config", "kind", "stored"),
    [
        (EAGLE3, "eagle3", 799_014_912),
        (EAGLE3 | {"architectures": ["Eagle3LlamaForCausalLM"]}, "eagle3", 799_014_912),
        (
            {
                "speculators_model_type": "eagle3",
                "draft_vocab_size": 32000,
                "transformer_layer_config": QWEN | {"num_hidden_layers": 1},
            },
            "eagle3",
            799_014_912,
        ),
        (EAGLE3 | {"architectures": ["PEagleDraftModel"]}, "peagle", 799_014_912),
        (QWEN | {"num_hidden_layers": 1}, "eagle", 419_430_400 + 2 * 4096 * 4096),
        (DFLASH, "dflash", 2_097_152_000),
        (
            DFLASH | {"block_size": 7, "dflash_config": {"projector_type": "dspark", "markov_rank": 256}},
            "dspark",
            4_742_053_888,
        ),
    ],
)
def test_a_head_has_its_checkpoints_bytes_and_so_has_the_usual_one(tmp_path, config, kind, stored):
    for name in {save(tmp_path, config), kind} - {"peagle"}:
        drafter = drafter_for(name, describe(QWEN))
        assert (drafter.kind, sum(Shard(part).weight_bytes for part in drafter.parts.values())) == (
            kind,
            stored,
        )


def test_mtp_is_one_full_layer_and_the_targets_head():
    body = drafter_for("mtp", describe(QWEN_HYBRID)).parts["body"]
    assert (round(body.parameters / 1e9, 2), round(body.head.size / 1e9, 2)) == (0.42, 1.27)


@pytest.mark.parametrize(
    ("config", "file", "message"),
    [(LLAMA, NVIDIA_FP8, "quantized"), (EAGLE3, None, "eagle3"), (DEEPSEEK, None, "deepseek_v3")],
)
def test_the_engine_refuses_and_points_to_the_other_kinds(tmp_path, config, file, message):
    with pytest.raises(Refusal, match=f"{message}.*`kind: server`.*`kind: prediction`"):
        _ = checkpoint.cached(save(tmp_path, config, file)).shape


def test_the_roofline_prices_fp8_and_heads(tmp_path):
    fp8 = RooflineModel.of("h100", save(tmp_path / "fp8", LLAMA, NVIDIA_FP8), context=4)
    assert fp8.step_ms(1, 0) == pytest.approx((6.98 + 1.05) / 3.35, rel=1e-3)
    head = RooflineModel.of("h100", "qwen3-8b", save(tmp_path / "head", EAGLE3), context=4)
    assert head.step_ms(1, 1) - head.step_ms(1, 0) == pytest.approx(0.799 / 3.35, rel=1e-3)


@pytest.mark.parametrize(("n", "k"), [(1, 0), (8, 3), (512, 7)])
def test_stored_counts_give_the_same_roofline(n, k):
    names = "llama-3.1-8b", "llama-3.2-1b"
    workloads = [checkpoint.cached(name).shape.workload() for name in names]
    stored = RooflineModel.stored(Hardware.model_validate("h200"), workloads, 512)
    described = RooflineModel.of("h200", *names, context=512)
    assert (stored.step_ms(n, k), stored.memory_gib(n, k)) == pytest.approx(
        (described.step_ms(n, k), described.memory_gib(n, k))
    )


def test_only_a_model_that_is_understood_is_known_to_have_no_experts(tmp_path):
    assert not may_have_experts("qwen3-8b") and may_have_experts("qwen3-30b-a3b")
    assert may_have_experts(save(tmp_path, LLAMA | {"model_type": "falcon"}))


@pytest.mark.parametrize(("status", "expected"), [(200, "fp8"), (404, "none"), (503, None)])
def test_a_hub_model_is_priced_only_once_its_quant_file_is_settled(tmp_path, monkeypatch, status, expected):
    repository, commit, asked = tmp_path / "models--maker--model", "a" * 40, []
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    save(repository / "snapshots" / commit, LLAMA)

    def download(name, file, revision):
        asked.append((file, revision))
        if status != 200:
            cause = OSError()
            cause.response = SimpleNamespace(status_code=status)
            raise FileNotFoundError from cause
        save(repository / "snapshots" / commit, LLAMA, NVIDIA_FP8)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    if expected:
        assert [checkpoint.fetch_config("maker/model").description.quantization for _ in range(2)] == [
            expected
        ] * 2
    else:
        with pytest.raises(Refusal, match=r"hf_quant_config\.json"):
            checkpoint.fetch_config("maker/model")
    assert asked == [("hf_quant_config.json", commit)]
