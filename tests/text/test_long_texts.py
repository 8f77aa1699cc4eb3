"""Long texts get the ids that they would get whole, or a refusal, in little memory."""

import json
import random
import subprocess
import sys

import pytest
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

import einloom as el
from einloom._text.tokenizer import Tokenizer
from einloom._text.windows import WINDOW
from tests.support.chats import ASK, chat_model, write_chat_model
from tests.support.models import smol_model
from tests.support.tokenizers import byte_level, sentence_piece, word_piece

WORDS = ["the", " the", " ", "\n\n", "he", "at", "é", "🙂", "中文", "</s>", "1234", "aaaa", ".", "'s"]


def mixed(count, seed=0):
    return "".join(random.Random(seed).choices(WORDS, k=count))


def trained(model, trainer, pre_tokenizer):
    backend = Backend(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator([mixed(200, seed) + "b" + "a" * 64 + "1234567" * 9 for seed in range(20)], trainer)
    return backend


def digits_in_threes():
    split = pre_tokenizers.Split(Regex(r"\d{1,3}|\p{L}+"), "isolated")
    return trained(models.BPE(), trainers.BpeTrainer(vocab_size=200, show_progress=False), split)


def no_words():
    whole = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return trained(models.BPE(), trainers.BpeTrainer(vocab_size=200, show_progress=False), whole)


def smol():
    return smol_model().tokenizer._backend


TEXTS = {
    "mixed": mixed(40_000),
    "one letter": "b" + "a" * 100_000,
    "digits": "x" + "1234567" * 15_000,
    "spaces": "the" + " " * 100_000 + "the",
    "no spaces": "中文🙂" * 30_000,
}


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("make", [byte_level, sentence_piece, word_piece, digits_in_threes, no_words, smol])
def test_the_ids_are_those_of_the_whole(make, text):
    tokenizer = Tokenizer(make().to_str(), "the test")
    assert tokenizer.encode(TEXTS[text]) == tokenizer._backend.encode(TEXTS[text]).ids


@pytest.mark.parametrize(
    ("make", "text"), [(sentence_piece, "mixed"), (word_piece, "spaces"), (no_words, "one letter")]
)
def test_a_text_in_pieces_has_the_same_ids(make, text):
    tokenizer = Tokenizer(make().to_str(), "the test")
    for whole in (TEXTS[text], TEXTS[text][:WINDOW], TEXTS[text][: WINDOW + 1], ""):
        pieces = (whole[start : start + 4096] for start in range(0, len(whole), 4096))
        assert list(tokenizer._ids_of_pieces(pieces)) == tokenizer._backend.encode(whole).ids


def test_a_word_goes_on_past_characters_that_are_erased():
    backend = word_piece()
    backend.normalizer = normalizers.BertNormalizer()
    tokenizer, text = Tokenizer(backend.to_str(), "the test"), "a " * 15_000 + "lo" + "\u200b" * 3000 + "om " * 3000
    assert tokenizer.encode(text) == tokenizer._backend.encode(text).ids


def test_a_word_that_cannot_be_read_in_parts_is_refused():
    with pytest.raises(el.DataError, match="524,288 characters"):
        Tokenizer(word_piece().to_str(), "the test").encode("a" * 2_000_000)


def test_bad_unicode_is_placed_in_the_whole_text():
    with pytest.raises(el.DataError, match="character 70000"):
        chat_model().tokenizer.encode("a" * 70_000 + "\ud800")


def test_a_chat_of_too_many_messages_is_refused():
    with pytest.raises(el.DataError, match="1,000,000 messages"):
        chat_model().encode_prompt([ASK] * 1_000_000)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_huge_texts_take_little_memory(tmp_path):
    script = f"""
import json, pathlib, einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.source import DataSource
folder = pathlib.Path({json.dumps(str(write_chat_model(tmp_path)))})
model, text = el.models.load(folder), "low <end> " * 1_000_000
for prompt in (text, [text, "Hi"], *([{{"role": "user", "content": part}}] for part in (text, [text], text[:900_000]))):
    try:
        model.generate(prompt)
    except el.DataError as error:
        assert "context length" in str(error)
    else:
        raise SystemExit("not refused")
chat = [{{"role": "user", "content": text}}, {{"role": "assistant", "content": "Low."}}]
for record in ({{"text": text}}, {{"prompt": text, "completion": "a"}}, {{"messages": chat}}):
    (folder / "d.jsonl").write_text(json.dumps(record) + '\\n{{"text": "Low."}}')
    read_dataset(DataSource(folder / "d.jsonl"), model._prompts, None)
(folder / "book.txt").write_text(text[:3_000_000])
assert read_dataset(DataSource(folder / "book.txt"), model._prompts, None).targets == 1_800_000
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 300_000
