import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from einloom._text.detokenizer import Detokenizer
from einloom._text.tokenizer import Tokenizer
from tests.support.tokenizers import BOS, byte_level, sentence_piece

BYTE_LEVEL, SENTENCE_PIECE = (Tokenizer(make().to_str(), "the test") for make in (byte_level, sentence_piece))
both_kinds = pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCE_PIECE], ids=["byte level", "SentencePiece"])
texts = st.lists(st.sampled_from([" ", " the", " a", "cat", "\n", "é", "你", "好", "🙂", "</s>"])).map("".join)


def pieces_of(tokenizer, ids, preceding=()):
    detokenizer = Detokenizer(tokenizer, preceding)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@both_kinds
@settings(deadline=None)
@given(prompt=texts, text=texts)
def test_prompt_and_pieces_join_to_the_whole_text(tokenizer, prompt, text):
    preceding, ids = tokenizer.encode(prompt), tokenizer.encode(text, add_special_tokens=False)
    pieces = pieces_of(tokenizer, ids, preceding)
    whole = tokenizer.decode(preceding + ids, skip_special_tokens=True)
    assert tokenizer.decode(preceding, skip_special_tokens=True) + "".join(pieces) == whole


@settings(deadline=None)
@given(st.lists(st.integers(0, 280)))
def test_any_byte_level_tokens_give_what_decode_gives(ids):
    assert "".join(pieces_of(BYTE_LEVEL, ids)) == BYTE_LEVEL.decode(ids, skip_special_tokens=True)


@both_kinds
def test_a_character_comes_whole_with_its_last_byte(tokenizer):
    ids = tokenizer.encode("a🙂", add_special_tokens=False)
    assert pieces_of(tokenizer, ids) == ["a", "", "", "", "🙂", ""]


@both_kinds
def test_a_cut_character_does_not_spoil_the_one_before(tokenizer):
    ids = tokenizer.encode("é🙂", add_special_tokens=False)[:-3]
    assert "".join(pieces_of(tokenizer, ids)) == "é\ufffd"


def test_a_leading_space_is_kept_only_behind_text():
    ids = SENTENCE_PIECE.encode("the", add_special_tokens=False)
    assert "".join(pieces_of(SENTENCE_PIECE, ids, SENTENCE_PIECE.encode("a 你"))) == " the"
    assert "".join(pieces_of(SENTENCE_PIECE, ids, [BOS])) == "the"
