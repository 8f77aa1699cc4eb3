"""A checkpoint's chat template: from messages to the text of a prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from einloom._errors import CheckpointError, DataError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text import sandbox
from einloom._text.tokenizer_files import read_special_tokens

Message = Mapping[str, Any]

_MAX_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    origin: object

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        if len(self.source) > _MAX_CHARACTERS:
            raise CheckpointError(f"the chat template in {self.origin} is over {_MAX_CHARACTERS:,} characters long")
        variables = {
            **self.special_tokens,
            "messages": [_plain_message(message, number) for number, message in enumerate(messages)],
            "add_generation_prompt": add_generation_prompt,
            "tools": None,
            "documents": None,
        }
        outcome, text = sandbox.ask("render", self.source, variables)
        if outcome == "refused":
            raise DataError(text)
        if outcome == "failed":
            raise CheckpointError(
                f"the chat template in {self.origin} failed ({text}); repair it, or give the prompt as plain text"
            )
        return str(text)


def read_chat_template(checkpoint: Checkpoint) -> ChatTemplate | None:
    """The template of chat_template.jinja, or else that of tokenizer_config.json."""
    if file_names.CHAT_TEMPLATE in checkpoint.documents:
        path = checkpoint.folder / file_names.CHAT_TEMPLATE
        source = checkpoint.documents[file_names.CHAT_TEMPLATE].decode()
    else:
        path = checkpoint.folder / file_names.TOKENIZER_CONFIG
        settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
        named = settings.values.get("chat_template")
        source = _default_of(named) if isinstance(named, list) else settings.text("chat_template", "")
    return ChatTemplate(source, read_special_tokens(checkpoint), path) if source else None


def _default_of(named_templates: list[object]) -> str:
    for entry in named_templates:
        match entry:
            case {"name": "default", "template": str(source)}:
                return source
    return ""


def _plain_message(message: object, number: int) -> Any:
    """A copy made of JSON's types alone, which is what reaches the template."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise DataError(f'message {number} must be like {{"role": "user", "content": "Hello"}}, not {message!r:.80}')
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise DataError(f'message {number} needs a string as its "content", not {message.get("content")!r:.80}')
    try:
        return json.loads(json.dumps({key: value for key, value in message.items() if value is not None}))
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"message {number} may hold only strings, numbers, lists and dicts: {error}") from error
