"""Two runs side by side: pairing, the gate's verdicts, and its rates of false alarms and of catches."""

import math
import shutil
from random import Random
from statistics import fmean, stdev

import polars as pl
import pytest
from benchmarks.gate import Gate
from support.project import ROOT
from support.stored import Truth, usual_ms
from support.traces import measured

from speccost.cli.compare import compare
from speccost.comparing.cells import CellPair
from speccost.comparing.changes import Change, judge
from speccost.comparing.pairing import Counted, change_of, pairs_of
from speccost.comparing.runs import Drafting, matched
from speccost.core.errors import Refusal
from speccost.core.store import read_table, write_table
from speccost.timing.interval import t_quantile

GATE = "--check", "--regressions-only"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Acceptance alone in `alone`, and a full run in `full`."""
    folder = tmp_path_factory.mktemp("base")
    measured(folder / "alone", draft="old")
    measured(folder / "full", is_full=True, draft="old")
    return folder


@pytest.fixture
def gate(base, tmp_path, capsys):
    """Measures B, and gives the status and the output of its comparison with a folder of `base`."""

    def gate(against="alone", options=GATE, **keys):
        measured(tmp_path, **{"draft": "new"} | keys)
        return compare([str(base / against), str(tmp_path), *options]), capsys.readouterr().out

    return gate


def count(prompts, tokens=20, steps=10, category=None, share=1):
    return Counted(tuple(prompts), category, share, tokens, steps)


def test_prompts_pair_by_identity_in_the_smallest_groups():
    before = [count("ab", 7), count("c", 1), count("c", 2), count("de"), count("f"), count("g"), count("g")]
    after = [count(name, tokens) for tokens, name in enumerate("cbacdgh", 1)]
    pairs = [(old.prompts, old.tokens, new.tokens) for old, new in pairs_of(before, after)]
    assert pairs == [(("a", "b"), 7, 2 + 3), (("c", "c"), 1 + 2, 1 + 4)]


def test_a_category_counts_by_its_share_and_not_by_its_prompts():
    rare = [(count([str(at)], 10, 10, "rare", 0.1), count([str(at)], 20, 10, "rare", 0.1)) for at in range(9)]
    change = change_of([*rare, (count("x", 30, 10, "usual", 0.9),) * 2], "depth")
    assert (change.before, change.after) == pytest.approx((0.1 + 2.7, 0.2 + 2.7))


@pytest.mark.parametrize(
    ("before", "after", "pairs"),
    [
        ("a", "b", "ab"),
        ("an", "nb", "nn ab"),
        ("a", "bc", "ab ac"),
        ("a", "ab", "aa"),
        ("ab", "cd", "ac bd"),
        ("ab", "c", ""),
    ],
)
def test_which_drafters_are_set_against_each_other(before, after, pairs):
    found = matched([Drafting(each, 256) for each in before], [Drafting(each, None) for each in after])
    assert [old.draft + new.draft for old, new in found] == pairs.split()


def test_a_list_of_contexts_is_matched_by_context():
    before, after = [Drafting("a", 1), Drafting("a", 2)], [Drafting("b", 2)]
    assert matched(before, after) == [(before[1], after[0])]


def test_the_rate_of_false_alarms_is_split_among_the_groups_and_then_within_them():
    changes = [Change(group, 1, 1, 1.96, 10**6) for group in ["depth", *["cell"] * 25]]
    judge([*changes, unknown := Change("category", 1, 0.1)], 0.05, 0)
    assert [each.noise for each in changes[:2]] == pytest.approx([1.96, 3.09], abs=0.01)
    assert unknown.noise is None and not unknown.verdict


def test_the_gates_rates_on_real_scatter():
    """The guide's figures, with room for the luck of so few trials."""
    gate = Gate("far")
    assert gate.fails(400) <= 0.02
    assert 0.65 <= gate.fails(100, loss=0.023) <= 0.95


def test_noisy_cells_raise_few_false_alarms():
    rng, alarms = Random(0), 0

    def row():
        logs = [rng.gauss(0, 0.05) for _ in range(3)]
        ms, spread = math.exp(fmean(logs)), t_quantile(2) * stdev(logs) * math.sqrt(2 / 3)
        figures = {"wall_ms": ms, "wall_ms_high": ms * math.exp(spread), "step_j": None, "tokens_per_step": 1}
        return figures | {"status": "measured", "visits": 3}

    for _ in range(200):
        cells = [CellPair("", n, 0, row(), row()) for n in range(16)]
        for cell in cells:
            cell.note_changes(with_tokens=False)
        judge([cell.changes["wall_ms"] for cell in cells], 0.05)
        alarms += any(cell.regressions for cell in cells)
    assert alarms <= 0.05 * 200


@pytest.mark.parametrize(("rate", "gated", "checked"), [(0.76, 1, 1), (0.8, 0, 0), (0.84, 0, 1)])
def test_only_a_loss_fails_the_gate_and_any_change_fails_a_plain_check(
    gate, base, tmp_path, rate, gated, checked
):
    """The loss is far smaller than either run's own interval, and the file is in another order."""
    status, output = gate(rate=rate, prompts=range(39, -1, -1))
    assert status == gated and "new against old" in output and "different" not in output
    assert ("Failed: B is clearly worse" if gated else "Passed") in output and "4 comparisons" in output
    assert (
        compare([str(base / "alone/results/s"), str(tmp_path / "results/s/acceptance"), "--check"]) == checked
    )


def test_a_loss_in_one_category_fails_although_the_whole_is_better(gate):
    status, output = gate(rate=lambda _, category: 0.75 if category == "code" else 0.95)
    verdicts = {words[0]: words[-1] for words in map(str.split, output.splitlines()) if len(words) > 2}
    assert status == 1 and [verdicts[each] for each in ("(all)", "code", "chat")] == [
        "better",
        "worse",
        "better",
    ]


@pytest.mark.parametrize(
    ("keys", "status", "said"),
    [
        (
            {"prompts": range(10, 60)},
            0,
            "used different prompts: A has 40 prompts, B has 50, and 30 can be paired",
        ),
        ({"prompts": range(37, 80)}, 2, "cannot be paired: the runs used different prompts"),
        (
            {"sampling": {"temperature": 1}},
            0,
            "different sampling: the server's default in A, and temperature 1 in B",
        ),
        ({"model": "b/model\x1b"}, 0, "different targets: a/model in A, and b/model  in B"),
        ({"acceptance_tokens": 99}, 0, "different limits on an answer's tokens: 1024 in A, and 99 in B"),
        ({"depths": [2, 3]}, 0, "Acceptance at k=1 and 3 is in one run only"),
        ({"depths": [3]}, 2, "cannot be paired: A has k=1 and 2, and B has k=3"),
        (
            {"draft": ["old", "other"], "rate": lambda draft, _: 0.8 if draft == "old" else 0.1},
            0,
            "other is only in B",
        ),
        ({"is_full": True}, 0, "A has 40 prompts, B has 30, and 30 can be paired"),
        ({"is_full": True, "rate": 0.76}, 1, "Only B has costs"),
    ],
)
def test_it_says_what_else_differs(gate, keys, status, said):
    found, output = gate(**keys)
    assert said in output and found == status


def test_a_drafter_or_a_subject_that_b_lacks_does_not_pass(base, tmp_path, capsys):
    measured(tmp_path, draft=["old", "ngram"])
    assert compare([str(tmp_path), str(base / "alone"), *GATE]) == 2
    assert "nothing to set against A's ngram" in capsys.readouterr().out
    shutil.copytree(base / "alone/results/s", tmp_path / "a/s")
    shutil.copytree(base / "alone/results/s", tmp_path / "a/t")
    assert compare([str(tmp_path / "a"), str(base / "alone"), *GATE]) == 2
    assert "one and the same measurement" in capsys.readouterr().out
    assert compare([str(base / "alone"), str(tmp_path / "a"), *GATE]) == 0


def test_fresh_acceptance_beside_an_older_full_run_is_what_the_gate_judges(base, tmp_path):
    shutil.copytree(base / "full", tmp_path / "b")
    measured(tmp_path / "b", rate=0.3, draft="old")
    assert compare([str(base / "full"), str(tmp_path / "b"), *GATE]) == 1


def test_tables_that_were_moved_aside_are_not_compared(base, tmp_path):
    subject = shutil.copytree(base / "alone/results/s", tmp_path / "s")
    (subject / "outdated/acceptance").mkdir(parents=True)
    for file in subject.glob("acceptance/by_*"):
        file.replace(subject / "outdated/acceptance" / file.name)
    for folder in (tmp_path, subject):
        with pytest.raises(Refusal, match="A run that fails leaves none"):
            compare([str(base / "alone"), str(folder), *GATE])


def scaled(plain, drafting):
    def ms(n, k, context):
        return (factor := drafting if k else plain) and factor * usual_ms(n, k, context)

    return Truth(ms)


@pytest.mark.parametrize(
    ("keys", "status", "said"),
    [
        ({"truth": scaled(1, 1.1)}, 1, "worse than A in 2 cells"),
        ({"truth": scaled(1, None)}, 1, "no longer fits"),
        ({"truth": Truth(watts=330)}, 1, "worse than A in 3 cells"),
        ({"truth": Truth(drift=1.1, wobble=0.05)}, 0, "Passed"),
        ({"truth": scaled(0.7, 1)}, 0, "Passed"),  # the speedups fall
        ({"truth": scaled(1, 1.03), "rate": 0.95}, 0, "Passed"),  # a token is cheaper
        ({"rate": 0.76}, 1, "worse than A in 4 acceptance figures"),
        ({"prompts": range(50, 90)}, 2, "the runs used different prompts"),
    ],
)
def test_the_gate_on_two_full_runs(gate, keys, status, said):
    found, output = gate("full", is_full=True, **keys)
    assert said in output and found == status


def test_full_runs_with_lists_pair_each_drafter_at_each_context(tmp_path, capsys):
    lists = {"is_full": True, "context": [1024, 4096], "depths": [1]}
    measured(tmp_path / "a", draft=["old", "ngram"], **lists)
    measured(tmp_path / "b", lambda draft, _: 0.7 if draft == "new" else 0.8, draft=["ngram", "new"], **lists)
    assert compare([str(tmp_path / "a"), str(tmp_path / "b"), *GATE]) == 1
    output = capsys.readouterr().out
    assert "of new against old, context 4096, paired" in output and "of ngram, context 1024, paired" in output
    assert "worse than A in 6 acceptance figures (" in output


def test_a_trace_that_is_not_the_tables_is_not_paired(base, tmp_path, capsys):
    other = shutil.copytree(base / "full", tmp_path / "b")
    table, stamp = read_table(trace := other / "results/s/acceptance.parquet")
    write_table(trace, pl.DataFrame(table).with_columns(pl.col("steps") * 1.2).to_arrow(), stamp)
    assert compare([str(base / "full"), str(other), *GATE]) == 0
    assert "Only the cost tables' tokens per step were compared" in capsys.readouterr().out


@pytest.mark.parametrize(("version", "said"), [("1", "Passed"), ("2", "acceptance length of HuggingFaceTB")])
def test_the_results_of_earlier_releases_pass_the_gate(capsys, version, said):
    stored = str(ROOT / f"tests/data/format-{version}")
    assert compare([stored, stored, *GATE]) == 0 and said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("version", "said"), [("1", "A has no acceptance"), ("2", "the prompt files differ")]
)
def test_what_an_earlier_release_cannot_pair_does_not_pass(base, tmp_path, capsys, version, said):
    (stored,) = ROOT.glob(f"tests/data/format-{version}/results/*/")
    folders = [str(stored), str(base / "alone/results/s")]
    assert compare([*folders, *GATE]) == 2 and said in capsys.readouterr().out
    assert compare([*folders, "--check"]) == 1


def test_costs_with_no_interval_do_not_pass(tmp_path, capsys):
    subject = shutil.copytree(ROOT / "tests/data/format-1/results/llama-8b", tmp_path / "s")
    table, stamp = read_table(subject / "cost_table.parquet")
    bare = pl.DataFrame(table).drop("^.*_(low|high)$").with_columns(acceptance_source=pl.lit("recorded"))
    write_table(subject / "cost_table.parquet", bare.to_arrow(), stamp)
    assert compare([str(subject), str(subject), *GATE]) == 2
    assert "none can be told from noise" in capsys.readouterr().out
