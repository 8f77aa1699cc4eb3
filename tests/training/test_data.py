import json
import tracemalloc

import pytest

import einloom as el
from einloom._formats import text_file
from einloom._training.data.examples import read_dataset
from einloom._training.data.labelled import IGNORED
from einloom._training.data.source import DataSource
from tests.support.checkpoints import TEMPLATE, write_checkpoint
from tests.support.models import smol_model, tiny_model
from tests.support.tokenizers import sentence_piece

CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "Tschüß\u2028"},
]
RECORDS = [{"text": "one"}, {"prompt": "two:", "completion": " 2"}, {"messages": CHAT}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "\n".join(LINES) + "\n"
REWRITES = TEMPLATE.replace(
    "message.content", "(message.content if loop.last or message.role != 'assistant' else message.content[:1])"
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl", model=None, max_length=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(DataSource(path), (model or tiny_model())._prompts, max_length)

    return read


def targets(data, model=None):
    return [(model or tiny_model()).tokenizer.decode(e.labels[e.labels != IGNORED]) for e in data.examples]


def test_what_each_kind_of_record_teaches(read):
    assert targets(read(CLEAN)) == ["ne</s>", " 2</s>", "Hello</s>Tschüß\u2028</s>"]


def test_a_real_template_teaches_the_answer_and_its_end_after_the_prompt_that_generate_uses(read):
    model = smol_model()
    data = read(LINES[2], model=model)
    assert targets(data, model) == ["Hello<|im_end|>Tschüß\u2028<|im_end|>"]
    prompt = model.encode_prompt(CHAT[:4])
    assert data.examples[0].ids[: len(prompt)].tolist() == prompt


def test_a_prompt_of_messages_is_only_context(read):
    assert targets(read(json.dumps({"prompt": CHAT[:4], "completion": CHAT[4:]}))) == ["Tschüß\u2028</s>"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_answer(read, tmp_path):
    data = read(LINES[2], model=el.models.load(write_checkpoint(tmp_path / "model", template=REWRITES)))
    assert targets(data) == ["Hello</s>", "Tschüß\u2028</s>"]


def test_a_token_never_straddles_the_prompt_and_the_completion(read):
    (example,) = read(json.dumps({"prompt": "in ", "completion": "the end"})).examples
    assert example.ids[example.labels == IGNORED].tolist() == tiny_model().tokenizer.encode("in ")


def test_there_is_one_bos_and_no_invented_space(read, tmp_path):
    model = el.models.load(write_checkpoint(tmp_path / "model", tokenizer=sentence_piece))
    data = read(json.dumps({"prompt": "a c", "completion": "at"}), model=model)
    assert model.tokenizer.decode(data.examples[0].ids) == "<s> a cat</s>"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n \r\n"),
        CLEAN.replace("\n", "\r").rstrip("\r"),
        "".join(f"\ufeff{line}\n" for line in LINES),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        json.dumps(RECORDS, indent=2),
        CLEAN.replace('"role": "user"', '"Role": "USER"').replace('"text"', '"messages": null, "id": 3, "Text"'),
    ],
    ids=["windows", "old mac", "joined", "utf-16", "utf-16-be", "utf-32", "array", "letter case"],
)
@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_files_as_people_save_them(read, content, name):
    assert read(content, name).fingerprint() == read(CLEAN).fingerprint()


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_is_read_in_pieces_wherever_they_end(read, monkeypatch, indent):
    expected = read(CLEAN).fingerprint()
    monkeypatch.setattr(text_file, "_PIECE", 5)
    array = json.dumps(RECORDS, indent=indent, ensure_ascii=False).replace("\n", "\r\n")
    for content in (CLEAN, CLEAN.encode("utf-16"), "\ufeff \n" + array):
        assert read(content, "data.txt").fingerprint() == expected
    with pytest.raises(el.DataError, match=r"data\.jsonl:4: .*UTF-8"):
        read(CLEAN.encode() + b'{"text": "caf\xe9"}')


def test_records_that_a_formatter_has_spread_over_lines(read):
    spread = "\n".join(json.dumps(record, indent=2) for record in RECORDS)
    assert read(spread).fingerprint() == read(CLEAN).fingerprint()
    with pytest.raises(el.DataError, match=r"data\.jsonl:6: not valid JSON .*starts on line 4"):
        read(spread.replace('"two:",', '"two:"'))


def test_the_fingerprint_is_that_which_stored_checkpoints_have(read):
    assert read(CLEAN).fingerprint() == "2903fe32328153d4a2dc6feb44db99611279d00f6e862a73ab809b1483b83975"


def test_plain_text_has_each_token_predicted_once(read):
    text = "[1] A loom weaves.\n\n{Warp} and weft.\n" * 3
    data = read(text.replace("\n", "\r\n"), "book.txt", max_length=16)
    assert "".join(targets(data)) == text[1:] + "</s>" and (data.truncated, data.skipped) == (0, 0)


def test_records_are_cut_or_skipped_and_counted(read):
    data = read(CLEAN + '{"text": " "}\n{"messages": []}\n', max_length=5)
    assert (targets(data), data.truncated, data.skipped) == (["ne</s>", " "], 1, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'"a"', "JSON object"),
        (b'{"question": "a"}', "question"),
        (b'{"prompt": "a"}', "completion"),
        (b'{"text": 3}', "must be a string"),
        (b'{"text": "a", "TEXT": "b"}', "letter case"),
        (b'{"text": "\\ud800"}', "Unicode"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "\0"}', "NUL"),
        (b'{"messages": "a"}', "list of messages"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "narrator"),
        (b'{"messages": [{"role": "user"}]}', "content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_record_is_named_by_file_and_line(read, line, cause):
    with pytest.raises(el.DataError, match=rf"data\.jsonl:5: .*{cause}"):
        read(CLEAN.encode() + b"\n" + line)


def test_a_broken_item_of_an_array_is_named_by_its_line(read):
    with pytest.raises(el.DataError, match=r"data\.json:5: "):
        read('\n[{"text":\n "a"} ,\n {"text": "b"},\n {"txt": "c"}]', "data.json")


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [("\n", "a.jsonl", "no records"), ("", "a.txt", "nothing to predict"), ("text\n", "a.csv", "no records")],
)
def test_a_file_without_anything_to_learn_is_refused(read, content, name, cause):
    with pytest.raises(el.DataError, match=cause):
        read(content, name)


def test_a_preview_marks_what_is_learnt_and_no_text_can_forge_a_mark(read):
    record = {"prompt": "a\n  LEARNT  'b'\u2028\x1b[2J\u202e", "completion": " c\nd"}
    assert read(json.dumps(record) + "\n" + CLEAN).preview(1).split("\n") == [
        "example 1 of 4",
        r"  given   'a\n'",
        "  given   \"  LEARNT  'b'\\u2028\"",
        r"  given   '\x1b[2J\u202e'",
        r"  LEARNT  ' c\n'",
        r"  LEARNT  'd</s>'",
    ]


def test_a_split_keeps_the_examples_of_a_record_together(read, tmp_path):
    model = el.models.load(write_checkpoint(tmp_path / "model", template=REWRITES))
    chats = [[{**message, "content": f"is {number}"} for message in CHAT[1:]] for number in range(10)]
    data = read("\n".join(json.dumps({"messages": chat}) for chat in chats), model=model)
    train, held_out = map(targets, data.split(0.3, seed=1))
    assert (len(train), len(held_out)) == (14, 6) and not {*train} & {*held_out}
    assert sorted(train + held_out) == targets(data) and train == sorted(train)
    assert held_out == targets(data.split(0.3, seed=1)[1]) != targets(data.split(0.3, seed=2)[1])
    assert sum(part.targets for part in data.split(0.3, seed=1)) == data.targets


def test_a_split_leaves_a_record_on_each_side(read):
    assert [len(part.examples) for share in (0.01, 0.99) for part in read(CLEAN).split(share, 0)] == [2, 1, 1, 2]
    assert len(read("warp and weft " * 20, "book.txt", max_length=8).split(0.5, 0)[1].examples) > 5
    with pytest.raises(el.DataError, match="at least two records"):
        read(LINES[0]).split(0.5, 0)
    for share in (0, 1, 10, float("nan"), "0.1"):
        with pytest.raises(el.Error, match="between 0 and 1"):
            read(CLEAN).split(share, 0)


@pytest.mark.parametrize("name", ["data.jsonl", "array.json", "table.csv"])
def test_memory_goes_by_the_tokens_and_not_by_the_file(tmp_path, name):
    record, count, path = {"text": "warp and weft " * 10, "notes": "x" * 10_000}, 1000, tmp_path / name
    contents = {
        "data.jsonl": f"{json.dumps(record)}\n" * count,
        "array.json": json.dumps([record] * count),
        "table.csv": "text,notes\n" + f"{','.join(record.values())}\n" * count,
    }
    path.write_text(contents[name])
    prompts = tiny_model()._prompts
    read_dataset(DataSource([record]), prompts, None)
    tracemalloc.start()
    try:
        data = read_dataset(DataSource(path), prompts, None)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 5 * data.targets and peak < path.stat().st_size / 3
