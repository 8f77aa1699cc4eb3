"""Reading preferences, prompts for rewards, and an encoder's texts."""

import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.labelled import IGNORED
from einloom._training.data.labelled_texts import read_labelled
from einloom._training.data.preferences import read_preferences
from einloom._training.data.source import DataSource
from einloom._training.data.tasks import read_tasks
from einloom._training.data.text_pairs import read_pairs
from einloom._training.data.texts import text_task
from tests.support.chats import ASK, REPLY, TOOL_CHAT, TOOLS, chat_model
from tests.support.checkpoints import MINILM

SYSTEM, WRONG = {"role": "system", "content": "Be brief."}, REPLY | {"content": "High."}


def read(reader, given, max_length=None, **columns):
    is_for_encoder = reader in (read_labelled, read_pairs)
    return reader(
        DataSource(given, columns), encoder() if is_for_encoder else chat_model(TOOL_CHAT)._prompts, max_length
    )


@cache
def encoder():
    return el.models.load(MINILM)._embedding_reader


def as_lists(examples):
    return [(example.ids.tolist(), example.labels.tolist()) for example in examples]


def parts(example):
    decode, is_learnt = chat_model().tokenizer.decode, example.labels != IGNORED
    return decode(example.ids[~is_learnt]), decode(example.ids[is_learnt])


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": [ASK], "chosen": [REPLY], "rejected": [WRONG]}, [ASK]),
        ({"prompt": [ASK], "chosen": "Low.", "rejected": "High."}, [ASK]),
        ({"prompt": "Tide?", "chosen": [REPLY], "rejected": [WRONG]}, [ASK]),
        ({"chosen": [ASK, REPLY, ASK, REPLY], "rejected": [ASK, REPLY, ASK, WRONG]}, [ASK, REPLY, ASK]),
        ({"prompt": "Tide?", "chosen": [SYSTEM, ASK, REPLY], "rejected": [SYSTEM, ASK, WRONG]}, [SYSTEM, ASK]),
        ({"prompt": [SYSTEM, ASK], "chosen": [ASK, REPLY], "rejected": [ASK, WRONG]}, [SYSTEM, ASK]),
        ({"system": "Be brief.", "question": "Tide?", "chosen": "Low.", "rejected": "High."}, [SYSTEM, ASK]),
        ({"system": None, "prompt": "Tide?", "chosen": "Low.", "rejected": "High."}, [ASK]),
        ({"instruction": "Tide?", "input": "", "chosen": "Low.", "rejected": "High."}, [ASK]),
        (
            {
                "conversations": [{"from": "human", "value": "Tide?"}],
                "chosen": {"from": "gpt", "value": "Low."},
                "rejected": {"from": "gpt", "value": "High."},
            },
            [ASK],
        ),
    ],
)
def test_each_side_of_a_preference_is_what_supervised_training_would_learn(record, prompt):
    data = read(read_preferences, [record])
    supervised = read(read_dataset, [{"prompt": prompt, "completion": [answer]} for answer in (REPLY, WRONG)])
    assert as_lists(data.examples[0]) == as_lists(supervised.examples) and not data.remarks


@pytest.mark.parametrize(
    ("record", "prompt", "answers"),
    [
        ({"prompt": "Tide: ", "chosen": "low", "rejected": ""}, "Tide: ", ["low", ""]),
        ({"chosen": "Tide: low", "rejected": "Tide: high"}, "Tide:", [" low", " high"]),
        ({"chosen": "Tide: low", "rejected": "Tide: low, I think"}, "Tide: low", ["", ", I think"]),
    ],
)
def test_preferences_in_plain_text(record, prompt, answers):
    (pair,) = read(read_preferences, [record]).examples
    assert [parts(side) for side in pair] == [(prompt, answer + "<end>") for answer in answers]


def test_a_table_that_excel_saved_as_text(tmp_path):
    (tmp_path / "a.txt").write_text("prompt\tchosen\trejected\r\na\tb\tc\r\n", encoding="utf-16")
    (pair,) = read(read_preferences, tmp_path / "a.txt").examples
    assert [parts(side) for side in pair] == [("a", "b<end>"), ("a", "c<end>")]
    assert "read as plain text" in read(read_dataset, tmp_path / "a.txt").remarks[0]


def test_preferences_are_cut_skipped_and_shown():
    records = [{"prompt": prompt, "chosen": "1234", "rejected": "5"} for prompt in ("6789" * 3, "678")]
    data = read(read_preferences, [*records, {"prompt": "Total", "chosen": "", "rejected": ""}], max_length=6)
    assert (data.truncated, data.skipped, data.targets) == (1, 2, 5)
    assert data.preview().split("\n")[1:] == ["  given     '678'", "  CHOSEN    '123'", "  REJECTED  '5<end>'"]
    assert "teaches nothing" in read(read_preferences, [{"chosen": [ASK, REPLY], "rejected": [ASK, REPLY]}]).remarks[0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"query": "Tide?", "chosen": "Low.", "rejected": "High."}, "--column question=query for a chat"),
        ({"chosen": [REPLY], "rejected": [WRONG]}, "first messages that the last two share"),
        ({"prompt": [ASK], "chosen": [REPLY], "rejected": []}, '"rejected" has no assistant'),
        ({"messages": [ASK, REPLY]}, "--method sft"),
    ],
)
def test_what_is_no_preference(record, cause):
    with pytest.raises(el.DataError, match=cause):
        read(read_preferences, [record])


def test_a_task_has_the_prompt_that_generate_uses_and_the_record_as_given():
    records = [{"Prompt": "Tide?", "Answer": [1, None]}, {"prompt": (ASK,), "tools": TOOLS, "port": np.int64(3)}]
    records += [{"question": "Tide?", "system": "Be brief."}, {"messages": [ASK, REPLY]}]
    data, encode = read(read_tasks, iter([*records, "Wind?"])), chat_model(TOOL_CHAT)._prompts.encode
    prompts = [encode("Tide?"), encode([ASK], TOOLS), encode([SYSTEM, ASK]), encode([ASK]), encode("Wind?")]
    assert [task.prompt for task in data.examples] == prompts
    assert [task.record for task in data.examples] == [*records, {"prompt": "Wind?"}]
    assert type(data.examples[1].record["port"]) is np.int64 and data.examples[1].place == "data[1]"
    assert len(data.remarks) == 1 and "last answer is left out" in data.remarks[0]


def test_a_long_prompt_is_skipped_and_not_cut():
    context = chat_model()._prompts.context_length
    records = ["1" * length for length in (5, 6, context, context + 1)]
    assert (read(read_tasks, records, 5).skipped, read(read_tasks, records, context).skipped) == (3, 2)
    with pytest.raises(el.DataError, match="no prompt of at most 4 tokens"):
        read(read_tasks, records, 4)


def test_the_fingerprint_of_tasks_covers_the_record():
    values = [1, 1.0, "1", [1], {1}, np.zeros(2000), np.eye(1, 2000, 1000)[0], 10**5000]
    assert len({read(read_tasks, [{"prompt": "a", "b": value}]).fingerprint() for value in values}) == len(values)


def test_a_record_has_the_same_content_in_another_process():
    script = """
import dataclasses, datetime
from einloom._training.data.contents import content_of
class Judge: ...
judge = Judge()
judge.words, judge.itself = set("abcdefg"), judge
Case = dataclasses.make_dataclass("Case", ["words"])
print(content_of([judge, Case(judge.words), lambda: 1, datetime.date(2000, 1, 1), dict.fromkeys(judge.words)]))"""
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=env) for env in environments)
    assert first == second and b"2000" in first


def labels(given, **columns):
    return [example.label for example in read(read_labelled, given, **columns).examples]


def test_labels_are_the_same_in_json_and_in_a_table(tmp_path):
    values, expected = [1, 1.0, np.int64(1), -2, True, " low ", "007"], ["1", "1", "1", "-2", "true", "low", "007"]
    assert labels([{"text": "a", "label": value} for value in values]) == expected
    (tmp_path / "a.csv").write_text("Text;Label\na;1\na;1.0\na;1,00\na;-2E+00\na;TRUE\na; low\na;007\n;\n ;3")
    assert labels(tmp_path / "a.csv") == expected


def test_the_names_of_classes_are_read_from_parquet(tmp_path):
    features = {"kind": {"_type": "ClassLabel", "names": ["low", "high"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a", "b"], "kind": [1, 0]}, metadata=metadata), tmp_path / "a.parquet"
    )
    assert labels(tmp_path / "a.parquet", label="kind") == ["high", "low"]


@pytest.mark.parametrize(
    ("label", "cause"),
    [(0.5, "fraction 0.5"), (["a", "b"], "the list"), ("", "empty"), ("LOW", r'letter case .* "low" of .*(\[0\]|:2)')],
)
def test_what_is_no_label(tmp_path, label, cause):
    (tmp_path / "a.csv").write_text(f"text;label\na;low\nb;{label}")
    for given in ([{"text": "a", "label": "low"}, {"text": "b", "label": label}], tmp_path / "a.csv"):
        with pytest.raises(el.DataError, match=cause):
            labels(given)


@pytest.mark.parametrize("texts", [["the tide is low today"], ["the tide is low today", "so wait"], ["low"]])
def test_a_text_is_cut_as_the_tokenizer_would_cut_it(texts):
    backend = type(encoder()._tokenizer._backend).from_str(encoder()._tokenizer._backend.to_str())
    backend.enable_truncation(6)
    expected = backend.encode(*texts)
    data = read(read_labelled, [dict(zip(("text", "text_pair"), texts), label="a")], max_length=6)
    types = expected.type_ids if len(texts) == 2 else None
    assert data.examples[0].text == (expected.ids, texts != ["low"], types) and data.truncated == (texts != ["low"])
    assert encoder().max_length == 256


def test_pairs_with_any_number_of_negatives():
    pair, reader = {"anchor": "tide", "positive": "low"}, encoder()
    extras = [{}, {"negative": ""}, {"negative": "a"}, {"negative": ["a", "b"]}, {"negative_1": "a", "negative_2": "b"}]
    data = read(read_pairs, [pair | extra for extra in extras] + [pair | {"positive": " "}])
    expected = [(reader("tide"), reader("low"), tuple(map(reader, texts))) for texts in ("", "", "a", "ab", "ab")]
    assert list(data.examples) == expected
    assert data.notes() == ["data: 5 pairs with 5 negatives; 1 record skipped, with an empty text."]


def test_the_first_record_says_what_an_encoder_learns():
    source = DataSource(iter([{"anchor": "a", "positive": "b"}]))
    assert text_task(source) == "embeddings" and len(read_pairs(source, encoder(), None).examples) == 1
    both = [{"anchor": "a", "positive": "b", "text": "c", "label": 1}]
    assert text_task(DataSource(both, {"label": "label"})) == "classifier"
    with pytest.raises(el.DataError, match="a classifier or embeddings"):
        text_task(DataSource(both))
    with pytest.raises(el.DataError, match="--column text=Review --column label=Sentiment for a classifier"):
        text_task(DataSource([{"Review": "a", "Sentiment": "b"}]))
