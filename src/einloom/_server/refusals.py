"""Why a request gets no answer, in each vendor's form."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response

from einloom._engine.sampling import UnsatisfiableError
from einloom._errors import AllocationError, Error, NotFiniteError
from einloom._server.wire import JsonObject, json_response
from einloom._text.prompts import PromptTooLongError

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPIC_PATH = "/v1/messages"


class RefusedError(Exception):
    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    def for_openai(self) -> JsonObject:
        kind = self._kind(_OPENAI_TYPES, "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> JsonObject:
        error: JsonObject = {"type": self._kind(_ANTHROPIC_TYPES, "api_error"), "message": self.message}
        return {"type": "error", "error": error | {"details": {"error_code": self.code}} if self.code else error}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        body = self.for_anthropic() if path.startswith(_ANTHROPIC_PATH) else self.for_openai()
        return json_response(body, self.status, {**_HEADERS.get(self.status, {}), **(headers or {})})

    def _kind(self, by_status: Mapping[int, str], of_our_fault: str) -> str:
        return by_status.get(self.status, "invalid_request_error" if self.status < 500 else of_our_fault)


def unimplemented(param: str, value: Any = None, way_out: str = "leave it out") -> RefusedError:
    """With a `value` if others of that field are implemented."""
    subject = param if value is None else f"{value!r:.60} as {param}"
    return RefusedError(f"einloom does not implement {subject}; {way_out}", param, code="unsupported_parameter")


@contextmanager
def naming(param: str) -> Iterator[None]:
    """Puts what goes wrong down to this field."""
    try:
        yield
    except Error as error:
        refusal = refusal_of(error)
        raise RefusedError(f"{param}: {error}", param, status=refusal.status, code=refusal.code) from None


def refusal_of(error: BaseException) -> RefusedError:
    """For what has gone wrong with one request."""
    match error:
        case RefusedError():
            return error
        case PromptTooLongError():
            return RefusedError(str(error), code="context_length_exceeded")
        case NotFiniteError() | AllocationError() if not isinstance(error, UnsatisfiableError):
            return RefusedError(str(error), status=500)
        case Error():
            return RefusedError(str(error))
    return fault(error)


def fault(error: BaseException) -> RefusedError:
    """For what is not the client's fault. The log gets the place but not the message, which may quote a prompt."""
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    print(f"einloom: a request failed with {kind}, at\n{frames}", end="", file=sys.stderr, flush=True)
    return RefusedError(str(error) if isinstance(error, Error) else f"the server failed with {kind}", status=500)
