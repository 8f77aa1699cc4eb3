"""A model may write anything. Parsing it never fails, loses no text, makes none up, and ignores how it arrives.

EINLOOM_TEST_FUZZ=20 tries twenty times as many.
"""

import json
import re
from random import Random

import pytest

from einloom._errors import CheckpointError
from einloom._text.answer_formats import HARMONY, HARMONY_CHANNELS, AnswerForm, Tool
from einloom._text.parsing.parser import AnswerParser
from einloom._text.response_template import read_response_template
from einloom._text.tokenizer import Tokenizer
from tests.support import response_templates
from tests.support.fuzzing import EFFORT, Grafter, works_or_is_refused
from tests.support.tokenizers import byte_level
from tests.support.written_answers import random_answer

_SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call>", "<tool_call|>", '<|"|>']
_SPECIAL += ["<escape>", "<|tool_call_start|>", "<|tool_call_end|>", "<|sep|>", "<u>", "<a>", "<end>"]
_SPECIAL += [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", "return")]
_WORD = re.compile(r"<[^<>\s]*>|\[[A-Z_/]+\]|[a-z]+|.", re.DOTALL)  # mostly, markers are damaged as wholes
_ODD_WORDS = ["\\", '"', "NaN", "1e999", "9" * 5000, "\\ud800", "\\U00110000", "[" * 70, "\0", "\r", " ", "}", "]"]
_HEADER = re.compile(r"(<\|(start|channel|constrain)\|>|to=)((?!<\|(end|call|return)\|>).)*?<\|message\|>", re.DOTALL)
_TRACERS = "甲乙丙丁"


class Reader:
    """Parses as for a tokenizer in which these markers are special tokens."""

    def __init__(self, special):
        backend = byte_level()
        backend.add_special_tokens(special)
        self._tokenizer = Tokenizer(backend.to_str(), "the test")
        self._special = re.compile(f"({'|'.join(map(re.escape, self._tokenizer._special_spellings.values()))})")

    def shown(self, text):
        return self._special.sub("", text)

    def parse(self, form, text, piece_length, is_whole=True):
        parser = AnswerParser(form, self._tokenizer)
        for number, run in enumerate(self._special.split(text)):
            if number % 2:
                parser.push_special(run)
                continue
            for start in range(0, len(run), piece_length):
                parser.push(run[start : start + piece_length])
        parser.end(is_whole)
        assert all(sum(map(bool, delta)) == 1 for delta in parser.deltas)
        reasoning, content, calls = zip(*parser.deltas, ("", "", None))
        return "".join(reasoning), "".join(content), list(filter(None, calls))

    def checked(self, form, text, random, is_whole=True):
        """What is found, once it has passed the checks that hold for any text."""
        reasoning, content, calls = found = self.parse(form, text, len(text) + 1, is_whole)
        assert repr(self.parse(form, text, random.choice([1, 1, 2, 7]), is_whole)) == repr(found)
        assert is_made_of(reasoning, self.shown(text)) and is_made_of(content, self.shown(text))
        assert all(call["name"] and isinstance(call["arguments"], dict) for call in calls)
        assert json.loads(json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()) == calls
        return found


@pytest.fixture(params=["special tokens", "plain text"])
def reader(request):
    return Reader(_SPECIAL if request.param == "special tokens" else [])


def is_made_of(part, text):
    """Its characters come in that order in the text. Line ends may stand between two of its pieces."""
    remaining = iter(text)
    return all(character in remaining for character in part if not character.isspace())


def garbled(text, other, random):
    words, others = _WORD.findall(text), _WORD.findall(other)
    for _ in range(random.choice([1, 1, 2, 4])):
        place, start = random.randint(0, len(words)), random.randint(0, len(others))
        new = random.choice([[], [random.choice(_ODD_WORDS)], others[start : start + random.choice([1, 3, 30])]])
        words[place : place + random.choice([0, 1, 1, 5])] = new
    return "".join(words)


def test_an_answer_in_any_format_comes_back(reader):
    random = Random(0)
    for _ in range(1000 * EFFORT):
        form, text, parts = random_answer(random)
        assert repr(reader.parse(form, text, random.choice([1, 3, 1000]))) == repr(parts), text


def test_an_answer_that_is_cut_off_has_no_call_that_the_whole_lacks(reader):
    random = Random(1)
    for _ in range(1000 * EFFORT):
        form, text, (_, _, calls) = random_answer(random)
        start = text[: random.randint(0, len(text))]
        _, _, found = reader.parse(form, start, 5, is_whole=False)
        assert found == calls[: len(found)], start


def test_a_garbled_answer(reader):
    random, refusals, calling, rounds = Random(2), [], 0, 1000 * EFFORT
    for _ in range(rounds):
        (form, text, _), other = random_answer(random), random_answer(random)
        text = garbled(text, random.choice([text, re.sub(f"[{_TRACERS}]", "", other.text)]), random)
        with works_or_is_refused(text, refusals):
            reader.checked(form, text, random, is_whole=False)
            found = reader.checked(form, text, random)
            said = _HEADER.sub("", text) if form.calls == HARMONY else text
            assert all(tracer in repr(found) for tracer in _TRACERS if tracer in said), found
            calling += bool(found[2])
    assert not refusals and 0.1 * rounds < calling < 0.7 * rounds


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damaged", ["answer", "template"])
def test_a_response_template(damaged):
    specs = [(response_templates.spec_with(field), text) for field, text in response_templates.CALLS.values()]
    tools = (Tool("tide", {"properties": response_templates.PROPERTIES}),)
    random, reader, grafter = Random(3), Reader(_SPECIAL), Grafter(*(spec for spec, _ in specs))
    refusals, calling, rounds = [], 0, 400 * EFFORT
    for _ in range(rounds):
        (spec, call), (_, other) = random.choices(specs, k=2)
        text = f"((甲 so 乙))丙 and 丁{call}"
        if damaged == "answer":
            text = garbled(text, random.choice([text, other]), random)
        else:
            spec = grafter.changed(spec, random)
        try:
            template = read_response_template(spec)
        except CheckpointError:
            continue
        form = AnswerForm(tools=tools, response_template=template)
        with works_or_is_refused((text, spec.get("fields")), refusals):
            found = reader.checked(form, text, random, random.random() < 0.7)
            if damaged == "answer" and not found[2]:  # a template's patterns may pass over any part of a call
                assert all(tracer in repr(found) for tracer in _TRACERS if tracer in text), found
            calling += bool(found[2])
    assert not refusals and 0.1 * rounds < calling < 0.7 * rounds


@pytest.mark.parametrize(
    ("text", "is_whole", "expected"),
    [
        ("<|channel|>final Low.<|return|>", True, ("", "Low.")),
        ("<|channel|>final It is low at six", False, ("", "It is low at six")),
        ("<|start|>assistant Low.", True, ("", "Low.")),
        ("<|channel|>analysisHm.<|end|><|start|>assistant<|channel|>final<|message|>Low.", True, ("Hm.", "Low.")),
        ("<|channel|>commentary to", False, ("", "")),
    ],
)
def test_a_header_that_never_ends_hides_no_message(text, is_whole, expected):
    form = AnswerForm(HARMONY, HARMONY_CHANNELS)
    assert Reader(_SPECIAL).parse(form, text, 1, is_whole) == (*expected, [])
