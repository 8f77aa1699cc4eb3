"""A constraint's methods, on every kind of tokenizer. What must conform is the text that the detokenizer gives."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

import einloom as el
from einloom._engine.grammar import Grammars, matcher
from einloom._engine.options import Options
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer
from einloom._text.tokenizer_files import _closed_up
from tests.support.grammars import CHAT, Walker
from tests.support.tokenizers import BOS, EOS, SPECIAL_TOKENS, byte_level, sentence_piece, word_piece

BOAT = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "masts": {"enum": [1, 2]}},
    "required": ["name", "masts"],
    "additionalProperties": False,
}


def of_pieces(pieces, decoder):
    vocabulary = {piece: index for index, piece in enumerate([*SPECIAL_TOKENS, *pieces])}
    tokenizer = tokenizers.Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def metaspace():
    return of_pieces([*"▁aehnt'.s", "▁a", "▁the", "▁▁", "▁.", "▁'", "▁n", "'t", "a▁t"], decoders.Metaspace())


def with_added_tokens():
    tokenizer = sentence_piece()
    tokenizer.add_tokens(["<think>", "the the", "añ"])
    return tokenizer


KINDS = {
    "byte-level": byte_level,
    "SentencePiece": sentence_piece,
    "added tokens": with_added_tokens,
    "Metaspace": metaspace,
    "clean-up": lambda: Tokenizer(metaspace().to_str(), "a test", _tidied=_closed_up),
}


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("regex", ["the a", " the", "  a", "(?s).{6}", "[a '.nts]{9}", "(a|the)( a| the){0,3}"])
def test_the_text_conforms_after_a_chat_and_after_a_string(kind, regex):
    walker = Walker(KINDS[kind]())
    word = walker.tokenizer._id_of("a")
    for prompt in (CHAT, Prompt([BOS, word], is_chat=False), Prompt([BOS], is_chat=False)):
        for text in walker.texts(25, prompt, regex=regex):
            assert re.fullmatch(regex, text), (prompt, text)


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_a_character_is_put_together_from_bytes(make):
    assert set(Walker(make()).texts(30, regex="[你🧵é\ufffd]x")) == {"你x", "🧵x", "éx", "\ufffdx"}


def test_a_word_may_start_a_chat_answer_but_keeps_its_space_after_a_string():
    walker = Walker(sentence_piece())
    the, a = walker.tokenizer._id_of("▁the"), walker.tokenizer._id_of("a")
    assert walker.allowed(walker.constraint(regex="the"))[the]
    assert not walker.allowed(walker.constraint(regex=" the"))[the]
    assert not walker.allowed(walker.constraint(Prompt([a], False), regex="the"))[the]
    assert walker.constraint(regex="the the").allowed_prefix([the, the, EOS, the]) == 3


def test_word_pieces():
    tokenizer = word_piece()
    tokenizer.decoder = decoders.WordPiece()
    assert set(Walker(tokenizer).texts(20, regex=r"the (loom|ab)\.")) == {"the loom.", "the ab."}


def test_a_tokenizer_that_marks_the_ends_of_words_is_refused():
    walker = Walker(of_pieces(["a", "b", "a</w>", "b</w>"], decoders.BPEDecoder()))
    with pytest.raises(el.DataError, match="depends on its neighbours"):
        walker.constraint(regex="ab")


@pytest.mark.parametrize("vocab_size", [200, 256, 264, 300])
def test_special_and_padding_ids_are_never_text(vocab_size):
    walker = Walker(byte_level(), vocab_size, eos_ids=[EOS, 9999])
    walker.eos_ids.pop()
    allowed = walker.allowed(walker.constraint(regex="(?s).+"))
    assert allowed[3:90].all() and not allowed[:3].any() and not allowed[264:].any()
    for token in (-1, BOS, 264, vocab_size, vocab_size + 97, 2**40):
        assert walker.constraint(regex="(?s).+").allowed_prefix([token]) == 0
    assert not walker.admits("<s>", regex="<s>") and set(walker.texts(3, regex="<s>")) == {"<s>"}


def test_each_eos_is_allowed_only_where_the_answer_conforms():
    dot = byte_level().token_to_id(".")
    walker = Walker(byte_level(), eos_ids=[BOS, EOS, dot])
    constraint = walker.constraint(regex="[a.]{2,3}")
    a = walker.tokenizer._id_of("a")
    for expected in ({a}, {a}, {a, BOS, EOS, dot}):
        assert set(np.flatnonzero(walker.allowed(constraint))) == expected and not constraint.is_complete
        constraint.accept(a)
    assert set(np.flatnonzero(walker.allowed(constraint))) == {BOS, EOS, dot} and constraint.is_complete


def test_without_eos_an_answer_goes_on_while_it_can():
    walker = Walker(byte_level(), eos_ids=[])
    assert {len(text) for text in walker.texts(5, regex="[0-9]{1,4}")} == {4}
    assert all(json.loads(text).keys() == {"name", "masts"} for text in walker.texts(5, schema=BOAT))
    assert set(walker.texts(30, schema={"type": "integer", "minimum": 1, "maximum": 9, "multipleOf": 4})) == {"4", "8"}


def test_a_mask_leaves_the_allowed_logits_as_they_are(walker):
    logits = np.random.default_rng(0).normal(size=walker.vocab_size).astype(np.float32)
    masked = logits.copy()
    walker.constraint(regex="[0-9]*").mask(masked)
    kept = [EOS, *walker.tokenizer.encode("0123456789")]
    assert masked[kept].tolist() == logits[kept].tolist() and np.isneginf(np.delete(masked, kept)).all()


def test_asking_changes_nothing(walker):
    rng = np.random.default_rng(0)
    tokens = walker.walk(walker.constraint(schema=BOAT), rng)
    asked, plain = walker.constraint(schema=BOAT), walker.constraint(schema=BOAT)
    for position, token in enumerate(tokens):
        forced = asked.forced()
        assert asked.allowed_prefix(forced) == len(forced)
        assert asked.allowed_prefix([*tokens[position:], token]) == len(tokens) - position
        assert not asked.conforms("{")
        assert (walker.allowed(asked) == walker.allowed(plain)).all()
        asked.accept(token)
        plain.accept(token)
    assert asked.is_complete and asked.forced() == []


@pytest.mark.parametrize("make", [byte_level, sentence_piece])
def test_a_key_is_drafted_with_its_colon(make):
    walker = Walker(make())
    constraint = walker.constraint(schema=BOAT)
    for token in walker.tokenizer.encode('{"', add_special_tokens=False):
        constraint.accept(token)
    assert walker.tokenizer.decode(constraint.forced()) == 'name":'


def test_drafting_an_endless_text_returns_and_fails_nothing(walker):
    constraint, a = walker.constraint(regex="((a{1000}){1000}){1000}"), walker.tokenizer._id_of("a")
    for _ in range(3):
        assert set(constraint.forced()) <= {a} and np.flatnonzero(walker.allowed(constraint)).tolist() == [a]
        constraint.accept(a)


def test_what_a_stop_string_leaves(walker):
    constraint = walker.constraint(regex="[0-9]{2,}é?")
    assert [constraint.conforms(text) for text in ("", "1", "12", "12é", "12e")] == [False, False, True, True, False]
    assert walker.constraint(regex="a*").conforms("")


def test_a_token_that_is_not_allowed_is_refused(walker):
    with pytest.raises(el.DataError, match="may not come next"):
        walker.constraint(regex="a").accept(EOS)


def test_a_text_that_the_vocabulary_cannot_spell_is_an_error():
    walker = Walker(metaspace())
    with pytest.raises(el.DataError, match="allows no token that the model has"):
        walker.texts(1, regex="az")


def test_a_limit_fails_only_the_answer_that_hits_it(monkeypatch, capfd):
    monkeypatch.setitem(matcher._LIMITS, "max_lexer_states", 200)
    walker = Walker(byte_level())
    regex = "x|[ab]*a[ab]{300}"
    heavy, light = walker.constraint(regex=regex), walker.constraint(regex=regex)
    with pytest.raises(el.DataError, match="the regex is too complex"):
        for token in np.random.default_rng(0).choice(walker.tokenizer.encode("ab"), 300):
            walker.allowed(heavy)
            heavy.accept(token)
    del heavy  # and so its lexer is free to serve again
    light.accept(walker.tokenizer._id_of("x"))
    assert light.is_complete and capfd.readouterr() == ("", "")


def test_a_long_answer_without_masks_does_not_use_up_the_lexers_budget(monkeypatch):
    monkeypatch.setitem(matcher._LIMITS, "step_lexer_fuel", 20_000)
    walker = Walker(byte_level())
    constraint = walker.constraint(regex="[ab]{20000}")
    for token in walker.tokenizer.encode("ab" * 10_000):
        constraint.accept(token)
    assert constraint.is_complete and constraint.conforms("ab" * 10_000)


def test_threads_share_a_models_grammars():
    walker = Walker(sentence_piece())
    regexes = [f"a{{{count % 20 + 1}}}" for count in range(60)]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda regex: walker.texts(1, regex=regex)[0], regexes))
    assert all(map(re.fullmatch, regexes, texts))


def test_what_is_refused_at_once(walker):
    with pytest.raises(el.Error, match="not both"):
        walker.constraint(schema={}, regex="a")
    with pytest.raises(el.CheckpointError, match=r"no tokenizer\.json"):
        Grammars(None, 10).constraint(CHAT, Options(regex="a"), [])


def test_a_free_answer_does_not_import_llguidance():
    program = (
        "import sys; from einloom._engine.grammar.grammars import Grammars, Options, Prompt\n"
        "print(Grammars(None, 9).constraint(Prompt([1], True), Options(), [2]), 'llguidance' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["None", "False"]
