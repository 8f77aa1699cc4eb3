"""A helper process for the little programs that checkpoints hold: chat templates and regular expressions.

Neither can reach files or code, but nothing inside one process can keep them from endless work or memory.
"""

from __future__ import annotations

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from einloom._errors import warn

_MAX_SECONDS = 3
_MAX_BYTES = 1 << 30
_OVER_THE_LIMITS = f"it needs over {_MAX_SECONDS} s or {_MAX_BYTES >> 30} GiB"
_SANDBOX = str(Path(__file__).with_name("sandboxed.py"))
# The terminal sends Ctrl-C to the helper too, which is not for it to act on.
_PROGRAM = """
import json, runpy, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:], sandbox, *limits = json.loads(input())
runpy.run_path(sandbox)["serve"](*limits)
"""


class _Helper:
    """Started on first use, and again after it has ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._has_greeted = False
        self._lock = threading.Lock()

    def ask(self, task: str, *arguments: object) -> tuple[str, Any]:
        """See `sandboxed.answer`."""
        with self._lock:
            try:
                self._start()
                if self._is_ready():
                    self._send([task, *arguments])
                    return self._receive() or ("failed", _OVER_THE_LIMITS)
            except BaseException:
                self.stop()  # or the next question would get this one's answer
                raise
        from einloom._text.sandboxed import answer

        warn("cannot start a Python process, so the checkpoint's templates and patterns run with no limit on time")
        return answer(task, *arguments)

    def start_early(self) -> None:
        """So that it imports Jinja while this process does other work."""
        with self._lock:
            try:
                self._start()
            except BaseException:
                self.stop()
                raise

    def _start(self) -> None:
        """Unless it runs. This does not wait for it."""
        if self._process is not None and self._process.poll() is None:
            return
        self.stop()
        if getattr(sys, "frozen", False) or not sys.executable:  # it would start the application again
            return
        command, pipe = [sys.executable, "-I", "-c", _PROGRAM], subprocess.PIPE
        # Not the working folder, which may be the checkpoint's.
        folders = [str(folder) for folder in sys.path if folder]
        self._has_greeted = False
        with suppress(OSError):
            self._process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            self._send([folders, _SANDBOX, _MAX_SECONDS, _MAX_BYTES])

    def _is_ready(self) -> bool:
        if self._process is not None and not self._has_greeted:
            self._has_greeted = self._receive() is not None
        return self._process is not None

    def _send(self, request: object) -> None:
        """The pipes have no buffers for a forked child to flush. If the helper has ended, `_receive` will say so."""
        assert self._process is not None
        sink, unsent = cast(IO[bytes], self._process.stdin), memoryview(json.dumps(request).encode() + b"\n")
        with suppress(OSError, ValueError):
            while unsent:
                unsent = unsent[sink.write(unsent) :]

    def _receive(self) -> Any:
        """None if the helper ends without a reply."""
        assert self._process is not None
        source, reply = cast(IO[bytes], self._process.stdout), bytearray()
        with suppress(OSError, ValueError):
            while not reply.endswith(b"\n") and (part := source.read(1 << 16)):
                reply += part
            return json.loads(reply)
        self.stop()
        return None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()

    def disown(self) -> None:
        """In a forked child, which gets a helper of its own. Marked as ended, this one only has its pipes closed."""
        self._lock = threading.Lock()
        if self._process is not None:
            self._process.returncode = 0
        self.stop()


_helper = _Helper()
ask, start_early = _helper.ask, _helper.start_early
atexit.register(_helper.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helper.disown)
