"""How an answer ends, with its tokens given instead of predicted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from einloom._engine.answer import Answer
from einloom._engine.options import Options
from einloom._text.prompts import Prompt
from einloom._text.stop_strings import StopFilter
from einloom._text.tokenizer import Tokenizer
from tests.support.tokenizers import EOS, byte_level, sentence_piece

TOKENIZER = Tokenizer(byte_level().to_str(), "the test")


def write(text, context_length=100, **options):
    answer = Answer(Prompt(TOKENIZER.encode("Q"), is_chat=False), Options(**options), TOKENIZER, {EOS}, context_length)
    pieces = [answer.accept(token) for token in TOKENIZER.encode(text) if answer.finish_reason is None]
    assert "".join(pieces) == answer.text
    return answer.text, len(answer.tokens), answer.finish_reason


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("ab</s>c", {}, ("ab", 2, "stop")),
        ("ab</s>c", {"max_tokens": 2}, ("ab", 2, "length")),
        ("ab</s>c", {"max_tokens": 3}, ("ab", 2, "stop")),
        ("ab</s>c", {"max_tokens": 4, "ignore_eos": True}, ("abc", 4, "length")),
        ("abc", {"max_tokens": 0}, ("", 0, "length")),
        ("abcdef", {"context_length": 4}, ("abc", 3, "length")),
        ("abcdef", {"stop": ("cd",)}, ("ab", 4, "stop")),
        ("abcdef", {"stop": ("cd",), "max_tokens": 4}, ("ab", 4, "stop")),
        ("abcdef", {"stop": ("cd",), "max_tokens": 3}, ("abc", 3, "length")),
        ("abc</s>", {"stop": ("cd",)}, ("abc", 3, "stop")),
        ("a the b", {"stop": ("he", "t")}, ("a ", 2, "stop")),
        ("a🙂b", {"stop": ("🙂",)}, ("a", 5, "stop")),
        ("Qa</s>", {"stop": ("QQ",)}, ("Qa", 2, "stop")),
    ],
)
def test_ending(text, options, expected):
    assert write(text, **options) == expected


@settings(deadline=None)
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_text_is_cut_at_the_stop_string_however_it_arrives(pieces, stop):
    stops = StopFilter([stop])
    shown = "".join(stops.push(piece) for piece in pieces if not stops.stopped) + stops.flush()
    before, found, _ = "".join(pieces).partition(stop)
    assert (shown, stops.stopped) == (before, bool(found))


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    stops = StopFilter(["END"])
    assert [stops.push(piece) for piece in ("the E", "N", "E", "MY")] == ["the ", "", "EN", "EMY"]


@pytest.mark.parametrize(("is_chat", "expected"), [(False, " the"), (True, "the")])
def test_a_continuation_keeps_its_leading_space_and_a_chat_answer_does_not(is_chat, expected):
    tokenizer = Tokenizer(sentence_piece().to_str(), "the test")
    answer = Answer(Prompt(tokenizer.encode("a"), is_chat), Options(), tokenizer, {EOS}, 100)
    assert answer.accept(tokenizer.encode("the")[-1]) == expected


@pytest.mark.parametrize("max_tokens", [2, 9])
def test_finishing_gives_what_was_held_back_and_counts_as_a_stop(max_tokens):
    answer = Answer(Prompt([5], is_chat=False), Options(max_tokens, stop=("bc",)), TOKENIZER, {EOS}, 100)
    shown = "".join(map(answer.accept, TOKENIZER.encode("ab")))
    assert (shown + answer.finish(), answer.text, answer.finish_reason, len(answer.tokens)) == ("ab", "ab", "stop", 2)


def test_the_content_of_a_continuation_is_its_text():
    answer = Answer(Prompt([5], is_chat=False), Options(), TOKENIZER, {EOS}, 100)
    for token in TOKENIZER.encode(" <think>a</think> </s>"):
        answer.accept(token)
    out = answer.completion()
    assert (out.content, out.reasoning, out.tool_calls) == (" <think>a</think> ", "", [])
