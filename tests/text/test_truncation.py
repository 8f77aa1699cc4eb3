"""Cutting first gives the ids that tokenising the whole text and cutting those would."""

import os
import random

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

import einloom as el
from einloom._text import truncation
from einloom._text.tokenizer import Tokenizer
from einloom._text.truncation import LONGEST_WINDOW, CutText, Truncator
from tests.text.tokenizer_kinds import KINDS

LIMIT = 12
SIDES = ["start", "end"]
PARTS = [
    *(
        "the ",
        "The cat's ",
        "a",
        "he",
        " ",
        "\n",
        " \t",
        "\0",
        "\0 ",
        "\u0301",
        "e\u0301",
        "\u0316",
        "é",
        "\u1100\u1161",
    ),
    *("你好", "好", "。", "=", ".", "'s", "1", "🙂", "[MASK]", "[MA", "SK]", "<s>", "<third>", "<ne", "w>", "new york"),
]
ADDED = [
    [],
    [AddedToken("==", normalized=False), AddedToken("<new>", lstrip=True, rstrip=True), AddedToken("new york")],
    [AddedToken("  ", normalized=False), AddedToken("aaa"), AddedToken("好好", single_word=True)],
]


def xlm_roberta():
    backend = KINDS["unigram"]()
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return backend


def collapsing():
    backend = KINDS["unigram"]()
    steps = [normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def uncased():
    backend = KINDS["word_piece"]()
    backend.normalizer, backend.model.max_input_chars_per_word = normalizers.BertNormalizer(), 10
    return backend


BACKENDS = KINDS | {make.__name__: make for make in (xlm_roberta, collapsing, uncased)}


def truncator_of(backend, keeps, lowers_case=False):
    return Truncator(Tokenizer(backend.to_str(), "the test"), LIMIT, keeps, lowers_case)


def cut_after_tokenising(backend, text, keeps):
    backend.no_padding()
    whole = backend.encode(text, add_special_tokens=False)
    room = LIMIT - backend.num_special_tokens_to_add(False)
    was_cut = len(whole) > room
    whole.truncate(room, direction="right" if keeps == "start" else "left")
    return CutText(backend.post_process(whole).ids, was_cut)


@pytest.mark.parametrize("keeps", SIDES)
@pytest.mark.parametrize("kind", BACKENDS)
def test_random_texts_through_small_windows(monkeypatch, kind, keeps):
    monkeypatch.setattr(truncation, "_SHORTEST_WINDOW", 8)
    monkeypatch.setattr(truncation, "_CHARACTERS_PER_TOKEN", 1)
    rng = random.Random(kind + keeps)
    for added in ADDED:
        backend = BACKENDS[kind]()
        backend.add_tokens(added)
        truncator = truncator_of(backend, keeps)
        for _ in range(int(os.environ.get("EINLOOM_TEST_TOKENIZERS", "12"))):
            parts = rng.sample(PARTS, rng.choice([2, 4, 12]))
            runs = [rng.choice(parts) * rng.choice([1, 1, 1, 2, 3, rng.randrange(300)]) for _ in range(12)]
            wanted = cut_after_tokenising(backend, "".join(runs), keeps)
            if wanted[0]:  # a text with no tokens at all is refused
                assert truncator("".join(runs)) == wanted, runs


@pytest.mark.parametrize("keeps", SIDES)
@pytest.mark.parametrize(
    ("kind", "run"),
    [
        *(
            ("uncased", run)
            for run in ["the cat ", " ", "\n\u3000\0", "a", "жé", "e\u0301", "\0", "你好", "[MASK]", "."]
        ),
        *(("xlm_roberta", run) for run in ["the cat ", " ", "你好。"]),
        *((kind, "the cat ") for kind in ["byte_level", "sentence_piece"]),
    ],
)
def test_a_huge_text_is_cut_from_a_small_window(monkeypatch, kind, run, keeps):
    backend, lengths = BACKENDS[kind](), []
    truncator = truncator_of(backend, keeps)
    encoding = truncator._encoding
    monkeypatch.setattr(truncator, "_encoding", lambda window: lengths.append(len(window)) or encoding(window))
    got = truncator(f"a cat{run * LONGEST_WINDOW}the end")
    assert got == cut_after_tokenising(backend, f"a cat{run * 1000}the end", keeps)
    assert sum(lengths) < 10_000


@pytest.mark.parametrize("keeps", SIDES)
def test_a_text_whose_tokens_depend_on_all_of_it_is_refused_past_the_limit(keeps):
    counting = KINDS["byte_level"]()
    counting.pre_tokenizer = pre_tokenizers.Split(Regex("a{1,3}"), "isolated")
    for backend in (counting, xlm_roberta()):
        assert truncator_of(backend, keeps)("a" * 20_000) == cut_after_tokenising(backend, "a" * 20_000, keeps)
        with pytest.raises(el.DataError, match="more than 500,000 of the text's 2,000,000 characters"):
            truncator_of(backend, keeps)("a" * 2_000_000)


def test_lower_casing_spares_special_tokens_and_the_models_own_tokenizer():
    backend = KINDS["word_piece"]()
    tokenizer = Tokenizer(backend.to_str(), "the test")
    ids = Truncator(tokenizer, LIMIT, "start", lowers_case=True)("The [MASK] ΟΣ").ids
    assert list(map(backend.id_to_token, ids)) == ["[CLS]", "the", "[MASK]", "ο", "##σ", "[SEP]"]
    assert tokenizer.encode("The", add_special_tokens=False) == [backend.token_to_id("The")]


def test_a_normaliser_that_lowers_case_keeps_its_order():
    backend = KINDS["word_piece"]()
    for steps, wanted in [([], "a"), ([normalizers.Lowercase()], "b")]:
        backend.normalizer = normalizers.Sequence([normalizers.Replace("A", "B"), *steps])
        assert truncator_of(backend, "start", lowers_case=True)("A").ids[1] == backend.token_to_id(wanted)


def test_bad_unicode_is_found_in_the_part_that_is_cut_off():
    with pytest.raises(el.DataError, match="not valid Unicode at character 20000"):
        truncator_of(uncased(), "start")("a " * 10_000 + "\ud800")
