"""Records from the `datasets` library and pandas, and preferences as TRL splits them."""

import datasets
import pandas
import pytest
from transformers import AutoTokenizer
from trl import extract_prompt

import einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.labelled import IGNORED
from einloom._training.data.labelled_texts import read_labelled
from einloom._training.data.preferences import read_preferences
from einloom._training.data.source import DataSource
from einloom._training.data.texts import text_task
from einloom.models._text_reader import TextReader
from tests.support.chats import ASK, REPLY, TOOL_CHAT, chat_model
from tests.support.checkpoints import SMOL
from tests.support.models import smol_model


def fingerprint(given):
    return read_dataset(DataSource(given), chat_model(TOOL_CHAT)._prompts, None).fingerprint()


def calling(arguments):
    call = {"function": {"name": "almanac", "arguments": arguments}}
    return {"messages": [ASK, {"role": "assistant", "tool_calls": [call]}]}


def test_data_sets_and_frames_give_the_tokens_of_their_records(tmp_path):
    records = [calling({"port": "Oban"}), calling({"day": 3}), {"messages": [ASK, REPLY]}]
    stored = datasets.Dataset.from_list(records)
    stored.to_parquet(tmp_path / "a.parquet")
    for given in (stored, stored.to_iterable_dataset(), tmp_path / "a.parquet", pandas.DataFrame(records)):
        assert fingerprint(given) == fingerprint(records)
    with pytest.raises(el.DataError, match=r'"train", "test"; give one of them, as in data\["train"\]'):
        fingerprint(datasets.DatasetDict(train=stored, test=stored))


def test_a_column_of_json_keeps_its_nulls(tmp_path):
    records = [calling({"port": None}), calling({"day": 3})]
    stored = datasets.Dataset.from_list(records, datasets.Features(messages=datasets.List(datasets.Json())))
    stored.to_parquet(tmp_path / "a.parquet")
    assert fingerprint(stored) == fingerprint(tmp_path / "a.parquet") == fingerprint(records)


def test_a_table_that_pandas_wrote(tmp_path):
    records = [{"messages": [ASK, REPLY | {"content": 'It\'s "low",\nI think.'}]}, {"text": "High."}]
    pandas.DataFrame(records).to_csv(tmp_path / "a.csv")
    assert fingerprint(tmp_path / "a.csv") == fingerprint(pandas.DataFrame(records)) == fingerprint(records)


def test_classes_have_their_names(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["low", "high"]))
    stored = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    stored.to_parquet(tmp_path / "a.parquet")
    reader = TextReader(chat_model()._checkpoint, chat_model().tokenizer, 64, None)
    for given in (stored, stored.with_format("numpy"), stored.to_iterable_dataset(), tmp_path / "a.parquet"):
        source = DataSource(given)
        assert text_task(source) == "classifier"
        assert [example.label for example in read_labelled(source, reader, None).examples] == ["high", "low"]


@pytest.mark.parametrize("endings", [(" low.", " high."), (" lower.", " lowest."), ("\n\nLow.", "\nHigh.")])
def test_a_prompt_that_two_texts_share_ends_where_trl_ends_it(endings):
    texts = ["\n\nHuman: Tide?\n\nAssistant: It is" + ending for ending in endings]
    record, tokenizer = dict(zip(("chosen", "rejected"), texts)), AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.encode(extract_prompt(record)["prompt"])
    wholes = [tokenizer.encode(text + tokenizer.eos_token) for text in texts]
    length = max(n for n in range(len(prompt) + 1) if all(whole[:n] == prompt[:n] for whole in wholes))
    (pair,) = read_preferences(DataSource([record]), smol_model()._prompts, None).examples
    assert [side.ids.tolist() for side in pair] == wholes
    assert [side.labels.tolist() for side in pair] == [[IGNORED] * length + whole[length:] for whole in wholes]
