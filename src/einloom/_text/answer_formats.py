"""How models lay out an answer's reasoning and tool calls, as plain data for the parser and for grammars.

    answer = [reasoning.opener TEXT reasoning.closer] (content_opener TEXT content_closer | calls)
    calls  = start call (separator call)* end
    call   = before_arguments(name) ARGUMENTS after_arguments

Each string is as the model writes it, with its usual whitespace, on which the parser does not insist. Where a part of
one spells a special token of the tokenizer, it means that token and not its characters.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from einloom._records import record
from einloom._text.response_template import ResponseTemplate


@record
class JsonArguments:
    """One JSON object."""


@record
class TaggedArguments:
    """`before_key KEY after_key VALUE after_value` for each. A string is written raw, and any other value as JSON."""

    before_key: str
    after_key: str
    after_value: str


@record
class BareKeyArguments:
    """As JSON without spaces, but at every depth a key is bare, and a string is raw between two `quote`s."""

    quote: str


@record
class CallFormat:
    opener: str = ""  # of each call
    closer: str = ""
    keys: tuple[str, str] | None = None  # if a call is one JSON object: those of its name and of its arguments
    after_name: str = ""  # or else: the bare name comes first, then this, then the arguments
    arguments: JsonArguments | TaggedArguments | BareKeyArguments = JsonArguments()
    start: str = ""  # of all the calls
    end: str = ""
    separator: str | None = ""  # None if an answer has only one call
    before_id: str = ""  # this and an id may follow a bare name, but need not
    variants: tuple[CallFormat, ...] = ()  # what such models also write; only the parser needs these
    is_python: bool = False  # only in a variant: between `start` and `end` are calls in Python's syntax

    def before_arguments(self, name: str) -> str:
        if self.keys is None:
            return self.opener + name + self.after_name
        name_key, arguments_key = self.keys
        return f'{self.opener}{{"{name_key}": {json.dumps(name, ensure_ascii=False)}, "{arguments_key}": '

    @property
    def after_arguments(self) -> str:
        return self.closer if self.keys is None else "}" + self.closer


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    content_opener: str = ""  # comes before text, whether or not there was reasoning, but not before calls
    content_closer: str = ""  # may be left out
    is_a_message: bool = False  # then its closer also ends other messages, such as the prompt's last


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]  # a JSON Schema


ToolChoice = Literal["auto", "none", "required"] | Tool

_USUAL_KEYS = ("name", "arguments")

HERMES = CallFormat("<tool_call>\n", "\n</tool_call>", _USUAL_KEYS, separator="\n")

_PARAMETER_LINES = TaggedArguments("<parameter=", ">\n", "\n</parameter>\n")
QWEN_XML = CallFormat(
    "<tool_call>\n<function=",
    "</function>\n</tool_call>",
    after_name=">\n",
    arguments=_PARAMETER_LINES,
    separator="\n",
    variants=(HERMES, CallFormat("<function=", "</function>", after_name=">\n", arguments=_PARAMETER_LINES)),
)

_FUNCTION_TAG = CallFormat("<function=", "</function>", after_name=">")
_LLAMA_KEYS = ("name", "parameters")
_PYTHON_TAG = (CallFormat("<|python_tag|>", keys=_LLAMA_KEYS), CallFormat(start="<|python_tag|>", is_python=True))
LLAMA = CallFormat(keys=_LLAMA_KEYS, separator=None, variants=(*_PYTHON_TAG, _FUNCTION_TAG))


def _json_list(start: str, end: str = "") -> CallFormat:
    return CallFormat(keys=_USUAL_KEYS, start=start + "[", end="]" + end, separator=", ")


_MISTRAL_LIST = _json_list("[TOOL_CALLS]")
_MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", after_name="[ARGS]", before_id="[CALL_ID]")
_MISTRAL_SHORT = CallFormat("[TOOL_CALLS]")
MISTRAL_LIST = replace(_MISTRAL_LIST, variants=(_MISTRAL_NAMED, _MISTRAL_SHORT))
MISTRAL = replace(_MISTRAL_NAMED, variants=(_MISTRAL_LIST, _MISTRAL_SHORT))

GEMMA = CallFormat("<|tool_call>call:", "<tool_call|>", arguments=BareKeyArguments('<|"|>'))
FUNCTION_GEMMA = CallFormat("<start_function_call>call:", "<end_function_call>", arguments=BareKeyArguments("<escape>"))

# The token <|call|> follows, which stops the model. Harmony allows more than this, so it has a reader of its own.
HARMONY = CallFormat("<|channel|>commentary to=functions.", after_name=" <|constrain|>json<|message|>", separator=None)

_SEED = CallFormat(
    "<seed:tool_call>\n<function=",
    "</function>\n</seed:tool_call>",
    after_name=">\n",
    arguments=TaggedArguments("<parameter=", ">", "</parameter>\n"),
    separator="\n",
)
_GLM_LINES = CallFormat(
    "<tool_call>",
    "</tool_call>",
    after_name="\n",
    arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    separator="\n",
)
_GLM = CallFormat(
    "<tool_call>", "</tool_call>", arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
)
_MINIMAX = CallFormat(
    '<invoke name="',
    "</invoke>\n",
    after_name='">\n',
    arguments=TaggedArguments('<parameter name="', '">', "</parameter>\n"),
    start="<minimax:tool_call>\n",
    end="</minimax:tool_call>",
)

# Liquid's models write Python, for which there is no grammar.
_LIQUID = CallFormat(start="<|tool_call_start|>", end="<|tool_call_end|>", is_python=True)
# For a template that writes calls in none of the ways below, or not at all. No model writes these by chance.
FALLBACK = replace(HERMES, variants=(_LIQUID,))

# Those that are told apart by how a template writes a call. Llama's has no marker, so it goes last.
CALL_FORMATS = (
    HERMES,
    QWEN_XML,
    MISTRAL,
    MISTRAL_LIST,
    GEMMA,
    FUNCTION_GEMMA,
    _SEED,
    _GLM_LINES,
    _GLM,
    _MINIMAX,
    _FUNCTION_TAG,
    _json_list("<tool_calls>", "</tool_calls>"),  # Apriel
    _json_list("<TOOLCALL>", "</TOOLCALL>"),  # Nemotron
    _json_list("<|tool_call|>"),  # Granite 3
    CallFormat(keys=_USUAL_KEYS, start="<tool_calls>\n", end="\n</tool_calls>", separator="\n"),  # MiniMax-M1
    CallFormat("<|function_call|>", keys=_USUAL_KEYS, separator=None),  # GigaChat
    LLAMA,
)

THINK = ReasoningFormat("<think>", "</think>")
HARMONY_CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>", is_a_message=True
)
# A template may mention <think> only to strip it, so that goes last.
REASONING_FORMATS = (
    HARMONY_CHANNELS,
    ReasoningFormat("<|channel>thought\n", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<think:opensource>", "</think:opensource>"),  # Hunyuan
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ReasoningFormat("<|content_thinking|>", "<|end_message|>", is_a_message=True),  # Inkling
    ReasoningFormat("<|think|>", "<|end|><|begin|>assistant", "<|content|>", is_a_message=True),  # Solar
    ReasoningFormat(" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>", is_a_message=True),
    ReasoningFormat(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    ReasoningFormat("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", "", "[END FINAL RESPONSE]"),  # Apriel
    THINK,
)


@record
class AnswerForm:
    """What to expect of the answer to one chat."""

    calls: CallFormat = HERMES  # says nothing unless there are tools
    reasoning: ReasoningFormat | None = None  # None if the template knows of none
    in_reasoning: bool = False  # the prompt has opened it, so the answer starts with its text
    may_reason: bool = False  # the prompt has neither opened nor closed it, so the answer may open it
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = "auto"
    response_template: ResponseTemplate | None = None  # the checkpoint's own way to parse, in place of the formats
    prefill: str = ""  # for that: what the prompt has of the answer
    has_one_call: bool = False  # at most: the answer ends with its first
    holds_calls: bool = False  # to their tools' schemas, even where the model chooses whether to call
    reasoning_budget: int | None = None  # in tokens

    @property
    def required_tools(self) -> tuple[Tool, ...]:
        """The answer must call one of these, if there are any."""
        if isinstance(self.choice, Tool):
            return (self.choice,)
        return self.tools if self.choice == "required" else ()

    @property
    def reasoning_closer(self) -> str:
        """Empty where only the checkpoint's `response_template` knows it."""
        return "" if self.response_template and not self.reasoning else (self.reasoning or THINK).closer

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.choice != "none"
