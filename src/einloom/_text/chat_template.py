"""A checkpoint's chat template: from messages to the text of a prompt."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from einloom._errors import ArgumentError, CheckpointError, DataError, DTypeError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text import sandbox
from einloom._text.generic_tools import DescribingRole, describing_role, with_tools_as_text
from einloom._text.messages import Chat
from einloom._text.tokenizer_files import read_special_tokens

_MAX_CHARACTERS = 1_000_000
_GIVEN = "the chat_template argument"
_FILE_OF_TEMPLATE = {"default": file_names.CHAT_TEMPLATE, "tool_use": file_names.TOOL_TEMPLATE}


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    origin: object
    tool_source: str = ""  # takes the place of `source` for a chat with tools
    now: str | None = None  # the time that the template is told, in ISO's format, instead of the clock's
    response_spec: object = None  # the `response_template` beside it, unchecked

    def render(self, chat: Chat, add_generation_prompt: bool = True) -> str:
        role = self.role_for_tools(chat)
        return self._run(chat if role is None else with_tools_as_text(chat, role), add_generation_prompt)

    def role_for_tools(self, chat: Chat) -> DescribingRole | None:
        """That of the message in which einloom describes the chat's tools, if the template would ignore them."""
        return _role_for_tools(self, json.dumps(chat.template_args)) if chat.tools else None

    def _run(self, chat: Chat, add_generation_prompt: bool = True) -> str:
        source = self.source_for(chat)
        if len(source) > _MAX_CHARACTERS:
            raise CheckpointError(f"the chat template in {self.origin} is over {_MAX_CHARACTERS:,} characters long")
        variables = {
            **self.special_tokens,
            "documents": None,
            **chat.template_args,
            "messages": chat.messages,
            "tools": chat.tools,
            "add_generation_prompt": add_generation_prompt,
        }
        outcome, text = sandbox.ask("render", source, variables, self.now)
        if outcome == "refused":
            raise DataError(text)
        if outcome == "failed":
            raise CheckpointError(
                f"the chat template in {self.origin} failed ({text}); repair it, or give the prompt as plain text"
            )
        return str(text)

    def try_render(self, chat: Chat, add_generation_prompt: bool = True) -> str:
        """Empty if the template fails or refuses. For made-up chats, which find out how it behaves."""
        try:
            return self.render(chat, add_generation_prompt)
        except (DataError, CheckpointError):
            return ""

    def mentions(self, text: str, chat: Chat) -> bool:
        return text in self.source_for(chat)

    def reads_key(self, key: str, chat: Chat) -> bool:
        """Whether the source has it as an attribute or in quotes, which it must to read that key of a message."""
        return key in _keys_in(self.source_for(chat))

    @property
    def reads_the_clock(self) -> bool:
        return "strftime_now" in self.source + self.tool_source

    def source_for(self, chat: Chat) -> str:
        return self.tool_source if chat.tools is not None and self.tool_source else self.source


@lru_cache(maxsize=32)
def _role_for_tools(template: ChatTemplate, template_args: str) -> DescribingRole | None:
    def try_run(chat: Chat) -> str:
        try:
            return template._run(chat)
        except (DataError, CheckpointError):
            return ""

    return describing_role(try_run, json.loads(template_args))


@lru_cache(maxsize=8)
def _keys_in(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"""(?<=\.)\w+|(?<=['"])[\w-]+(?=['"])""", source))


def read_chat_template(checkpoint: Checkpoint) -> ChatTemplate | None:
    """The templates of the .jinja files, or else those of tokenizer_config.json."""
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    path: object
    if file_names.CHAT_TEMPLATE in checkpoint.documents:
        path = _GIVEN if checkpoint.has_given_template else checkpoint.path_of(file_names.CHAT_TEMPLATE)
        named = {name: checkpoint.documents.get(file, b"").decode() for name, file in _FILE_OF_TEMPLATE.items()}
    else:
        path = checkpoint.path_of(file_names.TOKENIZER_CONFIG)
        listed = settings.values.get("chat_template")
        named = _by_name(listed) if isinstance(listed, list) else {"default": settings.text("chat_template", "")}
    if not named.get("default"):
        return None
    special_tokens, response_spec = read_special_tokens(checkpoint), settings.values.get("response_template")
    return ChatTemplate(named["default"], special_tokens, path, named.get("tool_use", ""), response_spec=response_spec)


def with_chat_template(checkpoint: Checkpoint, text: object) -> Checkpoint:
    """With a user's template in place of all others. It goes after `with_adapter`, so that it replaces those too."""
    if not isinstance(text, str):
        raise DTypeError(f"chat_template must be the text of a Jinja template, not {type(text).__name__}")
    if not text.strip():
        raise ArgumentError("chat_template is empty; leave it out to use the checkpoint's own")
    if len(text) > _MAX_CHARACTERS:
        raise ArgumentError(f"chat_template is over {_MAX_CHARACTERS:,} characters long")
    if "{{" not in text and "{%" not in text:
        raise ArgumentError(
            f"chat_template must be the text of a Jinja template, but {text!r:.80} has no {{{{ or {{%; "
            "if that names a file, give what the file holds"
        )
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"chat_template is not valid Unicode at character {error.start}") from error
    outcome, cause = sandbox.ask("check", text)
    if outcome != "done":
        raise ArgumentError(f"chat_template is not a valid Jinja template ({cause})")
    return checkpoint.with_given_template(encoded)


def _by_name(listed: list[object]) -> dict[str, str]:
    named = {}
    for entry in listed:
        match entry:
            case {"name": str(name), "template": str(source)}:
                named[name] = source
    return named
