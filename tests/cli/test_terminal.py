import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from einloom._terminal.text import ControlFilter, note


def filtered(pieces):
    return "".join(map(ControlFilter().push, pieces))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("plain\ttext 🙂 [0m\n", "plain\ttext 🙂 [0m\n"),
        ("a\x1b[1;31mb\x1b[0mc", "abc"),
        ("a\x9b2Jb", "ab"),
        ("a\x1b]0;title\x07b", "ab"),
        ("a\x1b]8;;link\x1b\\b", "ab"),
        ("a\x1b]never closed\nb", "a\nb"),
        ("a\x1b(0b\x1bcc", "abc"),
        ("a\r\x08\x00\x7fb\x1b", "ab"),
    ],
)
def test_control_sequences_go_whether_they_come_whole_or_in_pieces(text, shown):
    assert filtered([text]) == filtered(list(text)) == shown


@given(st.lists(st.text("\x1b\x9b\x9d\x07\r\n[]0;m\\a", max_size=4)))
def test_no_control_character_gets_through(pieces):
    assert all(character == "\n" or unicodedata.category(character) != "Cc" for character in filtered(pieces))


def test_notes_are_filtered_too(capsys):
    note("tensor \x1b[2Jname")
    assert capsys.readouterr() == ("", "tensor name\n")
