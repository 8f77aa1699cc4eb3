import numpy as np
import pytest

import einloom as el
from einloom._text.chat_template import ChatTemplate
from einloom._text.prompts import PromptEncoder
from einloom._text.stop_tokens import StopTokens
from einloom._text.tokenizer import Tokenizer
from tests.support.tokenizers import BOS, byte_level, sentence_piece

CHAT = [{"role": "user", "content": "the"}]


def encoder(make_tokenizer=byte_level, template=None):
    tokenizer = make_tokenizer and Tokenizer(make_tokenizer().to_str(), "the test")
    chat_template = template and ChatTemplate(template, {"bos_token": "<s>"}, "the test")
    return PromptEncoder(
        tokenizer, chat_template, {"bos_token": "<s>"}, StopTokens(frozenset(), None), vocab_size=272, context_length=8
    )


@pytest.mark.parametrize("prompt", ["the", "<s>the", CHAT])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_exactly_one_bos(prompt, start):
    prompts = encoder(sentence_piece, start + "{{ messages[0].content }}")
    assert prompts.encode(prompt).ids == [BOS, sentence_piece().token_to_id("▁the")]


@pytest.mark.parametrize("prompt", ["the", CHAT])
def test_no_bos_where_the_tokenizer_adds_none(prompt):
    assert encoder(byte_level, "{{ messages[0].content }}").encode(prompt).ids == byte_level().encode("the").ids


def test_ids_are_taken_as_they_are():
    for ids in ([5, 0, 271], (5, 0, 271), np.uint16([5, 0, 271]), el.tensor(np.array([5, 0, 271]))):
        assert encoder(sentence_piece).encode(ids).ids == [5, 0, 271]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        (CHAT[0], "not dict"),
        ([1, 2.0], "integer token ids"),
        ([True], "integer token ids"),
        ([5] * 9, "9 tokens, more than the model's context length of 8"),
        (CHAT, "no chat template"),
    ],
)
def test_a_bad_prompt_is_named(prompt, message):
    with pytest.raises(el.DataError, match=message):
        encoder().encode(prompt)


@pytest.mark.parametrize("token", [-1, 272, 2**70])
def test_an_id_out_of_range_is_an_index_error(token):
    with pytest.raises(IndexError, match=f"token id {token} is out of range.*0 to 271") as raised:
        encoder().encode([5, token])
    assert isinstance(raised.value, el.Error)


def test_text_needs_a_tokenizer():
    assert encoder(None).encode([5]).ids == [5]
    with pytest.raises(el.CheckpointError, match=r"no tokenizer\.json"):
        encoder(None).encode("the")
