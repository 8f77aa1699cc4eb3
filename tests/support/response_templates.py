"""Response templates that use each of Transformers' parsers, with answers for them and a model that has them."""

import json

import einloom as el
from tests.support.chats import TOOL_CHAT, write_chat_model
from tests.support.checkpoints import write_json

PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}, "deep": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": PROPERTIES}}}]
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
_PAIRS = {"tag_pattern": r"\((?P<key>\w+)(?P<kind>!?) (?P<value>.*?)\)"}
_BY_KIND = {"value_parser_by": {"group": "kind", "parsers": {"!": {"name": "json"}}}}
_RUN = {"open_pattern": r"\s*@(?P<name>\w+)", "close": ";", "repeats": True, "transform": _NAMED}

# The field of the calls, and how each writes tide(port="7", days=2).
CALLS = {
    "json": (
        {"open": ["@", "@@"], "close": ";", "repeats": True, "content": "json", "transform": {"function": "{content}"}},
        '@@{"name": "tide", "arguments": {"port": "7", "days": "2"}};',
    ),
    "keys of the content": (
        {
            "open": "<buoy>",
            "close": "<u>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{content.f}", "arguments": "{content.with.these}"}},
        },
        '<buoy>{"f": "tide", "with": {"these": {"port": "7", "days": 2}}}<u>',
    ),
    "loose json": (
        _RUN | {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        "@tide{port:«7»,days:2};",
    ),
    "tags": (_RUN | {"content": "xml-inline", "content_args": _PAIRS}, "@tide (port 7) (days 2);"),
    "typed tags": (_RUN | {"content": "xml-inline", "content_args": _PAIRS | _BY_KIND}, "@tide (port 7) (days! 2);"),
    "lines": (_RUN | {"content": "kv-lines", "content_args": {"kv_sep": "="}}, "@tide\nport = 7\ndays=2\n;"),
    "name at the end": (
        {"open": "@", "close_pattern": r"->(?P<name>\w+);", "repeats": True, "content": "json", "transform": _NAMED},
        '@{"port": "7", "days": 2}->tide;',
    ),
    "special tokens in a pattern": (
        _RUN | {"open_pattern": r"<u>(?P<name>\w+).*?<(?:u|s)>", "content": "json"},
        '<u>tide</s>json<u>{"port": "7", "days": 2};',
    ),
    "python": (
        {"open": "@", "close": ";", "content": "python-call-list", "transform_each": True, "transform": _EACH},
        "@[tide(port='7', days=2)];",
    ),
}


def spec_with(calls, **changes):
    fields = {
        "thinking": {"open": "((", "close_pattern": r"\)\)|$"},
        "tool_calls": calls,
        "content": {"close_pattern": r"\s*(?:<end>|<a>)"},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor": "<a>", "fields": fields} | changes


def model_with(folder, spec, template=TOOL_CHAT):
    settings = write_chat_model(folder, template) / "tokenizer_config.json"
    write_json(settings, json.loads(settings.read_text()) | {"response_template": spec})
    return el.models.load(folder)
