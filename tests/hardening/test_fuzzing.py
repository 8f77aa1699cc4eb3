"""Damaged and hostile files. Each either works or is refused with einloom's own error, and soon.

EINLOOM_TEST_FUZZ=20 tries twenty times as many.
"""

import csv
import io
import json
from random import Random

import gguf
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import einloom as el
from benchmarks.gguf_export import export
from einloom._formats.bounded_json import loads
from einloom._formats.json_stream import array_items
from einloom._training.data.examples import read_dataset
from einloom._training.data.labelled_texts import read_labelled
from einloom._training.data.preferences import read_preferences
from einloom._training.data.source import DataSource
from einloom._training.data.tasks import read_tasks
from einloom._training.data.text_pairs import read_pairs
from einloom.models._text_reader import TextReader
from tests.support.chats import TOOL_CHAT, chat_model
from tests.support.checkpoints import random_weights, split_weights, write_checkpoint, write_json
from tests.support.families import FAMILIES, copy_of
from tests.support.fuzzing import EFFORT, changed, damaged, works_or_is_refused
from tests.support.models import tiny_folder, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")


def fuzz_document(path, use, rounds):
    original, random, refusals = json.loads(path.read_text()), Random(path.name), []
    use()
    for _ in range(rounds * EFFORT):
        document, case = changed(original, random)
        write_json(path, document)
        with works_or_is_refused(case, refusals):
            use()
    write_json(path, original)
    assert refusals


def run(source, **options):
    model = el.models.load(source, **options)
    dict(model.config)
    if hasattr(model, "generate"):
        return model.generate([{"role": "user", "content": "a"}] if model._prompts.chat_template else "a b", 2)
    return model.embed("a b") if hasattr(model, "embed") else model.classify(Image.new("RGB", (9, 9)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config(family, tmp_path):
    folder = copy_of(family, tmp_path)
    fuzz_document(folder / "config.json", lambda: run(folder), 120)
    fuzz_document(folder / "config.json", lambda: el.parallel.Plan.for_model(folder, 2), 120)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"])
def test_another_document(name, tmp_path):
    split_weights(write_checkpoint(tmp_path), random_weights())
    fuzz_document(tmp_path / name, lambda: run(tmp_path), 150)


def test_a_preprocessor(tmp_path):
    path = copy_of("vit", tmp_path) / "preprocessor_config.json"
    steps = {"do_resize": True, "resample": 2, "rescale_factor": 0.004, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(path, steps | {"size": {"height": 24, "width": 24}})
    fuzz_document(path, lambda: run(tmp_path), 100)


def test_an_adapter(tmp_path):
    model = tiny_model()._with_new_adapter(2, 4, ["q_proj"], seed=0)
    model._adapter.save(tmp_path, model._params)
    path = tmp_path / "adapter_config.json"
    write_json(path, json.loads(path.read_text()) | {"rank_pattern": {"q_proj": 2}, "layers_to_transform": [0, 1]})
    fuzz_document(path, lambda: run(tiny_folder(), adapter=tmp_path), 100)
    write_json(path, json.loads(path.read_text()) | {"target_modules": "(.*)*(.*)*(.*)*!"})
    with pytest.raises(el.CheckpointError, match=r"target_modules.*over 3 s"):
        el.models.load(tiny_folder(), adapter=tmp_path)


def test_a_saved_tree(tmp_path):
    path, random, refusals = tmp_path / "tree", Random(0), []
    el.save(path, {"a": [el.ones((2, 3), names=("m", "n")), (1, None)], 2: np.arange(3)})
    whole = path.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + length])
    for _ in range(1000 * EFFORT):
        tree = json.dumps(changed(json.loads(header["__metadata__"]["einloom"]), random)[0])
        text = json.dumps(random.choice([changed(header, random)[0], header | {"__metadata__": {"einloom": tree}}]))
        rewritten = len(text).to_bytes(8, "little") + text.encode() + whole[8 + length :]
        for content in (rewritten, damaged(whole, random, length)):
            path.write_bytes(content)
            with works_or_is_refused(content, refusals):
                el.load(path)
    assert 1000 * EFFORT < len(refusals) < 2000 * EFFORT


def test_a_gguf_file(tmp_path):
    path, random, refusals = export(tiny_folder(), tmp_path / "whole.gguf", "Q4_0"), Random(0), []
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for number in range(1500 * EFFORT):
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged(whole, random, random.choice([600, header])))
        with works_or_is_refused(number, refusals):
            run(path)
        path.unlink()
    assert 750 * EFFORT < len(refusals) < 1500 * EFFORT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_training_records(tmp_path, encoding):
    records = [{"text": "a"}, {"prompt": "b", "completion": "c"}, {"messages": [{"role": "user", "content": "d"}]}]
    path, random, refusals = tmp_path / "data.jsonl", Random(0), []
    for _ in range(1000 * EFFORT):
        odd = changed(records, random)[0]
        content = random.choice([json.dumps(odd, indent=1), "\n".join(map(json.dumps, odd))]).encode(encoding)
        path.write_bytes(random.choice([content, damaged(content, random, len(content))]))
        with works_or_is_refused(path.read_bytes(), refusals):
            read_dataset(DataSource(path), tiny_model()._prompts, None)
    assert refusals and all(refusal.startswith(str(path)) for refusal in refusals)


_ASKED, _SAID = {"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}
_CALLED = {"from": "function_call", "value": '{"name": "c", "arguments": {}}'}
_LAYOUTS = {
    "sharegpt": (read_dataset, {"conversations": [_ASKED, _CALLED, _SAID], "system": "d", "tools": '[{"name": "c"}]'}),
    "alpaca": (read_dataset, {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}),
    "preference": (read_preferences, {"prompt": "a", "chosen": [_ASKED, _SAID], "rejected": [_ASKED, {**_SAID}]}),
    "task": (read_tasks, {"prompt": [_ASKED], "system": "b", "answer": 1}),
    "labelled": (read_labelled, {"text": "a", "text_pair": "b", "label": 1}),
    "pair": (read_pairs, {"anchor": "a", "positive": "b", "negative": ["c"]}),
}


@pytest.mark.parametrize("layout", _LAYOUTS)
def test_other_layouts_in_memory_and_in_tables(tmp_path, layout):
    (read, record), model = _LAYOUTS[layout], chat_model(TOOL_CHAT)
    is_for_encoder = read in (read_labelled, read_pairs)
    encoder = TextReader(model._checkpoint, model.tokenizer, 64, None) if is_for_encoder else model._prompts
    path, random, refusals, rounds = tmp_path / "data.csv", Random(0), [], 100 * EFFORT
    for _ in range(rounds):
        odd, text = changed(record, random)[0], io.StringIO()
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in odd.values()]
        csv.writer(text, delimiter=random.choice(",;\t|")).writerows([odd, cells, cells])
        content = text.getvalue().encode(errors="replace")
        path.write_bytes(random.choice([content, damaged(content, random, len(content))]))
        for given in ([odd], path):
            with works_or_is_refused((odd, path.read_bytes()), refusals):
                data = read(DataSource(given), encoder, None)
                assert data.fingerprint() and data.preview() and data.notes()
    assert 0 < len(refusals) < 2 * rounds and all(refusal.startswith((str(path), "data")) for refusal in refusals)


def test_a_parquet_file(tmp_path):
    path, random, refusals = tmp_path / "data.parquet", Random(0), []
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"conversations": [_ASKED, _SAID]}] * 3), path)
    whole = path.read_bytes()
    for _ in range(300 * EFFORT):
        path.write_bytes(damaged(whole, random, len(whole)))
        with works_or_is_refused(path.read_bytes(), refusals):
            read_dataset(DataSource(path), chat_model()._prompts, None)
    assert refusals and all(str(path) in refusal for refusal in refusals)


def test_an_array_in_pieces_is_read_as_the_library_reads_it_whole():
    random, whole = Random(0), json.dumps([{"a": ['"]\\', -1.5e3, {}]}, "b,", 12, None, [[]], True], indent=1).encode()
    for _ in range(2000 * EFFORT):
        text, size = "[" + damaged(whole[1:], random, len(whole) - 1).decode("latin-1"), random.randint(1, 30)
        pieces = (text[start : start + size] for start in range(0, len(text), size))
        try:
            expected = json.loads(text)
        except ValueError:
            with pytest.raises(el.DataError):
                list(array_items(pieces, "a", "b"))
        else:
            assert [item for _, item in array_items(pieces, "a", "b")] == expected


def test_the_nesting_of_json_is_measured_exactly():
    random = Random(0)
    for _ in range(500 * EFFORT):
        value, depth = "", random.randint(1, 8)
        for _ in range(depth):
            noise = "".join(random.choices('[]{}"\\é', k=5))
            value = random.choice([[noise, value], {noise: value}])
        text = json.dumps(value, ensure_ascii=False)
        assert loads(text, depth) == value
        with pytest.raises(ValueError, match="nested"):
            loads(text, depth - 1)
