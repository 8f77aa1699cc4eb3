"""The socket on which the server listens."""

from __future__ import annotations

import ipaddress
import socket
import sys

from einloom._errors import ArgumentError
from einloom._server.limits import MOST_UNREAD_SECONDS


def bind(host: str, port: int) -> socket.socket:
    """Before the models load, so that a port which is taken is found at once. It does not listen yet."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        bound = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host!r}: {error}; give --host an address of this machine") from error
    try:
        if sys.platform != "win32":  # where it would let two servers share the port
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, MOST_UNREAD_SECONDS * 1000)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise _unavailable(host, port, error) from error
    return bound


def listen(bound: socket.socket, backlog: int) -> None:
    try:
        bound.listen(backlog)
    except OSError as error:  # another server was loading too, and was ready first
        host, port, *_ = bound.getsockname()
        raise _unavailable(host, port, error) from error


def _unavailable(host: str, port: int, error: OSError) -> ArgumentError:
    return ArgumentError(f"cannot listen on {host}, port {port}: {error.strerror}; see --host and --port")


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def url_of(bound: socket.socket) -> str:
    address, port, *_ = bound.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
