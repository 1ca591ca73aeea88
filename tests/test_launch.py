"""A pasted `launch` line: its speculation, its GPUs, its --config file, and what is run in its place."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from support.project import ROOT
from support.servers import INSTALLED, STAND_IN, needs, subject_of
from support.stored import LOAD, Truth

from speccost.cli.report import report
from speccost.core.errors import Refusal
from speccost.devices.device import Lease
from speccost.measuring.sweep import Sweep
from speccost.subjects.config import config_of, parse_config
from speccost.subjects.server import launch as launching
from speccost.subjects.server.kind import FLAVORS
from speccost.subjects.server.line import read_line
from speccost.subjects.server.script import exec_line, read_script

RECIPES = yaml.safe_load((ROOT / "tests/data/recipes.yaml").read_text())
HEAD = {"model": "nvidia/gpt-oss-120b-Eagle3-v2", "method": "eagle3", "draft_tensor_parallel_size": 1}
GPT_OSS = f"""\
kv-cache-dtype: fp8
compilation-config: '{{"pass_config":{{"fuse_allreduce_rms":true,"eliminate_noops":true}}}}'
async-scheduling: true
no-enable-prefix-caching: true
max-num-batched-tokens: 8192
speculative-config: '{json.dumps(HEAD | {"num_speculative_tokens": 3})}'
"""
# Each recipe's drafter, its own depth, and its GPUs.
FOLLOWS = {
    "mtp": ("mtp", 2, 8),
    "docker": ("mtp", None, 8),
    "detached": ("mtp", None, 0),
    "token": ("ngram", None, 1),
    "dotted": ("mtp", 1, 4),
    "file": (HEAD, 3, None),
    "cards": ("ngram", None, [0, 1, 2, 3]),
    "sglang": ("mtp", 3, 8),
    "sglang-docker": ("ngram", None, 1),
}
VLLM, SGLANG = "vllm serve m", "python3 -m sglang.launch_server --model-path m"
MTP_3 = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""


@pytest.fixture(autouse=True)
def whole_machine(here, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("GPT-OSS_EAGLE3_Blackwell.yaml").write_text(GPT_OSS)


def kinds(launch, **keys):
    subject = {
        "name": "s",
        "flavor": "sglang" if "sglang" in str(launch) else "vllm",
        "launch": launch,
    } | keys
    return parse_config({"subjects": [subject], "max_depth": 1}).kinds()


def gpus(kind):
    return None if kind.takes_any_device else kind.gpus()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("line_end", ["\n", " \r\n"])
def test_a_recipe_gives_its_drafter_depth_and_gpus(name, line_end):
    (kind,) = kinds(**RECIPES[name] | {"launch": RECIPES[name]["launch"].replace("\n", line_end)})
    kind.check_inputs(max(kind.depths))
    draft, depth, cards = FOLLOWS[name]
    assert (kind.draft, kind.depths, gpus(kind)) == (draft, sorted({0, 1, depth or 0}), cards)
    assert all(
        word.strip() == word and "specul" not in word and "$" not in word for word in kind.subject.launch
    )
    assert parse_config(config_of(kind)).subjects == [kind.subject]  # as every job reads it


@pytest.mark.slow
def test_recipes_pass_a_dry_run_and_data_parallelism_does_not(project):
    (project / "GPT-OSS_EAGLE3_Blackwell.yaml").write_text(GPT_OSS)
    project.config["subjects"] = [{"name": name} | keys for name, keys in RECIPES.items()]
    said = dict(re.findall(r"^([\w-]+): (\d+ of .*(?:\n  .*)*)", project.run("-n"), re.M))
    for name, (_, depth, cards) in FOLLOWS.items():
        count = len(cards) if isinstance(cards, list) else cards
        assert f"n2_k{depth or 1}_r1" in said[name]
        assert (f"runs on {count} GPU" if count else "runs on the CPU") in said[name] or cards is None
    launch = "vllm serve Qwen/Qwen3.5-397B-A17B-FP8 \\\n  -dp 8 \\\n  --enable-expert-parallel"
    project.config["subjects"] = [{"name": "s", "flavor": "vllm", "launch": launch, "draft": "mtp"}]
    assert "--data-parallel-size 8 makes the server data-parallel" in project.fail("-n")


@pytest.mark.parametrize(
    ("launch", "draft", "depth"),
    [
        (
            f"{VLLM} --spec-method eagle3 --spec_model=a/b --spec-tokens 5",
            {"method": "eagle3", "model": "a/b"},
            5,
        ),
        (f"""{VLLM} -sc '{{"method": "mtp", "num-speculative-tokens": 4}}'""", "mtp", 4),
        (f"{VLLM} -sc.method=mtp", "mtp", None),
        (
            f"{VLLM} -sc.method=mtp --spec-tokens 3 -sc.num_speculative_tokens_per_batch_size [[1,4,3]]",
            "mtp",
            None,
        ),
        (
            f"{SGLANG} --speculative-algorithm EAGLE3 --speculative-draft-model a/b --speculative-num-steps 5 "
            "--speculative-eagle-topk 8 --speculative-num-draft-tokens 32",
            {"algorithm": "EAGLE3", "draft-model-path": "a/b"},
            None,
        ),
        (
            f"{SGLANG} --speculative-algo DFLASH --speculative-num-draft-tokens 16",
            {"algorithm": "DFLASH"},
            15,
        ),
        (f"{SGLANG} --speculative-algo DSPARK --speculative-dspark-block-size 7", {"algorithm": "DSPARK"}, 7),
        (f"{SGLANG} --speculative-algo NGRAM --speculative-num-draft-tokens 16", "ngram", None),
        (f"{SGLANG} --speculative-algo NEXTN --speculative-num-steps 3 --speculative-adaptive", "mtp", None),
    ],
)
def test_speculation_becomes_the_drafter_and_only_a_fixed_chain_has_a_depth(launch, draft, depth):
    (kind,) = kinds(f"{launch} --seed 1")
    kind.check_inputs(1)
    assert (kind.draft, kind.subject.deployed.depth) == (draft, depth)
    assert shlex.join(kind.subject.launch) in (f"{VLLM} --seed 1", f"{SGLANG} --seed 1")


def test_a_short_flags_json_is_no_shell_script():
    (kind,) = kinds(f"""{VLLM} -cc '{{"mode": 3}}'""")
    kind.check_inputs(0)
    assert kind.subject.launch[-2:] == ["-cc", '{"mode": 3}']


def test_the_lines_drafter_joins_the_others_and_its_cells_are_those_of_draft():
    both = kinds(f"{VLLM} {MTP_3}", draft=["ngram", "mtp"])
    assert [(kind.draft, kind.depths) for kind in both] == [("mtp", [0, 1, 3]), ("ngram", [0, 1, 3])]
    assert [bool(kind.capabilities({}).deployed) for kind in both] == [True, False]
    assert Sweep(both[0]).cell_digest == Sweep(kinds(VLLM, draft="mtp")[0]).cell_digest


@pytest.mark.parametrize(
    ("launch", "keys", "digest"),
    [
        (f"{VLLM} --tensor-parallel-size 2", {"gpus": 2}, "e49cefb839227e97"),
        (f"env A=~/b CUDA_VISIBLE_DEVICES=0 {VLLM}", {}, "1040bd133e0f086f"),
        (f"{VLLM} --config plain.yaml", {}, "2b7dd6b438b6502b"),
        (f"{SGLANG} --tp 2", {"gpus": 0}, "84e9f758a2272ae0"),
    ],
)
def test_the_digests_of_stored_cells_hold(launch, keys, digest):
    Path("plain.yaml").write_text("max-num-seqs: 8\n")
    (kind,) = kinds(launch, draft="mtp", context=100, sampling={"temperature": 0}, **keys)
    assert Sweep(kind).cell_digest == digest


def test_cells_of_a_line_that_takes_several_cards_by_itself_carry_their_count():
    assert Sweep(kinds(f"CUDA_VISIBLE_DEVICES=0,1 {VLLM} -tp 2")[0]).inputs["gpus"] == "2"


@pytest.mark.parametrize(
    ("launch", "given", "need"),
    [
        (VLLM, None, None),
        (f"{VLLM} -tp=2 -pp 3", None, 6),
        (f"{VLLM} --tensor_parallel_size 2 --tensor-parallel 4 -pcp 2 -dcp 2 -dp 1 -asc 1", None, 8),
        (f"{SGLANG} --tp 4 --pp-size 2 --ep 4", [0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, 6, 7]),
        (f"{SGLANG} --tp 2", 0, 0),
        (f"env CUDA_VISIBLE_DEVICES=4,5,6,7 {VLLM} -tp 2", 2, [4, 5]),
        (f"CUDA_VISIBLE_DEVICES=2,3 {VLLM}", None, [2]),
        ("CUDA_VISIBLE_DEVICES=2,3 ./serve.sh", None, [2, 3]),
        ("CUDA_VISIBLE_DEVICES=GPU-a,GPU-b ./serve.sh", None, 2),
        ("nice -n 5 ./serve.sh", 4, 4),
        (f"CUDA_VISIBLE_DEVICES= {VLLM}", None, 0),
        ("docker run --gpus 4 mine", None, 4),
        ("docker run --gpus all mine", 4, 4),
        ("""docker run --gpus '"device=1,3",capabilities=compute' mine -tp 2""", None, [1, 3]),
        ("docker run --gpus device=2,3 -e CUDA_VISIBLE_DEVICES=1 mine", None, [3]),
        ("docker container run --runtime=nvidia -eNVIDIA_VISIBLE_DEVICES=2 mine", None, [2]),
        ("podman run --device nvidia.com/gpu=1 --device nvidia.com/gpu=2 mine", None, [1, 2]),
    ],
)
def test_the_gpus_follow_from_the_line(launch, given, need):
    assert gpus(kinds(launch, gpus=given)[0]) == need


def test_the_lines_indices_are_only_a_count_in_a_share_of_the_machine(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    assert gpus(kinds(f"CUDA_VISIBLE_DEVICES=6,7 {VLLM} -tp 2")[0]) == 2


@pytest.mark.parametrize(
    ("launch", "keys", "message"),
    [
        (f"{VLLM} -tp 8", {"gpus": 1}, "`gpus` is 1, but `launch` runs on 8 GPUs"),
        (VLLM, {"gpus": 2}, "runs on 1 GPU"),
        (f"CUDA_VISIBLE_DEVICES=2 {VLLM}", {"gpus": [0]}, "runs on GPU 2"),
        (f"CUDA_VISIBLE_DEVICES=2 {VLLM} -tp 2", {}, "gives the server only 1"),
        ("docker run --gpus all mine", {"gpus": 0}, "gives the server GPUs"),
        ("docker run mine", {"gpus": 1}, "gives the server no GPU"),
        (f"{VLLM} -tp many", {}, "needs a whole number"),
        *((f"{VLLM} {flag} 2", {}, "data-parallel") for flag in ("-dp", "--data_parallel_size", "-dpl")),
        *((f"{SGLANG} {flag}=2", {}, "data-parallel") for flag in ("--dp", "--dp-size", "--attn-dp-size")),
        (f"VLLM_DP_SIZE=2 {VLLM}", {}, "data-parallel"),
        (f"{VLLM} -asc 4", {}, "several processes"),
        (f"{SGLANG} --tp 16 --nnodes 2", {}, "other machines"),
        (f"{VLLM} --speculative-config {{method:mtp}}", {}, "needs a JSON object"),
        (f"{VLLM} --spec-tokens 3", {}, "names no method"),
        (f"{VLLM} --spec-method mtp --spec-tokens 0", {}, "a whole number above 0"),
        (f"{SGLANG} --speculative-num-steps 3", {}, "no --speculative-algorithm"),
        (f"{VLLM} --config absent.yaml", {}, "there is no absent.yaml"),
        ("docker run mine --config /a.yaml", {}, "it is in no mount"),
        ("sudo docker run mine", {}, "leave sudo out"),
        ("docker --context far run mine", {}, "leave --context out"),
        ("docker run --net=none mine", {}, "could not reach"),
        ("docker run --gpus all", {}, "names no image"),
        ("docker run mine bash -c 'vllm serve m'", {}, "must end with"),
        ("""sh -c 'CUDA_VISIBLE_DEVICES=0,1 vllm serve m "$@"' sh""", {}, "out of the script"),
        ("A=1", {}, "no command after them"),
    ],
)
def test_a_line_that_would_mislead_or_hang_is_refused(launch, keys, message):
    with pytest.raises(Refusal, match=message):
        kinds(launch, **keys)[0].check_inputs(0)


@pytest.mark.parametrize(
    ("launch", "file"),
    [
        (f"HF_TOKEN=s3cret {VLLM}", ""),
        (f"export HF_TOKEN=s3cret\n{VLLM}", ""),
        *((f"docker run {option}HF_TOKEN=s3cret mine", "") for option in ("-e ", "-e", "--env=")),
        (f"{VLLM} --config a.yaml", "api_key: [s3cret]"),
        (f"{VLLM} --config a.yaml", "hf-token: s3cret\nspec-method: mtp"),
        (f"{VLLM} --config a.yaml", "api-key: s3cret: ["),
        ("docker run -v ./:/etc/mine:ro mine --config /etc/mine/a.yaml", "api-key: s3cret"),
    ],
)
def test_a_secret_is_refused_wherever_it_is(launch, file):
    Path("a.yaml").write_text(file)
    with pytest.raises(Refusal, match=r"\[secret\]|valid YAML") as refusal:
        kinds(launch)[0].check_inputs(0)
    assert "s3cret" not in str(refusal.value)


def test_a_mounted_file_gives_the_gpus_and_changes_the_digest():
    launch = "docker run --gpus all --mount type=bind,src=.,dst=/c -w / vllm/vllm-openai m --config c/a.yaml"
    digests = set()
    for seqs in (8, 16):
        Path("a.yaml").write_text(f"tensor_parallel_size: 4\nmax-num-seqs: {seqs}")
        digests.add(Sweep(kinds(launch)[0]).cell_digest)
    assert len(digests) == 2 and gpus(kinds(launch)[0]) == 4 and gpus(kinds(f"{launch} -tp 2")[0]) == 2


PARSERS = {
    "vllm": """
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser, module = FlexibleArgumentParser(), make_arg_parser(FlexibleArgumentParser())
make_arg_parser(parser.add_subparsers().add_parser("serve"))
def read(words):
    found = vars(parser.parse_args(words[1:]) if words[0] == "vllm" else module.parse_args(words[3:]))
    return found | {"model": found["model_tag"] or found["model"]}  # as `vllm serve` goes on to do
""",
    "sglang": """
import argparse
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
read = lambda words: vars(parser.parse_args(ConfigArgumentMerger(parser).merge_config_with_args(words[3:])))
""",
}
FILES = {
    "vllm": "model: other\nenable-prefix-caching: false\ndisable-log-stats: false\nserved-model-name: [a, b]\n"
    "tensor_parallel_size: 8\nhf-overrides: {a: 1}\nspeculative-config: {method: mtp, num_speculative_tokens: 3}",
    "sglang": "trust-remote-code: true\ndisable-radix-cache: false\ncuda-graph-bs-decode: [1, 2]\ntp-size: 8\n"
    "speculative-algorithm: NEXTN\nspeculative-num-steps: 3\nspeculative-eagle-topk: 1\n"
    "speculative-num-draft-tokens: 4",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flavor", "line"),
    [
        pytest.param(flavor, line, marks=needs(flavor))
        for flavor, line in [
            ("vllm", f"{VLLM} -tp 2 --config a.yaml -pp 2"),
            ("vllm", "python -m vllm.entrypoints.openai.api_server -tp 2 --config a.yaml -pp 2"),
            ("sglang", f"{SGLANG} --tp 2 --config a.yaml --pp-size 2"),
        ]
    ],
)
def test_the_real_parser_reads_the_rewritten_line_as_it_reads_the_pasted_one(flavor, line):
    Path("a.yaml").write_text(FILES[flavor])
    (kind,) = kinds(line)
    lines = [
        shlex.split(line),
        [*kind.subject.launch, *kind.capabilities({}).flags(kind.subject.deployed.depth)],
    ]
    program = f"{PARSERS[flavor]}import json; print(json.dumps(list(map(read, {lines})), default=str))"
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/servers" / flavor), "HF_HUB_OFFLINE": "1"}
    said = subprocess.check_output(
        [INSTALLED / f"{flavor}-env/bin/python", "-c", program], env=env, text=True
    )
    pasted, rewritten = json.loads(said.splitlines()[-1])
    assert pasted == rewritten and "--config" not in lines[1]
    sizes = ("tensor_parallel_size", "pipeline_parallel_size") if flavor == "vllm" else ("tp_size", "pp_size")
    assert gpus(kind) == pasted[sizes[0]] * pasted[sizes[1]] == 4


@pytest.fixture
def measured_as(monkeypatch):
    """Gives the command that runs while a line is measured on the cards with indices 2 and 3, at port 1234."""
    monkeypatch.setattr(launching, "bus_index", {"GPU-c": "2", "GPU-d": "3"}.get)
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")

    def measured_as(launch):
        subject = kinds(launch)[0].subject
        line, lease = read_line(subject.launch, subject.flavor), Lease(gpus=["GPU-c", "GPU-d"])
        return launching.measuring_command(line, FLAVORS[subject.flavor], 1234, lease)

    return measured_as


def test_a_process_gets_loopback_and_the_leased_cards_in_place_of_its_own(measured_as):
    command = measured_as(f"A=1 CUDA_VISIBLE_DEVICES=0,1 {VLLM} --host=0.0.0.0 -tp 2 --port 80")
    assert (
        shlex.join(command.words)
        == f"env A=1 CUDA_VISIBLE_DEVICES=2,3 {VLLM} -tp 2 --host 127.0.0.1 --port 1234"
    )
    assert command.variables == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert measured_as(SGLANG).variables["CUDA_VISIBLE_DEVICES"] == "GPU-c,GPU-d"


@pytest.mark.parametrize(
    ("start", "cards", "inside"),
    [
        ("docker run --gpus all", """--gpus '"device=GPU-c,GPU-d"'""", "0,1"),
        ("docker run --gpus=all --privileged", """--privileged --gpus '"device=GPU-c,GPU-d"'""", "2,3"),
        ("docker run --runtime nvidia", "--runtime nvidia --env=NVIDIA_VISIBLE_DEVICES=GPU-c,GPU-d", "0,1"),
        (
            "podman run --device nvidia.com/gpu=all",
            "--device=nvidia.com/gpu=2 --device=nvidia.com/gpu=3",
            "0,1",
        ),
    ],
)
def test_a_container_gets_loopback_the_leased_cards_and_the_keys_name(measured_as, start, cards, inside):
    own = "-itd -p8000:8000 -P --name mine --restart always -e CUDA_VISIBLE_DEVICES=0,1"
    command = measured_as(f"{start} {own} image -tp 2 --port 8000")
    engine, name = start.split()[0], command.removal[-1]
    assert command.removal[:3] == [engine, "rm", "--force"] and name.startswith("speccost-")
    assert shlex.join(command.words) == (
        f"{engine} run --rm --name {name} {cards} --publish 127.0.0.1:1234:1234 --env=CUDA_DEVICE_ORDER=PCI_BUS_ID "
        f"--env=CUDA_VISIBLE_DEVICES={inside} --env=VLLM_API_KEY image -tp 2 --host 0.0.0.0 --port 1234"
    )


def test_a_container_on_the_hosts_network_listens_on_loopback(measured_as):
    words = measured_as(RECIPES["detached"]["launch"]).words
    assert "--publish" not in words and "0.0.0.0" not in words and words[-4:-2] == ["--host", "127.0.0.1"]


@pytest.mark.slow
def test_vllm_is_given_the_index_of_the_card_that_is_metered(project, driver):
    script = 'echo "$CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES" >cards; exec "$@"'
    subject_of(
        project, "vllm", ["CUDA_VISIBLE_DEVICES=1", "sh", "-c", script, "sh", *STAND_IN, "vllm", "--port=80"]
    )
    project.fake_gpus(driver, {"watts": 200}, {"watts": 300})
    project.config |= {"widths": [1], "max_depth": 0}
    project.run("results/s/cost_table.csv")
    row = project.table().row(0, named=True)
    assert (project / "cards").read_text() == "PCI_BUS_ID 1\n"
    assert row["step_j"] == pytest.approx(0.3 * row["wall_ms"])


def test_a_drafters_variable_goes_into_the_container(decide):
    launch = f"docker run --gpus all image {SGLANG}"
    draft = {"algorithm": "STANDALONE", "draft_model_path": "a/b"}
    found = decide(
        {"name": "s", "flavor": "sglang", "launch": launch, "draft": draft, "context": 1024}, widths=[1]
    )
    start = "exec docker run --gpus all --env=SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 image"
    assert start in found.export("serve.sh")


@pytest.mark.parametrize(
    "launch", ["docker run vllm/vllm-openai a/b", "vllm serve --config a.yaml", "./serve.sh --model a/b"]
)
def test_the_model_is_found_behind_an_image_and_in_a_file(launch):
    Path("a.yaml").write_text("model: a/b")
    assert FLAVORS["vllm"].target(read_line(launch.split(), "vllm").as_served) == "a/b"


def test_a_container_is_shown_the_schedule_that_serve_sh_names(here):
    script = here / "it's here/serve.sh"
    script.parent.mkdir()
    line = exec_line(["docker", "run", "--rm", "image", "a\nb"], ["--file", "sglang.json"], "sglang.json")
    script.write_text(f'#!/bin/sh\ndocker() {{ printf "%s\\0" docker "$@"; }}\n{line}')
    file = f"{script.parent}/sglang.json"
    words = ["docker", "run", "--rm", "--volume", f"{file}:{file}:ro", "image", "a\nb", "--file", file]
    by_shell = subprocess.check_output(
        ["sh", "-c", script.read_text().replace("exec ", "")], env={"here": script.parent}
    )
    assert read_script(script, "sglang.json") == by_shell.decode().split("\0")[:-1] == words


def test_the_answer_compares_with_the_line_and_serve_sh_keeps_the_rest_of_it(decide, capsys):
    own = "env A=1 CUDA_VISIBLE_DEVICES=3 vllm serve m --host 0.0.0.0 --port 8001"
    subject = {
        "name": "s",
        "flavor": "vllm",
        "launch": f"{own.removeprefix('env ')} {MTP_3}",
        "context": 1024,
    }
    found = decide(subject, widths=[1, 64], depths=[1])
    # At 64 a step takes 36 ms without speculation, 54 for 1.7 tokens at k=1, and 90 for 2.533 at k=3.
    said = "Your `launch` runs mtp at k=3. The recommendation is the same at batch size 1 and 1.12x"
    assert said in " ".join(found.block.split())
    assert found.export("serve.sh").splitlines()[-1].startswith(f"exec {own} --speculative-config")

    subject["launch"] = subject["launch"].replace(": 3}", ": 1}")
    Path("my.yaml").write_text(yaml.safe_dump({"subjects": [subject], "widths": [1, 64], "depths": [1, 3]}))
    report(["--configfile", "my.yaml"])
    assert "Your `launch` runs mtp at k=1." in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("flags", "truth", "load", "said"),
    [
        (MTP_3, Truth(zero_tier=None), None, "That is the speculation that your `launch` already has"),
        (MTP_3, Truth(), None, "runs mtp at k=3, which is the same at every measured batch size"),
        ("--spec-method mtp", Truth(), None, "Your `launch` is not compared"),
        (
            MTP_3,
            Truth(lambda n, k, _: k < 3 and 20 + k),
            None,
            "not compared at batch size 1, where yours has no cost",
        ),
        pytest.param(
            MTP_3,
            Truth(rate=0.2),
            LOAD,
            r"runs mtp at k=3, which needs .*GPUs at a mean TPOT of .* ms, against .*GPU",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_the_answer_says_of_the_line(decide, flags, truth, load, said):
    subject = {"name": "s", "flavor": "vllm", "launch": f"{VLLM} {flags}", "context": 1024}
    found = decide(subject, truth=truth, load=load, widths=[1, 4, 16, 64] if load else [1])
    assert re.search(said, " ".join(found.block.split()))
