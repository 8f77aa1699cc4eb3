"""Who may call. With a key, whoever has it. Without one, any program, but no other site's page in a browser."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from einloom._records import record
from einloom._server.refusals import RefusedError

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+?)\.?)(?::[0-9]*)?")
_KEYED_PATHS = "/v1/"
# No public DNS server answers for these, so no stranger can point one at this machine.
_PRIVATE_ENDINGS = (".local", ".internal", ".home.arpa")


@record
class AccessRules:
    host: str  # as it was given
    is_loopback: bool
    key: str | None = None
    origins: Sequence[str] = ()  # of other sites' pages that may call

    def check(self, path: str, headers: Headers) -> None:
        if self.key is None:
            self._check_site(headers)
        elif path.startswith(_KEYED_PATHS) and not _has_key(headers, self.key):
            message = "this server needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise RefusedError(message, status=401, code="invalid_api_key")

    def _check_site(self, headers: Headers) -> None:
        """A site can point its own name at this machine, and is then of the same origin. But Host shows that name."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_our_host(host):
            message = f"without --api-key, this server does not answer to the name {host!r:.80}; use its address"
            raise RefusedError(message, status=403, code="host_not_allowed")
        if origin is None or "*" in self.origins or origin in (f"http://{host}", f"https://{host}", *self.origins):
            return
        message = f"pages of {origin!r:.80} may not call this server; start it with --cors and that origin"
        raise RefusedError(message, status=403, code="origin_not_allowed")

    def _is_our_host(self, host: str) -> bool:
        if not (parts := _HOST.fullmatch(host)):
            return False
        name = parts["address"] or parts["name"]
        if _is_address(name) or name in ("localhost", self.host.lower()) or name.endswith(".localhost"):
            return True
        is_private = "." not in name or name.endswith(_PRIVATE_ENDINGS) or name == socket.gethostname().lower()
        return is_private and not self.is_loopback


class AccessGuard:
    def __init__(self, app: ASGIApp, rules: AccessRules) -> None:
        self._app, self._rules = app, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._rules.check(scope["path"], Headers(scope=scope))
        except RefusedError as refusal:
            app = refusal.response(scope["path"])
        await app(scope, receive, send)


def _has_key(headers: Headers, key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return any(hmac.compare_digest(candidate.encode(), key.encode()) for candidate in offered)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
