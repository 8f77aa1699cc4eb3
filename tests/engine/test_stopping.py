import numpy as np
import pytest

import einloom as el
from tests.support.chats import ASK, BOT, BUOY, END, USER, chat_tokenizer, write_chat_model
from tests.support.checkpoints import reciting_weights

A, B, C, D = chat_tokenizer().encode("abcd").ids


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It says "a<buoy>b<u>c<end>d<a>" over and over. Its config names an EOS that never comes."""
    weights = reciting_weights([BOT, A, BUOY, B, USER, C, END, D, BOT])
    return el.models.load(write_chat_model(tmp_path_factory.mktemp("model"), eos_in_config="</s>", weights=weights))


def test_the_tokenizers_eos_ends_a_chat_answer_and_only_that(model):
    answer = model.generate([ASK], max_tokens=8)
    assert (answer.tokens, answer.finish_reason) == ([A, BUOY, B, USER, C], "stop")
    assert model.generate("<a>", max_tokens=8).finish_reason == "length"
    assert model.generate([ASK], max_tokens=8, ignore_eos=True).finish_reason == "length"


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("<u>", "a<buoy>b", 4),
        ("b<u>", "a<buoy>", 4),
        ("<u>c", "a<buoy>b", 5),
        ("b<u>c<end>d", "a<buoy>", 7),
        ("<end>", "a<buoy>bc", 6),
        ("bc", "a<buoy>", 5),
        ("<buoy>", "a", 2),
        (["b<u>x", "bc"], "a<buoy>", 5),
        (["bc", "<u>c<end>"], "a<buoy>", 5),
        (["<buoy>bc", "b<u>c"], "a", 5),
        ({"<u>x", "<a>"}, "a<buoy>bcd", 8),
        (np.array(["<u>", "d"]), "a<buoy>b", 4),
    ],
)
def test_a_stop_string_may_spell_special_tokens(model, stop, text, tokens):
    answer = model.generate("<a>", max_tokens=12, stop=stop)
    assert (answer.text, len(answer.tokens), answer.finish_reason) == (text, tokens, "stop")
    assert "".join(model.stream("<a>", max_tokens=12, stop=stop)) == text


@pytest.mark.parametrize("stop", ["end", "<u", "c<u>", "b<u>d"])
def test_what_is_not_said_stops_nothing(model, stop):
    answer = model.generate("<a>", max_tokens=12, stop=stop)
    assert (answer.text, answer.finish_reason) == ("a<buoy>bcda<buoy>b", "length")


def test_a_stop_string_may_end_in_eos(model):
    assert model.generate([ASK], stop="c<end>").text == "a<buoy>b"
