"""The grammar of a whole answer: free reasoning if there is any, and then content that conforms, or tool calls."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from einloom._engine.grammar.calls import calls_rule
from einloom._engine.grammar.lark import GAP, LarkWriter, containing
from einloom._engine.grammar.patterns import ANY_TEXT, PatternError, PatternWriter
from einloom._engine.grammar.schemas import as_json, rewritten
from einloom._engine.options import Options
from einloom._errors import ArgumentError, DataError
from einloom._text.answer_formats import HARMONY, AnswerForm, Tool
from einloom._text.parsing.cursor import loose_words


def answer_grammar(lark: LarkWriter, form: AnswerForm, options: Options) -> str:
    content = _content(lark, form, options)
    if content is None and not form.required_tools:
        return _without_calls(lark, form)
    if form.required_tools:
        is_named = isinstance(form.choice, Tool)
        calls = calls_rule(lark, form.calls, form.required_tools, is_single=is_named)
        return _after_reasoning(lark, form, [calls], may_open_reasoning=True)
    header = form.reasoning.content_opener if form.reasoning else ""
    endings = [f"{lark.marker(header)} {content}"]
    if form.may_call:
        endings.append(calls_rule(lark, form.calls, form.tools, is_single=False))
    # Without a header the whole text is to conform, so the model cannot begin to reason of its own accord.
    return _after_reasoning(lark, form, endings, may_open_reasoning=bool(header))


def subject_of(form: AnswerForm, options: Options) -> str:
    """What an error calls the grammar."""
    if form.required_tools:
        return "the tools' schemas"
    if options.regex is None and options.schema is None:
        return 'tool_choice="none"'
    content = "the schema" if options.regex is None else "the regex"
    return f"{content} or a tool's schema" if form.may_call else content


def can_rule_out_calls(form: AnswerForm, added_tokens: Collection[str]) -> bool:
    """Only where one token begins a call. Cut off halfway through a marker, a model writes the call all the same."""
    return form.calls == HARMONY or any(word in added_tokens for word in _first_words(form))


def marker_of_calls(form: AnswerForm) -> str:
    """The text by which an answer shows that a call has begun."""
    layout = form.calls
    if layout == HARMONY:
        return layout.opener
    if words := loose_words(layout.start + layout.opener):
        return _first_tag(words[0])
    return layout.before_arguments("").partition(":")[0]


def _content(lark: LarkWriter, form: AnswerForm, options: Options) -> str | None:
    if options.schema is not None and options.regex is not None:
        raise ArgumentError("give either schema or regex, not both")
    if options.regex is not None:
        if not isinstance(options.regex, str):
            raise DataError(f"regex must be a string, not {type(options.regex).__name__}")
        try:
            regex = f"/(?:{PatternWriter(for_schema=False).whole(options.regex)})/"
        except PatternError as error:
            raise DataError(f"the regex cannot be enforced: {error}") from None
        follows_marker = form.in_reasoning or (form.reasoning and form.reasoning.content_opener)
        # The parser drops the blanks after a marker, so a match must not depend on them.
        return lark.lexeme(rf"{regex} & ~/[\s\x1c-\x1f]{ANY_TEXT}/") if follows_marker else regex
    if options.schema is None:
        return None
    if not isinstance(options.schema, Mapping):
        raise DataError(f"schema must be a JSON Schema as a dict, not {type(options.schema).__name__}")
    schema = rewritten(as_json(options.schema, "the schema"), "the schema")
    return lark.rule(schema.lark(schema.root))


def _after_reasoning(lark: LarkWriter, form: AnswerForm, endings: list[str], may_open_reasoning: bool) -> str:
    ending, reasoning = lark.either(endings), form.reasoning
    if reasoning is None or not (form.in_reasoning or (form.may_reason and may_open_reasoning)):
        return lark.finished(ending)
    if lark.before_eos(reasoning.closer) != reasoning.closer:
        if form.in_reasoning:
            raise DataError(f"the model stops at {reasoning.closer!r}, so no answer can follow its reasoning")
        return lark.finished(ending)
    gap = "" if reasoning.is_a_message else GAP
    thoughts = f"{lark.free_text_until(reasoning.closer)} {gap}"
    if form.in_reasoning:
        return lark.finished(f"{thoughts} {ending}")
    return lark.finished(f"{gap} ({lark.marker(reasoning.opener)} {thoughts})? {ending}")


def _without_calls(lark: LarkWriter, form: AnswerForm) -> str:
    if form.calls == HARMONY and form.reasoning:
        final = f"{lark.marker(form.reasoning.content_opener)} /{ANY_TEXT}/"
        return _after_reasoning(lark, form, [final], may_open_reasoning=True)
    words = _first_words(form)
    text = lark.lexeme(" & ".join(["/(?s:.+)/", *(f"~{containing(word)}" for word in words)]))
    special = lark.special_token_other_than(words)
    return lark.finished(f"{text}? ({special} {text}?)*" if special else f"{text}?")


def _first_words(form: AnswerForm) -> list[str]:
    """The tags that begin a call."""
    openings = (loose_words(layout.start + layout.opener) for layout in (form.calls, *form.calls.variants))
    return sorted({_first_tag(words[0]) for words in openings if words})


def _first_tag(word: str) -> str:
    """`<|tool_call>` of `<|tool_call>call:`."""
    return word[: word.index(">") + 1] if ">" in word else word
