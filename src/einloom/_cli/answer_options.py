"""The options of `generate` and `chat` that say what an answer is to be like."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from einloom._cli.options import Command, decorate, sampling_options
from einloom._collector import collector_paused
from einloom._formats.text_file import read_text

if TYPE_CHECKING:
    from einloom._engine.options import Options

system_option = click.option("--system", metavar="TEXT", help="A system message, which comes before all others.")


def answer_options(max_tokens: int) -> Callable[[Command], Command]:
    """The command gets them as `options`, checked as far as can be done without a model."""

    def add_to(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(max_tokens: int, sampling: dict[str, Any], **arguments: Any) -> None:
            with collector_paused():
                from einloom._engine.options import Options

                given = {name: arguments.pop(name) for name in _FLAGS}
                options = Options(max_tokens, **sampling, **given)
                _check(options)
            command(options=options, **arguments)

        return decorate(
            with_options,
            click.option("--max-tokens", default=max_tokens, show_default=True, metavar="N", help="Longest answer."),
            sampling_options,
            *(click.option("--" + name.replace("_", "-"), **settings) for name, settings in _FLAGS.items()),
        )

    return add_to


def _check(options: Options) -> None:
    from einloom._text.messages import read_chat

    read_chat([], template_args=options.template_args)
    if options.schema is not None or options.regex is not None:
        from einloom._engine.grammar.answers import answer_grammar
        from einloom._engine.grammar.lark import LarkWriter
        from einloom._text.answer_formats import AnswerForm

        # Writing a grammar needs no vocabulary, and finds nearly all that cannot be enforced.
        answer_grammar(LarkWriter(special_tokens={}, added_tokens=(), eos_ids=()), AnswerForm(), options)


def _json_object(text: str, subject: str, example: str) -> dict[str, Any]:
    from einloom._formats.bounded_json import loads

    try:
        value = loads(text)
    except ValueError as error:
        raise click.BadParameter(f"{subject} is not valid JSON ({error}); give an object such as {example}") from None
    if not isinstance(value, dict):
        raise click.BadParameter(f"{subject} must be a JSON object such as {example}, not {json.dumps(value):.40}")
    return value


def _json_flag(example: str, purpose: str) -> dict[str, Any]:
    def parsed(_: click.Context, __: click.Parameter, text: str | None) -> dict[str, Any] | None:
        return None if text is None else _json_object(text, "it", f"'{example}'")

    return {"callback": parsed, "metavar": "JSON", "help": f"{purpose}, such as '{example}'."}


def _schema(_: click.Context, __: click.Parameter, file: str | None) -> dict[str, Any] | None:
    if file is None:
        return None
    path = Path(file).expanduser()
    if file.lstrip().startswith("{") and not os.path.exists(path):
        raise click.BadParameter("it takes the name of a file; save the schema in one")
    return _json_object(read_text(path), file, '{"type": "object"}')


# By their names in `Options`.
_FLAGS: dict[str, dict[str, Any]] = {
    "logit_bias": _json_flag('{"42": -5}', "What to add to the logits of token ids"),
    "schema": {"callback": _schema, "metavar": "FILE", "help": "Answer in JSON that conforms to this JSON Schema."},
    "regex": {"metavar": "PATTERN", "help": "Answer with a match of this regular expression."},
    "stop": {"multiple": True, "metavar": "TEXT", "help": "End the answer before TEXT. May be repeated."},
    "ignore_eos": {"is_flag": True, "help": "Go on when the model would end its answer."},
    "template_args": _json_flag('{"enable_thinking": false}', "Variables for the chat template"),
    "allow_special": {"is_flag": True, "help": "Let a user's text spell special tokens."},
}
