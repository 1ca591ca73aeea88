"""Prompt files as people export them, and the chat template."""

import csv
import gzip
import io
import json
import os
import re
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from speccost.config.sampling import Sampling
from speccost.core.errors import Refusal
from speccost.core.files import Nesting
from speccost.models import checkpoint
from speccost.traffic import prompts
from speccost.traffic.prompts import Prompt, Skipped, read_traffic, split_prompts
from speccost.traffic.request import KNOWN_KEYS
from speccost.traffic.text import Text

TEXTS = ['Grüße\u2028世界, "quoted"; and\ttabbed', "Two\nlines", "{x} is a set"]
FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
EXCHANGE = [
    {"role": "user", "content": "Add é"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "c"},
]


def user(content):
    return [{"role": "user", "content": content}]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(v) if isinstance(v, dict | list) else v for key, v in row.items()})
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=700)
    return file.getvalue()


FORMATS = {
    "a.jsonl": jsonl,
    "windows.JSONL": lambda rows: "\ufeff\r\n" + jsonl(rows).replace("\n", "\r\n\r\n"),
    "jsonl.txt": jsonl,
    "one-line.json": json.dumps,
    "pretty.json": lambda rows: "\ufeff" + json.dumps(rows, indent=1),
    "item-a-line.json": lambda rows: "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]",
    "wrapped.json": lambda rows: json.dumps({"version": 1, "Data": rows}),
    "jq.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "a.csv": lambda rows: "\ufeff" + table(rows),
    "titled.csv": lambda rows: "My export\n\n" + table([{"number": 0} | row for row in rows], ";"),
    "a.tsv": lambda rows: table(rows, "\t"),
    "csv.txt": table,
    "a.parquet": parquet,
}
LAYOUTS = {
    "prompt": lambda text: {"id": 7, "Prompt": text},
    "one column": lambda text: {"question": text},
    "alpaca": lambda text: {"instruction": text, "input": "", "output": "Old"},
    "turns": lambda text: {"turns": [text, "Shorter."]},
    "sharegpt": lambda text: {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Old"}]
    },
    "batch": lambda text: {"url": "/v1/chat/completions", "body": {"messages": user(text)}},
    "log": lambda text: {"text": "Old", "request": json.dumps({"messages": user(text)})},
    "parts": lambda text: {"messages": user([{"type": "text", "text": text}])},
    "letter case": lambda text: {
        "MESSAGES": [{"Role": "System", "Content": " "}, {"Role": "USER", "Content": text}]
    },
    "responses": lambda text: {"input": user([{"type": "input_text", "text": text}])},
    "chat as prompt": lambda text: {"prompt": user(text)},
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, name="a.jsonl", seed=0):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        prompts._cached_sample.cache_clear()  # a file can be rewritten within one tick of its clock
        return read_traffic(name, seed)

    return read


def chats(traffic):
    return [prompt.messages for prompt in traffic.prompts]


@pytest.mark.parametrize("name", FORMATS)
def test_every_layout_in_every_format(read, name):
    for layout, row in LAYOUTS.items():
        traffic = read(FORMATS[name](list(map(row, TEXTS))), name)
        assert (chats(traffic), traffic.skipped) == (list(map(user, TEXTS)), {}), layout


@pytest.mark.parametrize("name", FORMATS)
def test_tools_and_settings_are_kept(read, name):
    row = {"messages": EXCHANGE, "tools": TOOLS, "tool_choice": "auto", "Category": " Tool  Use "}
    row |= {"chat_template_kwargs": {"think": False}, "max_completion_tokens": 60, "top_p": 0.9}
    row |= {"stop": ["."], "n": 1, "presence_penalty": 0.0, "min_p": 0.1, "response_format": {"type": "text"}}
    traffic = read(FORMATS[name]([row, row]), name)
    first, sampling = traffic.prompts[0], Sampling(top_p=0.9)
    assert first == Prompt(EXCHANGE, first.row, "tool use", TOOLS, "auto", {"think": False}, 60, sampling)
    assert first.size == len("Add é1".encode()) + len(json.dumps([CALL])) + len(json.dumps(TOOLS))
    assert traffic.ignored == ["min_p", "stop"]


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.jsonl", jsonl(map(user, TEXTS)), TEXTS),
        ("a.json", json.dumps(list(map(user, TEXTS))), TEXTS),
        ("a.json", json.dumps(TEXTS), TEXTS),
        ("a.json", json.dumps({"prompts": TEXTS}, indent=2), TEXTS),
        ("a.json", json.dumps({"prompt": "Hi"}, indent=2), ["Hi"]),
        ("a.json", '{"prompt": "Hi",\n "id": 1}', ["Hi"]),
        ("a.json", json.dumps([*user("Hi"), {"role": "assistant", "content": "Old"}], indent=2), ["Hi"]),
        ("a.jsonl", json.dumps([*user("Hi"), {"role": "assistant", "content": "Old"}]), ["Hi"]),
        ("a.jsonl", jsonl([{"items": ["x", "y"], "prompt": "Hi"}]), ["Hi"]),
        ("a.jsonl", jsonl([{"instruction": "Sort", "input": "b a"}]), ["Sort\n\nb a"]),
        ("a.jsonl", jsonl([{"prompt": '{"a": 1}'}, {"input": "[1] Why?"}]), ['{"a": 1}', "[1] Why?"]),
        ("a.jsonl", jsonl([{"role": "user", "text": "Hi"}, {"role": "assistant", "text": "Old"}]), ["Hi"]),
        ("a.txt", "\ufeff\r\nGrüße\u2028世界 \r\n\r\n{x} is a set\r\n", ["Grüße\u2028世界", "{x} is a set"]),
        ("a.txt", "[INST] Hi\nquestion: why?", ["[INST] Hi", "question: why?"]),
        ("a.txt", "Question: why?\nQuestion: how?", ["Question: why?", "Question: how?"]),
        ("a.txt", "Hello, name a river\nNow, a sea", ["Hello, name a river", "Now, a sea"]),
        ("a.csv", 'prompt\nA, b\n"C, d"\nprompt\nE', ["A, b", "C, d", "E"]),
    ],
)
def test_other_files(read, name, content, wanted):
    assert chats(read(content, name)) == list(map(user, wanted))


@pytest.mark.parametrize("name", FORMATS)
def test_a_first_row_may_be_longer_than_the_start_that_tells_the_format(read, name):
    texts = ["Long, long\n" * 30_000, "Short"]
    assert chats(read(FORMATS[name]([{"id": 1, "prompt": text} for text in texts]), name)) == list(
        map(user, texts)
    )


def test_a_request_to_the_responses_api_becomes_a_chat(read):
    items = [
        *user("Add é"),
        {"type": "reasoning"},
        {"type": "function_call", "call_id": "c"} | CALL["function"],
    ]
    items.append({"type": "function_call_output", "call_id": "c", "output": "1"})
    row = {"instructions": "Be brief", "input": items, "tools": [{"type": "function"} | FUNCTION]}
    row |= {"max_output_tokens": 9, "temperature": 0, "extra_body": {"top_k": 5}}
    messages = [{"role": "system", "content": "Be brief"}, *EXCHANGE]
    wanted = Prompt(messages, 1, tools=TOOLS, max_tokens=9, sampling=Sampling(temperature=0, top_k=5))
    assert read(jsonl([row])).prompts == [wanted]


def test_unusable_rows_are_counted_and_named(read):
    image = {"messages": user([{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {}}])}
    bad = jsonl([image, {"prompt": "a" * (9 << 20)}, {"prompt": "a", "temperature": "hot"}, *[{"id": 1}] * 6])
    traffic = read('pt": "cut"}\n\n' + bad + '{"prompt": "\\ud800"}\n' + '{"prompt": "Hi"}\n' * 11)
    assert (traffic.unit, traffic.usable, traffic.prompts[0].row) == ("line", 11, 13)
    assert traffic.skipped == {
        "not valid JSON": Skipped(1, [1]),
        "with an image or audio": Skipped(1, [3]),
        "too long": Skipped(1, [4]),
        "with an invalid value for temperature": Skipped(1, [5]),
        "with no text": Skipped(6, [6, 7, 8, 9, 10]),
        "with a value that cannot be sent": Skipped(1, [12]),
    }


def test_a_tables_rows_are_named_by_their_first_line(read):
    traffic = read('prompt;temperature\n"A\nb";0,5\n\nhalf a row\n"C" d;1\nE;\n', "a.csv")
    assert traffic.prompts == [
        Prompt(user("A\nb"), 2, sampling=Sampling(temperature=0.5)),
        Prompt(user("E"), 7),
    ]
    assert [each.rows for each in traffic.skipped.values()] == [[5], [6]]
    traffic = read(parquet([{"prompt": None}, {"prompt": "A"}]), "a.parquet")
    assert (traffic.unit, traffic.prompts) == ("row", [Prompt(user("A"), 2)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n \n", "holds no prompts"),
        (
            "a.jsonl",
            '{"prompt": "a"}\n\n{"id": 1}\n{}',
            "most rows are unusable: 2 with no text (lines 3, 4)",
        ),
        ("a.jsonl", "Hello\nthere", "2 not valid JSON"),
        ("a.json", '[{"prompt": "a"}, {"prom', "not valid JSON at row 2"),
        ("a.txt", b"\xe9t\xe9", "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "time,tokens\n0.5,12\n", "a table with no text"),
        ("a.csv", "time,input\n0.5,12\n", "1 with no text"),
        ("a.txt", "time,tokens\n0.5,12\n", "a table with no text"),
        ("a.txt", "1,question,Why is it so?\n2,chat,Say hello\n", "a table with no text"),
        ("a.csv", 'id,prompt\n1,"Open\n2,Next\n', "line 2: unexpected end of data"),
        ("a.csv", "prompt,Prompt\na,b", "two columns named prompt"),
        ("a.yaml", "a: b", "looks like YAML"),
        ("a.txt", "# Mine\nprompts:\n  - Why?\n  - How?\n", "looks like YAML"),
        ("a.txt", "- prompt: Why?\n  category: chat\n", "looks like YAML"),
        ("a.jsonl", gzip.compress(b'{"prompt": "a"}', mtime=0), "is compressed"),
        ("a.csv", b"PK\x03\x04\x14\0", "is a spreadsheet"),
        ("a.parquet", b"PAR1\x15\0", "not valid Parquet"),
    ],
)
def test_a_bad_file_is_refused_by_cause(read, name, content, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        read(content, name)


def nested(levels):
    """A row of so many levels, with brackets and escapes in its text."""
    text = json.dumps('\\"' + "[{" * 200 + "\\")
    return f'{{"prompt": {text}, "extra": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", "[" * 400_000),
        ("a.txt", "[" * 20_000 + "]" * 20_000),
        ("a.json", '{"a":\n' * 80_000),
        ("a.jsonl", "[" * 400_000),
        ("a.json", f"[{nested(100)}]"),
        ("a.json", "[" + '{"prompt": "a"},' * 30_000 + nested(200_000) + "]"),
        ("a.csv", table([{"messages": "[" * 400_000}])),
    ],
    ids=lambda value: value[:9],
)
def test_deep_nesting_is_refused(read, name, content):
    with pytest.raises(Refusal, match="limit of 100 levels"):
        read(content, name)


@pytest.mark.parametrize("levels", [101, 200_000])
def test_a_line_that_is_too_deep_is_skipped(read, levels):
    traffic = read("\n".join([nested(levels), nested(100), nested(2)]))
    assert traffic.usable == 2
    assert traffic.skipped == {"nested deeper than the limit of 100 levels": Skipped(1, [1])}


def test_nesting_is_followed_wherever_the_text_is_cut(read):
    assert read(f"[{nested(99)}]", "a.json").usable == 1
    for levels in (100, 101):
        text = nested(levels).encode()
        for cut in range(len(text)):
            nesting = Nesting()
            assert (nesting.exceeds_limit(text[:cut]) or nesting.exceeds_limit(text[cut:])) == (levels > 100)


def test_a_missing_or_huge_file_is_refused_unread(tmp_path):
    with pytest.raises(Refusal, match="No such file"):
        read_traffic(str(file := tmp_path / "a"))
    file.touch()
    os.truncate(file, 17 << 30)
    with pytest.raises(Refusal, match="limit of 16 GiB"):
        read_traffic(str(file))


KEYS = st.sampled_from(["messages", "prompt", "role", "content"]) | st.sampled_from(
    [*sorted(KNOWN_KEYS), "type", "function", "name", "tool_calls"]
)
VALUES = st.recursive(
    st.sampled_from(
        [None, True, 1, 0.5, float("nan"), "", "user", "tool", "[", "[]", "\ud800", user("a"), EXCHANGE]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(list(FORMATS)), st.data())
def test_any_bytes_are_read_or_refused(read, name, data):
    content = FORMATS[name]([{"messages": EXCHANGE, "tools": TOOLS, "temperature": 0.5}] * 2)
    content = content if isinstance(content, bytes) else content.encode()
    cuts = st.tuples(st.integers(0, len(content)), st.binary(max_size=3))
    mangled = cuts.map(lambda cut: content[: cut[0]] + cut[1] + content[cut[0] + 1 :])
    rows = st.dictionaries(KEYS, VALUES, max_size=3).map(lambda row: json.dumps({"text": "a"} | row))
    try:
        traffic = read(data.draw(st.binary() | st.text('ab,"\n\t[{-: ') | mangled | rows), name)
    except Refusal as error:
        assert name in str(error)
    else:
        assert all(prompt.messages[-1]["role"] in ("user", "tool") for prompt in traffic.prompts)


def test_the_sample_is_seeded_and_even_whatever_the_format(read):
    rows = [{"prompt": f"Count to {number}"} for number in range(4000)]
    traffic = read(jsonl(rows))
    numbers = [prompt.row for prompt in traffic.prompts]
    assert (traffic.usable, len(set(numbers)), numbers) == (4000, 1024, sorted(numbers))
    assert all(210 < count < 300 for count in Counter((number - 1) // 1000 for number in numbers).values())
    for name in ("one-line.json", "a.csv", "a.parquet"):
        assert chats(read(FORMATS[name](rows), name)) == chats(traffic)
    assert chats(read(jsonl(rows), seed=1)) != chats(traffic)


def test_the_limit_in_bytes_does_not_favour_short_prompts(read, monkeypatch):
    monkeypatch.setattr(prompts, "MOST_SAMPLE_BYTES", 20_000)
    sizes = [prompt.size for prompt in read(jsonl([{"prompt": "a"}, {"prompt": "a" * 199}] * 2000)).prompts]
    assert 19_800 < sum(sizes) <= 20_000
    assert 0.4 < sizes.count(1) / len(sizes) < 0.6


def test_a_large_files_sample_is_cached_privately(read, monkeypatch):
    content = jsonl([{"messages": EXCHANGE, "tools": TOOLS, "top_k": 4, "pad": "a" * 99_999}] * 25 + [{}])
    Path(".snakemake").touch()
    uncached = read(content)
    Path(".snakemake").unlink()
    read(content + jsonl([{"prompt": "Old"}]))
    first = read(content)
    assert first == uncached and read_traffic("a.jsonl") is first
    (entry,) = prompts.CACHE.iterdir()
    assert entry.stat().st_mode & 0o777 == 0o600
    entry.write_bytes(entry.read_bytes()[:99])
    prompts._cached_sample.cache_clear()
    assert read_traffic("a.jsonl") == first
    prompts._cached_sample.cache_clear()
    monkeypatch.delattr(prompts, "_sample")
    assert read_traffic("a.jsonl") == first


def test_every_fourth_of_the_shipped_prompts_is_kept_back():
    sweep, kept = split_prompts(read_traffic(None).prompts)
    assert (len(sweep), [prompt.row for prompt in kept]) == (30, list(range(4, 41, 4)))


@pytest.mark.parametrize(("period", "count"), [(2, 40), (4, 40), (4, 8), (3, 4)])
def test_no_category_is_lost_from_the_sweep(period, count):
    sweep, kept = split_prompts([Prompt(user("a"), row, str(row % period)) for row in range(count)])
    assert (len({prompt.category for prompt in sweep}), len(kept)) == (period, count // 4)
    assert len({prompt.category for prompt in kept}) == min(period, count // 4)


@pytest.fixture
def templated(tmp_path):
    """Our Text and transformers' tokenizer, for a checkpoint with the given chat template."""

    def templated(template, as_files=True, keep_text=False):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
        reference = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
        )
        reference.save_pretrained(tmp_path, save_jinja_files=as_files)
        (tmp_path / "config.json").write_text(json.dumps(checkpoint.cached("llama-3.2-1b").config))
        return Text(checkpoint.cached(str(tmp_path)), keep_text), reference

    return templated


def reference_tokens(reference, messages, **options):
    return reference.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


@pytest.mark.parametrize("as_files", [True, False])
def test_tools_and_kwargs_reach_the_template(templated, as_files):
    default = (
        "{% if tools is not none %}TOOLS{% endif %}{% if documents is not none %}DOCUMENTS{% endif %}{{ think }}"
        "{% for message in messages %} {%- generation %}\n{{ message.content }} {% endgeneration -%} !{% endfor %}"
    )
    tool_use = "{{ tools | tojson(indent=1) }}{{ messages | tojson }}{{ think }}{{ eos_token }}"
    text, reference = templated({"default": default, "tool_use": tool_use}, as_files)
    assert text.encode(Prompt(user("Hello"))) == reference_tokens(reference, user("Hello"))
    parsed = json.loads(json.dumps(EXCHANGE))
    parsed[1]["tool_calls"][0]["function"]["arguments"] = {"a": 1}
    prompt = Prompt(EXCHANGE, tools=TOOLS, chat_template_kwargs={"think": False})
    assert text.encode(prompt) == reference_tokens(reference, parsed, tools=TOOLS, think=False)
    assert CALL["function"]["arguments"] == '{"a": 1}'


@pytest.mark.parametrize("template", ["{{ raise_exception('No') }}", "{{ 'a' + messages[1].content }}"])
def test_an_error_in_the_template_is_a_refusal(templated, template):
    with pytest.raises(Refusal, match="the chat template refused a prompt"):
        templated(template)[0].encode(Prompt(EXCHANGE))


@pytest.mark.parametrize("keep_text", [False, True])
def test_a_templates_error_quotes_the_prompt_only_with_keep_text(templated, keep_text):
    with pytest.raises(Refusal, match="Bad: xyzzy" if keep_text else "keep_text: true") as refused:
        template = "{{ raise_exception('Bad: ' + messages[0].content) }}"
        templated(template, keep_text=keep_text)[0].encode(Prompt(user("xyzzy")))
    assert ("xyzzy" in str(refused.value)) == keep_text
    with pytest.raises(Refusal, match="Roles must alternate"):
        templated("{{ raise_exception('Roles must alternate') }}")[0].encode(Prompt(user("xyzzy")))


def test_a_model_without_a_template_gets_the_bare_text(templated):
    text, reference = templated(None)
    assert text.encode(Prompt(EXCHANGE)) == reference.encode("Add é\n\n1")


@pytest.mark.hub
def test_chat_templating_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = Text(checkpoint.fetch(name, weights=True))
    reference = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in read_traffic(None).prompts[:5]:
        assert text.encode(prompt) == reference_tokens(reference, prompt.messages)
    assert text.end_tokens == {reference.eos_token_id}
