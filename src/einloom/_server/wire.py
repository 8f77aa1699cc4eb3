"""JSON and server-sent events, as bytes. Both are ASCII, so no text can end a line or fail to be encoded."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from starlette.responses import Response

JsonObject = dict[str, Any]
StreamEvent = JsonObject | str

KEEP_ALIVE = b": keep-alive\n\n"
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: JsonObject, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    members = (f"{_encode(name)}:{_in_parts(value)}" for name, value in body.items())
    return Response("{" + ",".join(members) + "}", status, headers, "application/json")


def _in_parts(value: object) -> str:
    """The encoder keeps the GIL, so a list of choices or vectors goes through it an item at a time."""
    return f"[{','.join(_encode(item) for item in value)}]" if isinstance(value, list | tuple) else _encode(value)


def is_writable(value: object) -> bool:
    """Python reads NaN and infinities, but JSON does not have them."""
    try:
        _encode(value)
    except ValueError:
        return False
    return True


def event_bytes(events: Iterable[StreamEvent]) -> bytes:
    return "".join(map(_event_text, events)).encode()


def _event_text(event: StreamEvent) -> str:
    """An event that has a type is also named by it."""
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_encode(event)}\n\n"
