"""How `generate` puts a prompt to the model: in the chat template, or as it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from einloom._records import record
from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom._engine.options import Options
    from einloom._text.messages import Message
    from einloom._text.prompts import PromptEncoder


@record
class Framing:
    raw: bool
    system: str | None

    def fitted_to(self, prompts: PromptEncoder, options: Options) -> Framing:
        """Raw for a model without a chat template, unless a flag needs one."""
        prompts.require_tokenizer()
        if self.system is not None or options.template_args:
            prompts.require_chat_template()
        if self.raw or prompts.chat_template is not None:
            return self
        note("This model has no chat template, so it continues the prompt as it is.")
        return replace(self, raw=True)

    def framed(self, prompt: str | Sequence[Message]) -> str | Sequence[Message]:
        if self.raw:
            return prompt
        messages = as_messages(prompt)
        if self.system is None or has_system_message(messages):
            return messages
        return [{"role": "system", "content": self.system}, *messages]


def as_messages(prompt: str | Sequence[Message]) -> Sequence[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def has_system_message(messages: Sequence[Message]) -> bool:
    return messages[0]["role"] in ("system", "developer")
