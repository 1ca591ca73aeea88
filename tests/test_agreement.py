"""Loads, lists, objectives and servers together: everything that states the choice states the same one."""

import html
import json
import re
import shlex
from random import Random

import polars as pl
import pytest
import yaml
from support.stored import Truth
from test_exports import READERS

from speccost.report import charts

DRAFTS = {
    "vllm": ["mtp", "ngram"],
    "sglang": ["mtp", "ngram"],
    "llamacpp": ["mtp", "ngram"],
    "metrale": ["mtp"],
}


def subject_of(rng, name, plan):
    if rng.random() < (0.5 if plan == {"objective": "latency", "tolerance": {}} else 0.05):
        server = rng.choice(["vllm", "sglang", "trtllm"])
        keys = {"target": rng.choice(["qwen3-8b", "qwen3-30b-a3b"]), "hardware": rng.choice(["h100", "h200"])}
        keys |= {
            "draft": rng.choice(["eagle3", "ngram"]),
            "acceptance": rng.uniform(0.1, 0.9),
            "server": server,
        }
        return keys | {"name": name, "kind": "prediction", "context": rng.choice([1024, [512, 8192]])}
    flavor = rng.choice(list(DRAFTS))
    subject = {"name": name, "flavor": flavor, "context": rng.choice([1024, [512, 4096]])}
    if rng.random() < 0.25:
        return subject | {"url": "http://127.0.0.1:1", "depth": 0, "draft": rng.choice(DRAFTS[flavor])}
    return subject | {
        "launch": ["serve", name],
        "draft": rng.sample(DRAFTS[flavor], rng.randint(1, len(DRAFTS[flavor]))),
    }


def truth_of(rng):
    base, row, draft, most = (
        rng.uniform(8, 25),
        rng.uniform(0.02, 0.8),
        rng.uniform(0.2, 4),
        rng.choice([60, 999, 999]),
    )
    bumps = [rng.choice([1, 1, 1, 1.3]) for _ in range(7)]

    def ms(n, k, context):
        bump = bumps[(n + k) % 7] if k else 1
        return (
            bump * (base + draft * k + n * (row * (k + 1) + context / 1e4)) if n * (k + 1) <= most else None
        )

    return Truth(
        ms,
        rate=rng.uniform(0.05, 0.9),
        wobble=rng.choice([0.002, 0.03]),
        drift=rng.uniform(0.9, 1.1),
        idle_w=rng.choice([80, None]),
        zero_tier=rng.choice([1.02, 1.3, None]),
        run={"gpus": 1, "max_width": rng.choice([32, None])},
    )


def config_of(rng):
    arrivals = rng.choice(
        [{"requests_per_second": rng.choice([0.5, 10, 100])}, {"concurrency": rng.choice([2, 90])}]
    )
    load = arrivals | {"input_tokens": rng.choice([400, 900]), "output_tokens": 100}
    load |= {"ms_per_token": rng.choice([None, 12, 40]), "gpu_hour_price": rng.choice([None, 2])}
    objective = rng.choice(
        ["latency", "latency", "energy", {"latency": 2, "energy": 1}, {"latency": 3, "stall": 1}]
    )
    return {
        "widths": rng.choice([[1, 8], [1, 9, 10, 32], [1, 4, 16, 64]]),
        "depths": rng.choice([[1, 3], [1, 2, 4]]),
        "load": rng.choice([None, load, load]),
        "plan": {"objective": objective, "tolerance": rng.choice([{}, {}, {"stall": 0.6}])},
    }


def depth_in_command(script, export, n):
    """As each server reads its own flags."""
    words = shlex.split(script.splitlines()[-1])

    def value(flag):
        return words[words.index(flag) + 1] if flag in words else None

    if config := value("--speculative-config"):
        config = {key: each for key, each in json.loads(config).items() if key.startswith("num_spec")}
        return (
            READERS["vllm.json"](json.dumps(config), n)
            if len(config) > 1
            else config["num_speculative_tokens"]
        )
    if "--speculative-adaptive" in words:
        assert value("--speculative-algorithm") in ("EAGLE", "EAGLE3", "NEXTN")
        return READERS["sglang.json"](export("sglang.json"), n)
    flags = ("--speculative-num-steps", "--spec-draft-n-max", "--spec-ngram-simple-size-m", "--num-drafts")
    return int(next(filter(None, map(value, flags)), 0))


def check_subject(found, subject, record, widths):
    name, policy = subject["name"], record["policy"]
    server = subject.get("flavor") or subject["server"]

    def export(file):
        return found.export(file, name)

    def depth(n):
        if policy != "plan":
            return int(policy.partition("=")[2] or 0)
        return next((k for first, last, k in record["schedule"] if first <= n <= last), 0)

    first = found.table("options", name).row(0, named=True)
    if policy is None:
        assert record["verdict"] in ("infeasible", "inconclusive") and first["ruled_out"]
        assert not any(map(export, ("serve.sh", *READERS)))
        return None
    assert {key: first[key] for key in record if key in first} == {
        key: record[key] for key in first if key in record
    }
    assert (record["verdict"] == "off") <= (policy == "off") and (record["verdict"] == "speculate") <= (
        policy != "off"
    )

    # The server can run it.
    if policy == "plan":
        assert server in ("vllm", "trtllm") or (server == "sglang" and record["draft"] != "ngram")
        assert export({"vllm": "vllm.json", "sglang": "sglang.json", "trtllm": "trtllm.yaml"}[server])
    if "url" not in subject and server != "trtllm":
        assert [depth_in_command(export("serve.sh"), export, n) for n in widths] == list(map(depth, widths))
    if policy == "plan":
        for file, read in READERS.items():
            text = export(file)
            if text and file == "vllm.json":
                text = json.dumps(
                    {key: each for key, each in json.loads(text).items() if key.startswith("num_spec")}
                )
            assert not text or [read(text, n) for n in widths] == list(map(depth, widths))
    elif policy == "off":
        assert not any(map(export, READERS))
    else:
        assert json.loads(export("vllm.json"))["num_speculative_tokens"] == depth(1) and not export(
            "sglang.json"
        )
        assert yaml.safe_load(export("trtllm.yaml"))["speculative_config"] == {"max_draft_len": depth(1)}

    schedule = found.table("schedule", name)
    assert schedule["is_recommended"].any() == (policy != "off")
    if policy != "off":
        chosen = schedule.filter("is_recommended").drop_nulls("ms_per_token_before")
        assert set(chosen["draft"]) == {record["draft"]}
        assert chosen["scheduled_k"].to_list() == list(map(depth, chosen["n"]))
        plan = found.table("plan", name).filter(
            pl.col("n").is_in(chosen["n"].implode()), draft=record["draft"]
        )
        assert plan["scheduled_k"].to_list() == list(map(depth, plan["n"]))
    if record["gpus"]:
        row = found.table("capacity", name).filter("is_recommended").row(0, named=True)
        assert (row["policy"], row["gpus"], row["ms_per_token"]) == (
            policy,
            record["gpus"],
            record["ms_per_token"],
        )
    return depth


@pytest.mark.parametrize(
    "seed", [pytest.param(each, marks=[pytest.mark.slow] * (each >= 40)) for each in range(160)]
)
def test_the_block_the_page_the_tables_and_the_exports_agree(decide, here, monkeypatch, seed):
    rng, outlined = Random(seed), {}
    config = config_of(rng)
    subjects = [subject_of(rng, name, config["plan"]) for name in "abc"[: rng.choice([1, 1, 2, 3])]]

    def only_the_heat_map(title, caption, draw):
        return outlined.setdefault("first", draw.args[1]) and None if "outlined" in caption else None

    monkeypatch.setattr(charts, "_chart", only_the_heat_map)
    monkeypatch.setattr(
        "speccost.report.page.charts", lambda *given: list(filter(None, charts.charts(*given)))
    )
    found = decide(
        *subjects, truth=lambda kind: truth_of(Random(f"{seed} {kind.subject.name} {kind.drafter}")), **config
    )
    records = {
        each["name"]: json.loads((here / f"results/{each['name']}/recommendation.json").read_text())
        for each in subjects
    }
    depths = {
        each["name"]: check_subject(found, each, records[each["name"]], config["widths"]) for each in subjects
    }

    page = html.unescape((here / "results/report.html").read_text())
    assert found.block.splitlines()[2].strip().startswith(found["headline"])
    assert re.search("<h1>(.*?)</h1>", page)[1].startswith(found["headline"])
    assert ("inconclusive" in found.block.splitlines()[1]) == (found["verdict"] == "inconclusive")
    if found["policy"] is None:
        assert not any(depths.values())
        return
    own, depth = records[found["subject"]], depths[found["subject"]]
    assert all(found[key] == own[key] for key in ("policy", "draft", "gpus", "schedule", "ms_per_token"))
    assert found.table("options", ".").select("subject", "policy", "draft").row(0) == (
        found["subject"],
        found["policy"],
        found["draft"],
    )
    assert ("no speculation" in found["headline"]) == (found["policy"] == "off")
    assert ("then off" in found["headline"]) == (found["policy"] == "plan")
    assert found["policy"] in ("off", "plan") or found["headline"].endswith(f" {found['policy']}.")
    assert all(k == depth(n) for n, k in outlined.get("first", {}).items())
    for n, k in re.findall(r"(?m)^ +(?:\d+ +)?(\d+) +(\d+) +[\d,]+\.\d.* recommended$", found.printed):
        assert int(k) == depth(int(n))
    if found["gpus"]:
        assert re.search(rf"(?m)^  GPUs .*\b{found['gpus']}$", found.block)
        assert found["gpus"] <= 1.3 * min(each["gpus"] for each in records.values() if each["gpus"]) + 1
        rivals = found.table("options", found["subject"]).filter(pl.col("ruled_out").is_null())
        assert found["gpus"] == rivals["gpus"].min()
