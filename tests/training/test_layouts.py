"""Data in other layouts, files and containers gives the tokens of the clean records, or a message that says why not."""

import csv
import io
import json
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.source import DataSource
from tests.support.chats import ASK, REPLY, TOOL_CHAT, chat_model, write_chat_model
from tests.support.commands import refusal, succeed

SYSTEM = {"role": "system", "content": "Be brief."}
HUMAN, GPT = {"from": "human", "value": "Tide?"}, {"from": "gpt", "value": "Low."}
ROWS = [["prompt", "completion"], ["Tide, or wind?", " Low; calm."], ['"Cod" | ling?', "Yes,\n\nboth."], ["Né?", "4"]]
RECORDS = [dict(zip(ROWS[0], row)) for row in ROWS[1:]]
# Shows all that tools and calls hold, nulls too.
SHOWS_TOOLS = TOOL_CHAT.replace("t.function.name", "t | tojson")


def read(given, template=SHOWS_TOOLS, **columns):
    return read_dataset(DataSource(given, columns), chat_model(template)._prompts, None)


def tokens(given, **columns):
    return [(example.ids.tolist(), example.labels.tolist()) for example in read(given, **columns).examples]


def table(rows=ROWS, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return saved


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"conversations": [HUMAN, GPT], "system": "Be brief."}, [SYSTEM, ASK, REPLY]),
        ({"Conversations": [{"From": "Human", "Value": "Tide?"}, GPT], "system": "", "tools": ""}, [ASK, REPLY]),
        ({"conversations": [{"from": "system", "value": "Be brief."}, ASK, GPT]}, [SYSTEM, ASK, REPLY]),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Tide?", "Low."]}}, [ASK, REPLY]),
        ({"conversations": [HUMAN, GPT | {"weight": 0}, HUMAN, GPT]}, [ASK, REPLY | {"weight": 0}, ASK, REPLY]),
        ({"messages": json.dumps([HUMAN, GPT])}, [ASK, REPLY]),
        ({"messages": np.array([ASK, REPLY]), "embedding": np.zeros(3), 7: object()}, [ASK, REPLY]),
        ({"instruction": np.str_("Tide?"), "input": float("nan"), "output": "Low."}, [ASK, REPLY]),
        ({"instruction": "Tide?", "input": "Oban", "output": "Low."}, [ASK | {"content": "Tide?\n\nOban"}, REPLY]),
        (
            {"instruction": "Tide?", "output": "Low.", "system": "Be brief.", "history": (("Tide?", "Low."),)},
            [SYSTEM, ASK, REPLY, ASK, REPLY],
        ),
        ({"prompt": [ASK], "completion": "Low."}, [ASK, REPLY]),
    ],
)
def test_a_chat_in_another_layout(record, messages):
    assert tokens([record]) == tokens([{"messages": messages}])


def test_sharegpt_has_calls_results_and_bare_functions():
    function, call = {"name": "almanac", "description": "Tides."}, {"name": "almanac", "arguments": {"port": "Oban"}}
    turns = [HUMAN, {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "6"}, GPT]
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
    clean = {"messages": [ASK, calling, {"role": "tool", "content": "6"}, REPLY]}
    clean["tools"] = [{"type": "function", "function": function}]
    assert tokens([{"conversations": turns, "tools": json.dumps([function])}]) == tokens([clean])


def test_records_that_were_read_before_keep_their_tokens_and_are_told_the_option():
    alpaca = [{"instruction": "Tide?", "output": "Low.", "text": "Q: Tide? A: Low."}]
    assert tokens(alpaca) == tokens(["Q: Tide? A: Low."])
    assert "give --column instruction=instruction" in read(alpaca).remarks[0]
    assert tokens(alpaca, instruction="instruction") == tokens([{"messages": [ASK, REPLY]}])
    beside = [{"messages": [ASK, REPLY], "system": "Be brief."}]
    assert tokens(beside) == tokens([{"messages": [ASK, REPLY]}])
    assert "give --column system=system" in read(beside).remarks[0]
    assert tokens(beside, system="system") == tokens([{"messages": [SYSTEM, ASK, REPLY]}])


def test_an_empty_output_is_skipped():
    assert read([{"instruction": "Tide?", "output": output} for output in (" ", "Low.")]).skipped == 1


def test_alpaca_for_a_model_without_a_template():
    records = [{"instruction": "Tide?", "output": "Low."}]
    with pytest.raises(el.DataError, match=r"--chat-template.*--column prompt=instruction --column completion=output"):
        read(records, template=None)
    assert read(records, template=None, prompt="instruction", completion="output").targets == 5


TABLES = {
    "clean": table(),
    "semicolons": "\ufeff" + table(separator=";"),
    "bars": table(separator="|").replace("\r\n", "\r"),
    "excel's unicode": table(separator="\t").encode("utf-16"),
    "declared": "sep=:\r\n" + table(separator=":"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "spaced": "prompt, completion\n" + table(ROWS[1:], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header case": table([[" Prompt ", " COMPLETION "], *ROWS[1:]]),
    "titles": table([["Prompt", ""], ["Saved; at noon", "by me"], [], *ROWS], ";"),
    "open quote in the title": '"Harbour log\n' + table(),
    "total": table([*ROWS, ["Total", "3"], []]),
    "empty rows": table([[], ROWS[0], ["", ""], ROWS[1], [" "], *ROWS[2:], [], []]),
    "empty columns": table([["", *row, "", ""] for row in ROWS]),
    "trailing separators": table([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "index": table([[number or "", *row] for number, row in enumerate(ROWS)]),
    "joined": table(ROWS[:2]) + "\ufeff" + table([ROWS[0], *ROWS[2:]]),
    "huge cell": table([[*ROWS[0], "notes"], [*ROWS[1], "x" * 200_000], *ROWS[2:]]),
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_as_spreadsheets_save_them(saved, form):
    limit = csv.field_size_limit()
    assert tokens(saved(TABLES[form])) == tokens(RECORDS)
    assert csv.field_size_limit() == limit


def test_tabs_without_quoting_keep_their_quotes(saved):
    rows = [['"Cod" is a fish', "Yes"], ['"Open', "quote"], ["5' 3\"", "tall"]]
    path = saved("".join("\t".join(row) + "\n" for row in [ROWS[0], *rows]), "data.tsv")
    assert tokens(path) == tokens([dict(zip(ROWS[0], row)) for row in rows])


@pytest.mark.parametrize(
    "content",
    ["prompt ; completion\nTide? ; Low.\n", "| prompt | completion |\n|---|:---|\n| Tide?  | Low. |\n"],
    ids=["padded", "markdown"],
)
def test_padding_is_no_part_of_a_cell(saved, content):
    assert tokens(saved(content)) == tokens([{"prompt": "Tide?", "completion": "Low."}])


def test_quoted_cells_say_nothing_of_padding(saved):
    path = saved('prompt, completion\na,"b, c"\nd,"e, f"\ng, h\n')
    assert tokens(path) == tokens(
        [
            {"prompt": "a", "completion": "b, c"},
            {"prompt": "d", "completion": "e, f"},
            {"prompt": "g", "completion": "h"},
        ]
    )


def test_one_known_column_under_a_title_as_wide(saved):
    assert tokens(saved("Source:,Oban\ntext,id\nLow.,1\n")) == tokens(["Low."])
    assert tokens(saved("Source,Oban\nBody,id\nLow.,1\n"), text="body") == tokens(["Low."])


def test_one_column_keeps_its_commas(saved):
    assert tokens(saved('Sayings\ntext\nLow, calm\n"High; rough"\n')) == tokens(["Low, calm", "High; rough"])


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_cells_that_hold_messages(saved, write):
    rows = [["messages", "prompt", "completion", "text"], [write([ASK, REPLY]), "", "", ""], ["", "", "", "[Low]"]]
    rows.append(["", write([ASK]), write([REPLY]), ""])
    assert tokens(saved(table(rows))) == tokens([{"messages": [ASK, REPLY]}, "[Low]", {"messages": [ASK, REPLY]}])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('prompt,completion\n"a\nb",c\nd, e,f\n', r"csv:4: this row has 3 cells, but the header has 2; .*','"),
        ('prompt,completion\na,b\n"c,d\ne,f\n', "csv:3: a quoted cell does not end"),
        ("text,text\na,b\n", "csv:1: two columns are called 'text'"),
        (
            "Harbour\nFrage;Antwort\na, b;c\nd;e\n",
            '"Frage", "Antwort".*--column prompt=Frage --column completion=Antwort',
        ),
        ("Word,Kind\nplain,text\ntext,noun\nb,c\n", '"Word", "Kind"'),
        ("Tide?,Low.\nWind?,Calm.\n", "a table needs a header"),
        (b"text\ncaf\xe9\n", "csv:2: .*UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_for_certain(saved, content, cause):
    with pytest.raises(el.DataError, match=cause):
        read(saved(content))


def test_other_columns_are_named(saved):
    rows = [["Harbour"], ["Question ", "My answer", "prompt"], *([*row, "other"] for row in ROWS[1:])]
    for name in ("data.csv", "data.txt"):
        assert tokens(saved(table(rows), name), prompt="question", completion="My answer") == tokens(RECORDS)
    assert tokens([{"messages": [ASK, REPLY], "Body": "Low."}], text="Body") == tokens(["Low."])


@pytest.mark.parametrize(
    ("record", "columns", "cause"),
    [
        (
            {"id": 1, "Question": "a", "Answer": "b"},
            {},
            '"id", "Question", .*instruction=Question --column output=Answer',
        ),
        ({"instruction": "a", "context": "", "response": "b"}, {}, "give --column output=response for a chat"),
        ({"conversation": [ASK, REPLY], "model": "a"}, {}, "give --column messages=conversation for"),
        ({"conversations": [HUMAN, GPT], "instruction": "a", "output": "b"}, {}, "two ways.*--column instruction="),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, {}, "--method dpo"),
        ({"prompt": "a"}, {}, "--method grpo"),
        ({"anchor": "a", "positive": "b"}, {}, "encoder"),
        ({"data": RECORDS}, {}, 'records seem to be under "data"'),
        ({"prompt": "a", "completion": None}, {}, '"completion" is null'),
        ({"Q": "a", "A": "b"}, {"prompt": "Q", "completion": "B"}, 'completion=B; the columns are "Q", "A"'),
        ({"messages": [ASK, REPLY]}, {"system": "role"}, 'system=role; the columns are "messages"'),
        ({"Q": 3}, {"text": "Q"}, '"Q" must be a string, not 3'),
        ({"Q": "a"}, {"Q": "text"}, "the field comes first, as in --column text=Q; the fields are text, prompt"),
        ({"text": "a", "Q": "b"}, {"chosen": "Q"}, "of no use here"),
        ({"conversations": [SYSTEM, HUMAN, GPT], "system": "Sing."}, {}, "another system message"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, {}, '"history" must be like'),
    ],
)
def test_a_message_names_the_columns_and_the_option(record, columns, cause):
    with pytest.raises(el.Error, match=cause):
        read([record], **columns)


def test_parquet_adds_no_nulls_to_tools_and_calls(tmp_path):
    def record(key):
        function = {"name": "almanac", "parameters": {"properties": {key: {"type": "string"}}}}
        calling = {"role": "assistant", "tool_calls": [{"function": {"name": "almanac", "arguments": {key: "a"}}}]}
        return {"messages": [ASK, calling], "tools": [{"type": "function", "function": function}]}

    records, path = [record("port"), record("day")], tmp_path / "data.parquet"
    stored = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(stored, path, row_group_size=1)
    assert tokens(path) == tokens(stored) == tokens(records)


def test_files_that_cannot_be_read_say_what_to_do(saved, monkeypatch):
    for name, cause in [("a.xlsx", "CSV UTF-8"), ("a.jsonl.gz", "unpack"), ("a.parquet", "as Parquet")]:
        with pytest.raises(el.DataError, match=cause):
            read(saved(b"PK\x03\x04\0\0\0\0\0\0\0\0", name))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(el.DataError, match=r"einloom\[parquet\]"):
        read(saved("", "a.parquet"))


def test_a_folder_is_its_data_files_in_order(saved, tmp_path):
    saved(table([ROWS[0], ROWS[2]]), "b/one.CSV")
    saved(json.dumps(RECORDS[0]), "a.jsonl")
    saved(json.dumps(RECORDS[2:]), "b/two.json")
    saved("Low.", "c.txt")
    for name in ("README.txt", "notes.md", "dataset_info.json", ".git/a.txt", "b/._one.CSV", "run/log.jsonl"):
        saved("no data", name)
    saved("", "run/checkpoint/state.safetensors")
    assert tokens(tmp_path) == tokens([*RECORDS, "Low."])
    assert read(tmp_path).remarks[1].endswith("skipped as not data: README.txt, dataset_info.json, notes.md, run")


def test_training_and_test_files_are_not_mixed(saved, tmp_path):
    for name, record in zip(("train-0.jsonl", "train-1.jsonl", "test-0.jsonl"), RECORDS):
        saved(json.dumps(record), f"data/{name}")
    with pytest.raises(el.DataError, match=r"test data \(data/test-0.jsonl\) and training data") as refused:
        read(tmp_path)
    assert tokens(str(refused.value).split("'")[-2]) == tokens(RECORDS[:2])


def test_an_iterable_is_read_once_and_may_reuse_its_record():
    def records():
        shared = {}
        for record in RECORDS:
            shared.update(record)
            yield shared

    source = DataSource(records())
    assert source.peek().place == source.peek().place == "data[0]"
    assert read_dataset(source, chat_model()._prompts, None).fingerprint() == read(RECORDS).fingerprint()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"text": ["a", "b"]}, "is one dict"),
        ([{"text": "a"}, [ASK, REPLY]], r"data\[1\]: a record must be a dict"),
        ([{"text": b"a"}], r"data\[0\]: .*type bytes"),
        ([{"messages": [{"role": 10**5000}]}], "integer of over"),
        ([], "no records"),
        (None, "not NoneType"),
        (io.StringIO("a"), "not StringIO"),
        ("Low.\nHigh.", "put a text in a list"),
        ("harbour/tides", "load_dataset"),
        ("absent.csv", "No such file"),
        ("absent/*.csv", "no file matches"),
    ],
)
def test_what_is_no_source_of_records(given, cause):
    with pytest.raises(el.Error, match=cause):
        read(given)


def test_a_list_of_paths_is_not_taken_for_texts(saved):
    with pytest.raises(el.DataError, match="is a path"):
        read([str(saved(table()))])


def test_eval_takes_tables_and_columns(saved, tmp_path):
    model, clean = write_chat_model(tmp_path / "model"), saved(json.dumps(RECORDS), "clean.json")
    arguments = ["eval", model, "--data", saved(table([["Q", "A=1"], *ROWS[1:]], ";")), "--column", "prompt=Q"]
    assert succeed(*arguments, "--column", "completion=A=1").stdout == succeed("eval", model, "--data", clean).stdout
    assert "FIELD=NAME" in refusal(*arguments, "--column", "completion")
