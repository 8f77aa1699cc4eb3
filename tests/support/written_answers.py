"""Random answers, written in each format of calls and of reasoning, with what a parser should find in them."""

import json
from functools import partial
from typing import NamedTuple

from einloom._text import answer_formats as formats
from einloom._text.answer_formats import AnswerForm, BareKeyArguments, TaggedArguments, Tool
from tests.support.answers import call
from tests.support.fuzzing import random_json, random_text

_LISTED = (*formats.CALL_FORMATS, formats.FALLBACK)
# What a form expects, and the way in which the model then writes.
LAYOUTS = [(expected, written) for expected in _LISTED for written in (expected, *expected.variants)]
REASONINGS = [each for each in formats.REASONING_FORMATS if each != formats.HARMONY_CHANNELS]

_PROPERTIES = {"port": {"type": "string"}, "depths": {"type": "array"}, "days": {"type": "integer"}}
TOOLS = tuple(Tool(name, {"properties": _PROPERTIES}) for name in ("tide", "tide_table", "sea.state-2"))
_PIECES = [*"x7 \n\t\"'\\,:;=<>{}[]()é😀\u2028\x7f", "null", "\\n", "\\u0041", "</", "<|", "name", "to="]


class WrittenAnswer(NamedTuple):
    form: AnswerForm
    text: str
    parts: tuple  # the reasoning, the content and the calls


def random_answer(random):
    """Its reasoning and its content each have characters that are nowhere else, by which they can be traced."""
    reasoning, content = (random.choice(["", a + random_text(random, _PIECES) + b]) for a, b in ("甲乙", "丙丁"))
    calls = [_random_call(random) for _ in range(random.choice([0, 1, 1, 2]))]
    if random.random() < 0.1:
        return _in_channels(reasoning, content, calls[:1])

    (expected, written), markers = random.choice(LAYOUTS), random.choice(REASONINGS)
    if written.separator is None or (written.is_python and not written.end):
        calls = calls[:1]
    if calls and not (written.start or written.opener):  # such a call counts only at the start
        content = ""
    is_opened = bool(reasoning) and random.random() < 0.3
    text = f"{'' if is_opened else markers.opener}\n{reasoning}\n{markers.closer}" if reasoning else ""
    text += markers.content_opener + content + markers.content_closer if content else ""
    text += _calls_text(written, calls) if calls else ""
    return WrittenAnswer(AnswerForm(expected, markers, is_opened, tools=TOOLS), text, (reasoning, content, calls))


def _random_call(random):
    text = partial(random_text, random, _PIECES)
    depths = [random_json(random, text, lambda: "k" + random_text(random, "ab_7é", 2))]
    arguments = [("port", text()), ("depths", depths), ("days", random.randint(-5, 500))]
    return call(random.choice(TOOLS).name, **dict(random.sample(arguments, random.randint(0, 3))))


def _in_channels(reasoning, content, calls):
    messages = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
    messages += [f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}"] if content else []
    messages += [_calls_text(formats.HARMONY, calls) + "<|call|>"] if calls else []
    form = AnswerForm(formats.HARMONY, formats.HARMONY_CHANNELS, tools=TOOLS)
    return WrittenAnswer(form, "<|end|><|start|>assistant".join(messages), (reasoning, content, calls))


def _calls_text(layout, calls):
    if not layout.is_python:
        each = (layout.before_arguments(c["name"]) + _arguments_text(layout, c["arguments"]) for c in calls)
        return layout.start + (layout.separator or "").join(text + layout.after_arguments for text in each) + layout.end
    given = [(c["name"], ", ".join(f"{key}={value!r}" for key, value in c["arguments"].items())) for c in calls]
    if layout.end:
        return f"{layout.start}[{', '.join(f'{name}({arguments})' for name, arguments in given)}]{layout.end}"
    ((name, arguments),) = given
    return f"{layout.start}{name}.call({arguments})"


def _arguments_text(layout, arguments):
    match layout.arguments:
        case TaggedArguments(before_key, after_key, after_value):
            raw = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
            return "".join(before_key + key + after_key + text + after_value for key, text in raw.items())
        case BareKeyArguments(quote):
            return _with_bare_keys(arguments, quote)
    return json.dumps(arguments, ensure_ascii=False)


def _with_bare_keys(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_with_bare_keys(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_bare_keys(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)
