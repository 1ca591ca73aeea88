"""Each export, read back under its server's rules."""

import csv
import json
import tomllib
from functools import partial
from itertools import pairwise
from random import Random

import pytest
import yaml
from support.grids import cost
from support.stored import Truth

from speccost.config.acceptance import expected_tokens
from speccost.core.record import Result

CAPTURED = [*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8)]
KEY = {"box_class": "box", "recipe": "r", "plan_digests": {"decode": "0a"}}


SUBJECT = {
    "name": "s",
    "kind": "python",
    "factory": "a.py:b",
    "export": {"metrale": KEY, "sglang_graph_sizes": CAPTURED},
}


def export(decide, depths, changes=(), noisy=(), subject=SUBJECT, **settings):
    """The answer for a table whose best depth at each width is the given one. A change is in ms and joules."""

    class Given(Truth):
        def cell(self, sweep, key):
            usual = 10 if key.k == 0 else 11 if key.k == depths[key.n] else 40
            ms, joules = dict(changes).get(key[:2], (usual, 5))
            fields = (
                cost(ms, joules, key.k, dict(noisy).get(key[:2]), tokens=expected_tokens(0.7, key.k))
                if ms
                else {}
            )
            result = Result(steps=20, **fields) if ms else Result(status="infeasible", reason="too wide")
            cell = super().cell(sweep, key)
            return cell.model_copy(
                update={"result": result, "visits": [], "setup": cell.setup | {"device": "A\ncard"}}
            )

    return decide(subject, truth=Given(), widths=list(depths), depths=[1, 2, 3], plan=settings)


def vllm_depth(text, n):
    config = json.loads(text)
    ranges, most = (
        sorted(config.pop("num_speculative_tokens_per_batch_size")),
        config.pop("num_speculative_tokens"),
    )
    assert config == {} and most > 0 and ranges[0][0] == 1
    assert all(first <= last and k >= 0 for first, last, k in ranges) and all(
        a[1] < b[0] for a, b in pairwise(ranges)
    )
    return min([k for first, _, k in ranges if first <= n][-1], most)


def sglang_depth(text, n, sizes=()):
    """It rounds a width up only to the sizes that it was started with."""
    slots = sorted(
        (int(key), slot["candidate_steps"]) for key, slot in json.loads(text).items() if key.isdigit()
    )
    rounded = min((size for size in sizes if size >= n), default=n)
    (depth,) = [slots[0][1], *(steps for key, steps in slots if key <= rounded)][-1]
    return depth


def trtllm_depth(text, n):
    config = yaml.safe_load(text)["speculative_config"]
    schedule = sorted(config["draft_len_schedule"].items())
    assert schedule[0][1] == config["max_draft_len"] and all(0 <= k <= schedule[0][1] for _, k in schedule)
    as_upper_bounds = next((k for most, k in schedule if n <= most), 0)
    assert schedule[0][0] == 1 and [k for least, k in schedule if least <= n][-1] == as_upper_bounds
    return as_upper_bounds


READERS = {"vllm.json": vllm_depth, "sglang.json": sglang_depth, "trtllm.yaml": trtllm_depth}


@pytest.mark.parametrize("seed", range(30))
def test_a_schedule_gives_the_planned_depth_or_is_not_written(decide, seed):
    rng = Random(seed)
    widths = sorted(rng.sample([1, 2, 3, 4, 8, 9, 10, 16, 33, 36, 64, 100], rng.randint(1, 6)))
    depths = {n: rng.randrange(4) for n in widths}
    found = export(decide, depths)
    shared = {min(size for size in CAPTURED if size >= n) for n in widths}
    sharing = {(min(size for size in CAPTURED if size >= n), k) for n, k in depths.items()}
    can = {
        "sglang.json": len(shared) == len(sharing),
        "trtllm.yaml": depths[widths[0]] == max(depths.values()),
    }
    for name, read in (READERS | {"sglang.json": partial(sglang_depth, sizes=CAPTURED)}).items():
        text, advice = found.export(name), found.export("README.md").partition(f"## {name}")[2].split("##")[0]
        if not any(depths.values()):
            assert text is None and "No speculation is recommended" in advice
        elif can.get(name, True):
            assert {n: read(text, n) for n in [*widths, 200]} == depths | {200: 0}
        else:
            assert text is None and ("the best single depth" in advice or "without speculation" in advice)


def test_cost_tables_follow_their_readers_rules(decide):
    found = export(decide, {1: 2, 4: 2, 8: 2}, {(8, 3): (None, None)})
    head, *rows = csv.reader(found.export("inference-lab.csv").splitlines())
    assert head == ["batch_size", "num_draft_tokens", "step_seconds"]
    assert rows[:3] == [["1", "1", "0.01"], ["1", "2", "0.04"], ["1", "3", "0.011"]] and len(rows) == 11
    table = tomllib.loads(found.export("metrale.toml"))
    assert table["key"] == KEY | {"schema": 1}
    assert [(cell["n"], cell["k"]) for cell in table["cells"]] == [(n, k) for n in (1, 4) for k in range(4)]
    assert table["cells"][0] == {"n": 1, "k": 0, "verify_ms": 10, "verify_j": 5, "draft_ms": 0, "draft_j": 0}
    assert all(min(cell.values()) > 0 for cell in table["cells"] if cell["k"])
    assert "subject s (python, A card)" in found.export("README.md")


def test_a_cost_table_that_would_be_misread_is_not_written(decide):
    found = export(decide, {1: 2, 4: 2}, {(1, 0): (14, 5), (1, 2): (15, 5)})
    assert found.export("inference-lab.csv") is None and "drop n=1 k=0" in found.export("README.md")
    found = decide(SUBJECT | {"factory": "b.py:b"}, depths=[1])  # its draft was not timed
    assert found.export("metrale.toml") is None and "needs the draft's" in found.export("README.md")


@pytest.mark.parametrize(
    ("changes", "noisy", "cause"),
    [
        ({(1, 0): (40, 5), (1, 2): (41, 5)}, {(1, 0): 45}, "timing noise. Raise repeats"),
        ({(1, 0): (40, 5)}, {(1, 0): 0.1}, "its gain would exceed its tokens per step"),
    ],
)
def test_a_gain_that_is_noise_or_too_good_is_in_no_export(decide, here, changes, noisy, cause):
    found = export(decide, {1: 2}, changes, noisy)
    assert (found["verdict"], found["policy"]) == ("inconclusive", "off") and cause in found.export(
        "README.md"
    )
    assert [file.name for file in (here / "results/s/export").iterdir()] == ["README.md"]


@pytest.mark.parametrize(
    ("changes", "settings", "depth"),
    [
        ({}, {}, 2),
        ({(4, 2): (21, 5)}, {}, 1),
        ({(4, 2): (11, 50)}, {"objective": "energy"}, 3),
        ({(4, 2): (11, 50)}, {"tolerance": {"energy": 0}}, 1),
        ({}, {"min_gain": 0.6}, 0),
    ],
)
def test_one_fixed_depth_obeys_the_objective_the_tolerances_and_the_noise(decide, changes, settings, depth):
    shallow = {(n, 1): (12, 5) for n in (1, 4)}
    options = export(decide, {1: 2, 4: 2}, shallow | changes, {(4, 2): 2}, **settings).table("options")
    running = options.filter(options["ruled_out"].is_null(), options["policy"] != "plan")
    assert running["policy"][0] == (f"k={depth}" if depth else "off")


def test_a_cost_table_is_not_written_if_its_reader_would_pick_an_unsure_depth(decide):
    found = export(decide, {1: 1}, {(1, 3): (15, 5)}, {(1, 3): 9})
    assert (
        found.export("vllm.json")
        and found.export("metrale.toml") is found.export("inference-lab.csv") is None
    )
