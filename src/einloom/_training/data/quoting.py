"""How a message quotes a user's columns and values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

FIELDS = (
    *("text", "prompt", "completion", "messages", "conversations", "system", "tools", "chat_template_kwargs"),
    *("instruction", "input", "output", "history", "question", "chosen", "rejected"),
    *("text_pair", "label", "anchor", "positive", "negative"),
)

_MOST_NAMES_SHOWN = 20


def option(field: str, column: object) -> str:
    """As it would be typed."""
    given = f"{field}={column}"
    return f"--column {given}" if re.fullmatch(r"[\w=.-]+", given) else f"--column {quoted(given)}"


def quoted(name: object) -> str:
    return json.dumps(f"{name!s:.60}", ensure_ascii=not str(name).isprintable())


def listed(names: Iterable[object]) -> str:
    shown = [quoted(name) for name in names]
    more = len(shown) - _MOST_NAMES_SHOWN
    return ", ".join(shown[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "") or "none"


def brief(value: object) -> str:
    """The start of a value, for a message."""
    try:
        start = f"{json.dumps(value, ensure_ascii=False):.40}"
        return start if start.isprintable() else f"{json.dumps(value):.40}"
    except (TypeError, ValueError, RecursionError):
        return f"a value of type {type(value).__name__}"
