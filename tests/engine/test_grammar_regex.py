"""A regex means what it means to Python's re.fullmatch."""

import random
import re
import time

import pytest

import einloom as el
from tests.support.grammars import Walker
from tests.support.tokenizers import byte_level

# Each with a text that it must admit.
REGEXES = {
    r"[0-9]{8}": "20240229",
    r"": "",
    r"yes|no|": "no",
    r"^(yes|no)$": "yes",
    r"^a$|\Ab\Z|(^c$)": "c",
    r"\d{1,3}(,\d{3})*": "1,000",
    r"\w{1,30}": "señor_你",
    r"[^\w\s]{3}": "+-/",
    r"\W\D\S\s": "+ab\x1c",
    r"[\s\S]{2}[\d\D]": "é\n٣",
    r"(?a)\w\W": "aé",
    r"(?i)straße[^a-y][k-m]": "STRAßEzL",
    r"(?i:a)b(?s:.).": "Ab\nx",
    r"(?x) a \  b  # and a comment": "a b",
    r"a{,2}b{}c{x}": "ab{}c{x}",
    r"a+?b??": "aab",
    r"[]a][a\]-][\b]": "]-\b",
    r"[\[:alpha:]]": ":]",
    r"\<a\>/\/\\/\"": '<a>//\\/"',
    r"\0\101\N{DIGIT ONE}\u00e9\U0001f9f5": "\0A1é🧵",
    r"(?P<year>\d\d)(?#why)\n": "24\n",
    r"[\ud7ff-\ue000]|\ud800": "\ue000",
    "a\n/\nstart: /b": "a\n/\nstart: /b",
}


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level())


@pytest.mark.parametrize("regex", REGEXES, ids=ascii)
def test_walks_match_and_a_match_is_admitted(walker, regex):
    assert re.fullmatch(regex, REGEXES[regex]) and walker.admits(REGEXES[regex], regex=regex)
    assert [text for text in walker.texts(20, regex=regex) if not re.fullmatch(regex, text)] == []


def test_a_digit_is_an_ascii_one(walker):
    assert not walker.admits("٣", regex=r"\d") and not walker.admits("٣", regex=r"\D")


def random_regex(rng, depth=0):
    if depth == 3 or rng.random() < 0.3:
        return rng.choice(["a", "b", "é", ".", "[ab]", "[^a]", r"\d", r"\S", "(?i:B)", "()"])
    left, right = random_regex(rng, depth + 1), random_regex(rng, depth + 1)
    return rng.choice([left + right, f"({left}|{right})", f"({left})" + rng.choice(["?", "*", "+", "{2}", "{1,3}?"])])


def test_random_regexes_agree_with_python_both_ways(walker):
    rng = random.Random(0)
    for _ in range(60):
        regex = random_regex(rng)
        assert all(re.fullmatch(regex, text) for text in walker.texts(4, regex=regex)), regex
        for text in ("".join(rng.choices("abBé1 \n", k=rng.randrange(4))) for _ in range(10)):
            assert walker.admits(text, regex=regex) == bool(re.fullmatch(regex, text)), (regex, text)


@pytest.mark.parametrize(
    ("regex", "cause"),
    [
        ("(a", "not a valid regular expression"),
        ("a{99999999999999999999}", "not a valid regular expression"),
        (r"\p{L}", "not a valid regular expression"),
        ("(?=a)a", "lookahead"),
        ("(?<!b)a", "lookbehind"),
        (r"(a)\1", "backreference"),
        (r"\bcat", "word boundary"),
        ("a$b", "anchor"),
        ("(^a)+", "anchor"),
        ("a*+a", "possessive"),
        ("a{2000000}", "repeats"),
        (r"[^\s\S]", "allows no token"),
        ("(" * 60 + "a" + ")" * 60, "nest"),
        ("(" * 5000 + "a" + ")" * 5000, "nest"),
        ("a" * 200_000, "characters"),
        (r"\w" * 45_000, "too many large classes"),
        (re.compile("a"), "must be a string"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_regex_that_cannot_be_enforced(walker, capfd, regex, cause):
    started = time.process_time()
    with pytest.raises(el.DataError, match=cause):
        walker.constraint(regex=regex)
    assert time.process_time() - started < 2 and capfd.readouterr() == ("", "")
