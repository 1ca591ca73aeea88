"""Configs and checkpoints as people bring them."""

import json
import re
import shutil

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from support import models
from support.project import ROOT, Project
from test_records import JSON

from speccost.config.reading import as_typed, read_config
from speccost.config.section import Contexts, Drafters, Section, ServerDrafters
from speccost.core.errors import Refusal
from speccost.core.files import read_json
from speccost.models import checkpoint
from speccost.subjects.config import Config, parse_config
from speccost.subjects.engine.keys import EngineSubject
from speccost.subjects.server.keys import ServerSubject

ENGINE = {"name": "s", "kind": "engine", "target": "a", "draft": "b"}
SERVER = {"name": "s", "kind": "server", "flavor": "vllm", "url": "http://localhost:1", "depth": 0}
FUZZ = settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))


def test_spellings_that_mean_the_same():
    messy = {"Subjects": [{"NAME": "s", "Kind": "Engine", "target": "a", "draft": "NGram", "Device": "CUDA"}]}
    messy |= {
        "widths": ["8", 1, 8],
        "max_depth": "2",
        "energy": False,
        "measure": {"phases": "false"},
        "plan": None,
    }
    clean = {"subjects": [ENGINE | {"draft": "ngram", "device": "cuda"}], "widths": [1, 8], "max_depth": 2}
    assert parse_config(messy) == parse_config(clean | {"energy": "off", "measure": {"phases": False}})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"measure": {"precison": 1}}, "measure: unknown key 'precison'; the nearest is 'precision'"),
        ({"subjects": [ENGINE | {"contxt": 1}]}, "the nearest is 'context'"),
        ({"subjects": [ENGINE, ENGINE | {"name": "S"}]}, "two subjects are named 's'"),
        ({"subjects": [ENGINE | {"name": "a/b"}]}, "must name a folder"),
        ({"subjects": [ENGINE | {"name": "it's"}]}, "must name a folder"),
        ({"subjects": [ENGINE | {"name": ".."}]}, "must name a folder"),
        ({"subjects": [ENGINE | {"kind": "robot"}]}, "'engine', 'python', 'server', 'records'"),
        ({"subjects": [ENGINE | {"draft": None}]}, "needs a draft"),
        ({"subjects": [ENGINE | {"acceptance": [0.5]}]}, "a rate for each of 3"),
        (
            {"subjects": [ENGINE | {"acceptance": 70}]},
            "acceptance: must be at most 1, not 70. A share is written as 0.7, or as 70%",
        ),
        (
            {"subjects": [ENGINE | {"context": 10**9}]},
            "context: must be at most 1048576",
        ),
        ({"subjects": [ENGINE | {"predict": ["h1000"]}]}, "not among h100"),
        ({"subjects": [SERVER | {"depth": None}]}, "state the depth"),
        ({"subjects": [SERVER | {"url": "http://me:key@localhost"}]}, "any key in $SPECCOST_API_KEY"),
        ({"subjects": [SERVER | {"url": "http://localhost:port"}]}, "url needs the form"),
        ({"subjects": [SERVER | {"url": "http://example.invalid", "gpus": [0]}]}, "this machine's loopback"),
        (
            {"subjects": [SERVER | {"url": None, "depth": None, "launch": ["vllm", 0.9]}]},
            "subjects[0].launch[1]: needs text, but was read as 0.9: put it in quotes",
        ),
        ({"depths": [7], "max_depth": 2}, "either depths or max_depth"),
        ({"subjects": [ENGINE | {"draft": "MTP"}]}, "For MTP, measure a server"),
        ({"subjects": [SERVER | {"depth": 2}], "depths": [1, 3]}, "not among the sweep's depths"),
        ({"subjects": [SERVER | {"export": {"vllm": {"num_speculative_tokens": 2}}}]}, "the plan sets it"),
        ({"load": {"requests_per_second": 1e-300}}, "must be at least 1e-06, not 1e-300"),
        ({"load": {"concurrency": 1, "ms_per_token": 1e-300}}, "ms_per_token: must be at least 0.001"),
        ({"load": {"concurrency": 1, "gpu_hour_price": 1e308}}, "gpu_hour_price: must be at most"),
        ({"measure": {"timeout_seconds": 1e-300}}, "timeout_seconds: must be at least"),
        ({"plan": {"objective": {"latency": 1e308, "stall": 1e308}}}, "latency: must be at most"),
        (
            {"subjects": [ENGINE | {"hardware": {"name": "x", "bandwidth_gb_s": 1e-300, "tflops": 1}}]},
            "bandwidth_gb_s: must be at least 0.001",
        ),
        ({"plan": {"budget": 10**30}}, "budget: must be at most"),
        ({"widths": []}, "widths: must not be empty"),
        ({"widths": [0]}, "widths[0]: must be at least 1, not 0"),
        ({"widths": [True]}, "needs a number"),
        ({"widths": [1], "Widths": [2]}, "given twice"),
        ({"max_depth": 1.5}, "max_depth: needs a whole number"),
        ({"max_depth": -1}, "must be at least 0"),
        ({"widths": list(range(1, 6000))}, "the limit is 20000"),
        ({"plan": {"objective": "speed"}}, "'latency', 'energy', 'stall' or 'memory'"),
        ({"plan": {"objective": "energy"}, "energy": "off"}, "energy is off"),
    ],
)
def test_a_bad_config_is_refused_by_cause(config, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        parse_config({"subjects": [ENGINE]} | config)


def test_all_unknown_keys_are_reported_at_once():
    subject = ENGINE | {"contxt": 1, "sampling": {"temperature": 1, "top-pp": 1}}
    load = {"concurrency": 1, "trace": "a.csv", 7: None}
    with pytest.raises(Refusal) as refused:
        parse_config({"widhts": [1], "precision": 1, "seed": -1, "load": load, "subjects": [subject]})
    assert set(str(refused.value).split("\n  ")[1:]) == {
        "config: unknown key 'widhts'; the nearest is 'widths'",
        "config: `precision` goes under `measure` at the top level",
        "seed: must be at least 0, not -1",
        "load: unknown key 'trace'",
        "load: unknown key '7'",
        "subjects[0]: unknown key 'contxt'; the nearest is 'context'",
        "subjects[0].sampling: unknown key 'top-pp'; the nearest is 'top_p'",
    }


@FUZZ
@given(st.data(), JSON)
def test_a_mangled_config_is_read_or_refused(data, value):
    subject, kind = data.draw(st.sampled_from([(dict(ENGINE), EngineSubject), (dict(SERVER), ServerSubject)]))
    config = {"subjects": [subject]}
    part, model = data.draw(st.sampled_from([(config, Config), (subject, kind)]))
    part[data.draw(st.sampled_from(list(model.model_fields)))] = value
    try:
        parsed = parse_config(config)
    except Refusal as error:
        assert "\n  " in str(error)
        assert not re.search(r"Input should|Unable to|Value error|function-|another value", str(error))
    else:
        # Jobs get the config in this form.
        assert parse_config(json.loads(parsed.model_dump_json(exclude_defaults=True))) == parsed


def test_shipped_and_documented_configs_are_valid(read):
    texts = [file.read_text() for file in (ROOT / "config").glob("*.yaml")]
    pages = [ROOT / "README.md", ROOT / "config/README.md", *ROOT.glob("docs/**/*.md")]
    texts += [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)]
    assert len(texts) > 10
    for text in texts:
        assert parse_config({"subjects": [ENGINE]} | read(text)) == parse_config(
            {"subjects": [ENGINE]} | yaml.safe_load(text)
        )
    template, default = (
        yaml.safe_load((ROOT / f"config/{name}.yaml").read_text()) for name in ("template", "config")
    )
    assert parse_config(template) == parse_config(default)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "my.yaml").write_text(text)
        return read_config(tmp_path / "my.yaml")

    return read


def server(*lines):
    return "subjects:\n  - name: s\n    flavor: vllm\n" + "".join(f"    {line}\n" for line in lines)


def test_text_stays_text(read):
    words = [
        "0123456",
        "3.10",
        "12:30",
        "on",
        "no",
        "true",
        "2025-01-01",
        "1_000",
        "null",
        "~",
        "0x1F",
        ".nan",
    ]
    text = server(
        f"launch: [{', '.join(words)}]",
        "prompts: null",
        "draft: {revision: 1234567, model: 3.10, a: 0.50, b: True, c: 1e-3, d: '7', e: [007, 2025-01-01, null]}",
        "export: {metrale: {box_class: 1.0, recipe: no, plan_digests: {on: 00123}}, trtllm: {x: {y: 2}}}",
    )
    config = parse_config(read(text.replace("name: s", "name: 3.10") + "seed: 010\nenergy: no"))
    dumped = config.model_dump(mode="json", exclude_defaults=True)
    assert (config.seed, config.energy) == (10, "off")
    assert dumped["subjects"][0] == {
        "name": "3.10",
        "kind": "server",
        "flavor": "vllm",
        "launch": words,
        "draft": {
            "revision": "1234567",
            "model": "3.10",
            "a": 0.5,
            "b": True,
            "c": 0.001,
            "d": "7",
            "e": ["007", "2025-01-01", None],
        },
        "export": {
            "trtllm": {"x": {"y": 2}},
            "metrale": {"box_class": "1.0", "recipe": "no", "plan_digests": {"on": "00123"}},
        },
    }
    assert parse_config(json.loads(json.dumps(dumped))) == config
    yaml.safe_dump(config.model_dump())  # refuses a subclass of str


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("widths: 1,2,4", {"widths": [1, 2, 4]}),
        ("widths: 1 2 4", {"widths": [1, 2, 4]}),
        ("widths: [64,128]", {"widths": [64, 128]}),
        ("widths: [1,10,100]", {"widths": [1, 10, 100]}),
        ("widths: [1, 100]", {"widths": [1, 100]}),
        (
            '{\n\t"widths":[1,100],"plan":{"min_gain":1e-3}}',
            {"widths": [1, 100], "plan": {"min_gain": 0.001}},
        ),
        ("max-depth: 2", {"max_depth": 2}),
        (
            "plan: {min_gain: 1.1%, tolerance: {stall: 50 %}}",
            {"plan": {"min_gain": 0.011, "tolerance": {"stall": 0.5}}},
        ),
        (
            "subjects: {name: s, target: a, draft: b, device: GPU, acceptance: 70%}",
            {"subjects": [ENGINE | {"device": "cuda", "acceptance": 0.7}]},
        ),
        (
            "subjects: [&s {name: s, target: a, draft: b}, {<<: *s, name: 1.50}]",
            {"subjects": [ENGINE, ENGINE | {"name": "1.50"}]},
        ),
        (
            "subjects: {name: s, flavor: Llama.cpp, url: 'http://localhost:1', depth: 0, gpus: '0,1'}",
            {"subjects": [SERVER | {"flavor": "llamacpp", "gpus": [0, 1]}]},
        ),
    ],
)
def test_configs_as_people_type_them(read, typed, clean):
    assert parse_config({"subjects": [ENGINE]} | read(typed)) == parse_config({"subjects": [ENGINE]} | clean)


@pytest.mark.parametrize("style", ["", "|", ">"])
def test_a_command_is_split_as_a_shell_would(read, style):
    text = server(f"launch: {style}", "  vllm serve 'a b' \\", """  --x '{"a":"$;"}' -r 010""")
    assert parse_config(read(text)).subjects[0].launch == [
        "vllm",
        "serve",
        "a b",
        "--x",
        '{"a":"$;"}',
        "-r",
        "010",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nwidths: 1\nseed: 2", "my.yaml line 3: 'seed' is given twice, first on line 1"),
        ('{"seed": 1,\n"seed": 2}', "line 2: 'seed' is given twice, first on line 1"),
        ("seed: &a [*a]", "line 1: *a is used inside its own anchor"),
        ("plan: &a {<<: *a}", "line 1: *a is used inside its own anchor"),
        ("seed: !!bool maybe", "YAML cannot read maybe"),
        ("__use_yte__: true\nseed: ?1 / 0", "ZeroDivisionError"),
        ("context: 512", "`context` goes in an entry of `subjects`, of kind engine or server"),
        ("precision: 1%", "`precision` goes under `measure`"),
        ("widths: [1,024]", "thousands separator"),
        ("widths: 1,536", "thousands separator"),
        ("seed: 1,000", "needs one number"),
        ("seed: 1.000", "no thousands separator"),
        ("seed: 12:30", "seed: needs a whole number, not '12:30'"),
        ("seed: 2025-13-01", "line 1: YAML cannot read 2025-13-01; put it in quotes"),
        ("subjects: [{target: a, draft: b}]", "subjects[0]: needs the key `name`"),
        ("subjects: [{name: s}]", "subjects[0]: needs the key `kind`"),
        ("subjects: [s]", "subjects[0]: needs keys and their values"),
        (server("temperature: 0.7"), "`temperature` goes under `sampling` in an entry of `subjects`"),
        (
            server("url: http://localhost:1", "depth: 0", "draft: mtp, ngram"),
            "a running server has one drafter",
        ),
        (server("launch: a", "draft: [mtp, {hf_token: b}]"), "would be written to the results"),
        (server("launch: a", "context: [8k, 2]"), "subjects[0].context[1]: must be at least 4, not 2"),
        (server("launch: a", "context: 4,096"), "subjects[0].context: 4,096 may hold a thousands separator"),
        (server("repeats: 2"), "subjects[0]: `repeats` goes at the top level"),
        (server("launch: [a, -c, 8,192]"), "Write one number as 8192"),
        (server("launch: a", "draft: {max_model_len: 4,096}"), "line 5: inside { } the comma before 096"),
        (server("launch: a", "draft: {x: [8,192]}"), "Write one number as 8192"),
        (server("launch: a > log"), "so > has no effect"),
        (server('launch: a "$MODEL"'), "are not expanded"),
        (server("launch: a 'b"), "not closed"),
        (server("launch: a --api-key b"), "would be written to the results"),
    ],
)
def test_a_mistyped_file_is_refused_by_cause(read, text, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        parse_config({"subjects": [ENGINE]} | read(text))


def aliases(count, repeats):
    """Each anchor holds the one before it."""
    lines = (f"a{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * repeats)}]\n" for at in range(count))
    return "a0: &a0 x\n" + "".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: " + "[" * 400_000, "limit of 100 levels"),
        ("seed: " + "[" * 100 + "]" * 100, "limit of 100 levels"),
        ('{\t"a":' * 50_000, "limit of 100 levels"),
        ("seed:\n" + "- " * 5000, "limit of 100 levels"),
        (aliases(200, 1), "limit of 100 levels"),
        (aliases(30, 9), "aliases expand past the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_without_bounds_is_refused(read, tmp_path, text, message):
    with pytest.raises(Refusal, match=message):
        read(text)
    with pytest.raises(Refusal, match=message):
        as_typed({}, [tmp_path / "my.yaml"])


def test_nesting_up_to_the_limit_is_read(read, tmp_path):
    config = parse_config(read(server("launch: a", "draft: {a: " + "[" * 96 + "1" + "]" * 96 + "}")))
    assert parse_config(json.loads(config.model_dump_json(exclude_defaults=True))) == config
    (file := tmp_path / "a.json").write_text('{"a":' * 100 + json.dumps("[" * 200) + "}" * 100)
    assert read_json(file) and read(file.read_text())
    file.write_text(f'{{"a": {file.read_text()}}}')
    with pytest.raises(Refusal, match="limit of 100 levels"):
        read_json(file)


def test_a_template_is_expanded(read):
    assert read("__use_yte__: true\nwidths: ?[2**n for n in range(3)]") == {"widths": [1, 2, 4]}


def test_text_is_put_back_only_where_the_value_is_still_the_files(tmp_path):
    (first := tmp_path / "a.yaml").write_text("other: {a: 1}\nspeccost: {a: 1.10, b: 1.20, c: 1.30}")
    (last := tmp_path / "b.yaml").write_text("speccost: {b: 1.200}")
    assert as_typed({"a": 1.1, "b": 1.2, "c": 4}, [last, first]) == {"a": "1.10", "b": "1.200", "c": 4}


def test_a_number_whose_text_is_lost_is_refused(tmp_path):
    (file := tmp_path / "a.yaml").write_text("revision: 010")
    with pytest.raises(Refusal, match="line 1: YAML reads 010 as 8; put it in quotes"):
        as_typed({"subjects": [{"launch": ["a", 8]}]}, [file])


def test_the_workflow_reads_the_typed_text(tmp_path):
    project = Project(tmp_path)
    project.config = None
    (project / "my.yaml").write_text(
        "subjects: {name: 3.10, factory: 'steps.py:make'}\nwidths: 8\nmax-depth: 010"
    )
    output = project.run("-n", "--config", "widths=1,3")
    assert "3.10: 22 of 22 cells" in output and "n1_k10_r1" in output and "n3_k0_r1" in output
    assert "n8_" not in output


class Lists(Section):
    context: Contexts | None = None
    draft: Drafters | None = None
    served: ServerDrafters | None = None


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("context: 8k", 8192),
        ("context: [512, 512]", 512),
        ("context: 8192,1024", [1024, 8192]),
        ("context: [32K, 128, 256]", [128, 256, 32768]),
        ("context: 128, 256", [128, 256]),
        ("draft: NGram, b, ngram", ["ngram", "b"]),
        ("draft: [3.10]", "3.10"),
        ("served: mtp,ngram", ["mtp", "ngram"]),
        ("served: [{a: 1}, MTP, {a: 1}]", [{"a": 1}, "mtp"]),
        ("served: [{revision: 010}]", {"revision": "010"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_one_or_a_list(read, text, value):
    lists = Lists.model_validate(read(text))
    dumped = lists.model_dump(mode="json", exclude_defaults=True)
    assert list(dumped.values()) == [value]
    assert Lists.model_validate(dumped) == lists


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"context: {each}", "thousands separator")
            for each in (
                "4,096",
                "[4,096]",
                "[4, 096]",
                "8 192",
                "[8,192, 16,384]",
                "8,192,32k",
                "['8', '192']",
                "8.000",
            )
        ),
        (f"context: {list(range(10, 27))}", "at most 16"),
        ("draft: []", "must not be empty"),
    ],
)
def test_a_bad_list_is_refused(read, text, message):
    with pytest.raises(ValidationError, match=message):
        Lists.model_validate(read(text))


@pytest.fixture
def check(pair, tmp_path):
    """Run the checks that come before any cell, on a copy of the target with changes to its config."""
    folder = shutil.copytree(pair[0], tmp_path / "target")

    def check(config=(), **subject):
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | dict(config))
        )
        subject = ENGINE | {"target": str(folder), "draft": pair[1], "device": "cpu"} | subject
        return parse_config({"subjects": [subject]}).kinds()[0].check(3, here=True)

    return check


@pytest.mark.parametrize(
    ("config", "subject", "message"),
    [
        ({"model_type": "gpt2"}, {}, "architecture 'gpt2' is not supported"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, {}, "LlamaForCausalLMEagle3"),
        ({"quantization_config": {"bits": 4}}, {}, "quantized"),
        ({"hidden_act": "gelu"}, {}, "hidden_act='gelu'"),
        ({"attention_bias": True}, {}, "attention_bias=True"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, "'longrope' is not supported"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, {}, "unsupported: mscale"),
        ({"num_hidden_layers": 3}, {}, "has no tensor model.layers.2"),
        ({"intermediate_size": 8}, {}, "but config.json says"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 99}, {}, "sliding_window is 99"),
        ({}, {"context": 1022}, "max_position_embeddings is 1024"),
        ({}, {"draft": "llama-3.2-1b"}, "set `weights: random`"),
        ({}, {"draft": "llama-3.2-1b", "weights": "random"}, "another tokenizer"),
        ({}, {"target": "no/such/folder"}, "is not a folder or a shipped shape"),
    ],
)
def test_what_the_engine_cannot_run_is_refused_by_name(check, config, subject, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        check(config, **subject)


def test_a_drafter_needs_the_same_tokenizer_but_not_the_same_padding(check, tmp_path):
    assert len(check(draft=models.save(models.build(vocab_size=1000), tmp_path / "padded"))["workloads"]) == 2
    with pytest.raises(Refusal, match="another tokenizer"):
        check(draft=models.save(models.build(), tmp_path / "other", reverse_vocab=True))


def test_integer_weights_are_refused_whatever_the_config_says(check, tmp_path):
    tensors = load_file(file := tmp_path / "target/model.safetensors")
    save_file({name: tensor.char() for name, tensor in tensors.items()}, file)
    with pytest.raises(Refusal, match="is I8: a quantized checkpoint"):
        check()


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama-3.1-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400)]
)
def test_shipped_shapes_have_the_published_parameter_counts(name, parameters):
    shape = checkpoint.cached(name).shape
    assert shape.stored_weights + (2 * shape.layers + 1) * shape.hidden == parameters
