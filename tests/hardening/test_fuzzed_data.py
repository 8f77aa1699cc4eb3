"""Random records of every layout. However they are saved they give the same examples, or the user is told.

EINLOOM_TEST_FUZZ=20 tries twenty times as many.
"""

import csv
import io
import json
from functools import cache, partial
from random import Random

import pyarrow.parquet
import pytest

import einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.fields import FIELDS
from einloom._training.data.labelled_texts import read_labelled
from einloom._training.data.preferences import read_preferences
from einloom._training.data.source import DataSource
from einloom._training.data.tasks import Task, read_tasks
from einloom._training.data.text_pairs import read_pairs
from einloom._training.data.texts import text_task
from einloom.models._text_reader import TextReader
from tests.support.chats import chat_model
from tests.support.fuzzing import EFFORT, Grafter, damaged, random_text, works_or_is_refused
from tests.support.served import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore")

_PIECES = [*"a1 \t\n\"',;|\\[]{}:#=é😀\u2028\x85\ufeff", '""', ", ", "---", "null", "sep=", "Total", "text", "prompt"]


def random_records(layout, random):
    def text():
        return random_text(random, _PIECES, 3) + random.choice("wxyz") + random_text(random, _PIECES, 3)

    def said(*roles, keys=("role", "content")):
        return [dict(zip(keys, (role, text()))) for role in roles]

    def calling():
        # Each has one type and no null member, or Arrow could not store it as it is.
        more = [{"is_deep": True}, {"depths": [0.5, None]}, {"days": -7}, {"near": {"port": text()}}]
        arguments = {"port": text()} | random.choice(more)
        return {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": arguments}}]}

    tools = [{"type": "function", "function": {"name": "tide", "description": text()}}]
    makers = {
        "text": lambda: {"text": text()},
        "completion": lambda: {"prompt": text(), "completion": text()},
        "messages": lambda: {"messages": said("system", "user", "assistant")},
        "calls": lambda: {"messages": [*said("user"), calling(), *said("tool", "assistant")], "tools": tools},
        "sharegpt": lambda: {"conversations": said("human", "gpt", keys=("from", "value")), "system": text()},
        "alpaca": lambda: {"instruction": text(), "input": text(), "output": text(), "history": [[text(), text()]]},
        "preferred text": lambda: {"prompt": text(), "chosen": text(), "rejected": text()},
        "preferred chat": lambda: {"prompt": said("user"), "chosen": said("assistant"), "rejected": said("assistant")},
        "task": lambda: {"question": text(), "system": text()},
        "labelled": lambda: {"text": text(), "text_pair": text(), "label": random.choice([0, 1, 12])},
        "pairs": lambda: {"anchor": text(), "positive": text(), "negative": [text(), text()]},
    }
    return [makers[layout]() for _ in range(random.randint(1, 3))]


_READERS = {
    **dict.fromkeys(["text", "completion", "messages", "calls", "sharegpt", "alpaca"], read_dataset),
    **dict.fromkeys(["preferred text", "preferred chat"], read_preferences),
    "task": read_tasks,
    "labelled": read_labelled,
    "pairs": read_pairs,
}


@cache
def text_reader():
    model = chat_model(TEMPLATE)
    return TextReader(model._checkpoint, model.tokenizer, 64, None)


def read(layout, given, columns=None):
    source = DataSource(given, columns)
    if _READERS[layout] not in (read_labelled, read_pairs):
        return _READERS[layout](source, chat_model(TEMPLATE)._prompts, None)
    text_task(source)
    return _READERS[layout](source, text_reader(), None)


def examples_of(data):
    """A task's record is as it was given, so only its prompt counts."""
    return [each.prompt.ids if isinstance(each, Task) else data.examples.store.digest(each) for each in data.examples]


def as_json(records, random):
    write = partial(json.dumps, ensure_ascii=random.random() < 0.5)
    lines = random.choice(["\n", "\n\n", " \n"]).join(map(write, records))
    formatted = random.choice(["\n", ",\n"]).join(write(record, indent=2) for record in records)
    text = random.choice([lines, formatted, write(records), write(records, indent=random.choice([1, "\t"]))])
    return random.choice(["", "\n", " "]) + text + random.choice(["", "\n"]), random.choice([".jsonl", ".json", ".txt"])


def as_table(records, random):
    separator, nested = random.choice(",;\t|"), random.choice([json.dumps, repr])
    rows = [[cell if isinstance(cell, str) else nested(cell) for cell in record.values()] for record in records]
    rows.insert(0, list(records[0]))
    if len(rows[0]) > 1 and random.random() < 0.2:  # as when files are joined
        rows.insert(random.randint(1, len(rows)), rows[0])
    if random.random() < 0.2:
        rows = [[*row, ""] for row in rows]
    if random.random() < 0.2:
        rows.insert(random.randint(0, len(rows)), random.choice([[], [""] * len(rows[0])]))
    text, quoting = io.StringIO(), random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(rows)
    above = random.choice(["", "", f"sep={separator}\n", "Tides of 1887\n\n"])
    return above + text.getvalue(), random.choice([".csv", ".TSV"])


def saved(records, random, folder):
    """In a file of any kind and encoding."""
    if random.random() < 0.15:
        try:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), folder / "data.parquet")
            return folder / "data.parquet"
        except (pyarrow.ArrowException, OverflowError):  # a column must have one type
            pass
    text, suffix = random.choice([as_json, as_table, as_table])(records, random)
    encoding = random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
    (path := folder / f"data{suffix}").write_text(text, encoding, newline=random.choice(["\n", "\r\n", "\r"]))
    return path


def renamed(records, random):
    """Also gives the columns that must then be named."""
    first = next(iter(records[0]))
    names = {key: random.choice([key, key, key.upper(), f"{key.title()} "]) for key in records[0]}
    columns = {first: "Col 1"} if random.random() < 0.2 else {}
    order = random.sample(list(names), len(names))
    return [{(names | columns)[key]: record[key] for key in order} for record in records], columns


@pytest.mark.parametrize("layout", _READERS)
def test_a_respelled_file_gives_the_same_examples(layout, tmp_path):
    random = Random(layout)
    for _ in range(6 * EFFORT):
        records = random_records(layout, random)
        wanted = examples_of(read(layout, records))
        for _ in range(5):
            respelled, columns = renamed(records, random)
            path = saved(respelled, random, tmp_path)
            try:
                data = read(layout, path, columns)
            except el.DataError as error:
                pytest.fail(f"{error}\n{path.read_bytes()}")
            assert examples_of(data) == wanted, (records, path.read_bytes(), data.notes())


@pytest.mark.parametrize("layout", _READERS)
def test_a_record_with_parts_of_others(layout, tmp_path):
    random, refusals, rounds = Random(layout), [], 40 * EFFORT
    extras = {"weight": 0, "reasoning_content": "a", "content": [{"type": "text", "text": "<think>a</think>b"}]}
    extras |= {"from": "function_call", "chat_template_kwargs": {"enable_thinking": False}, "negative_1": "a"}
    grafter = Grafter(extras, *(random_records(other, random)[0] for other in _READERS))
    for _ in range(rounds):
        records = grafter.changed(random_records(layout, random)[:2], random)
        columns = {random.choice(FIELDS): random.choice(FIELDS)} if random.random() < 0.1 else {}
        given, is_table = records, records and all(isinstance(record, dict) for record in records)
        if random.random() < 0.5:
            text, suffix = as_table(records, random) if is_table and random.random() < 0.7 else as_json(records, random)
            content = text.encode(errors="replace")
            (given := tmp_path / f"data{suffix}").write_bytes(content)
            if content and random.random() < 0.3:
                given.write_bytes(damaged(content, random, len(content)))
        with works_or_is_refused((records if given is records else given.read_bytes(), columns), refusals):
            data = read(layout, given, columns)
            assert data.fingerprint() and data.preview().encode() and "".join(data.notes()).encode()
    assert 0 < len(refusals) < rounds
    assert all(refusal.startswith((str(tmp_path), "data", "--column")) for refusal in refusals)
    assert all(len(refusal) < 2000 for refusal in refusals)
