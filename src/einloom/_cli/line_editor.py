"""Reading what a person types or pastes, with editing and history."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from einloom._errors import DataError

_PROMPT = "> "


class LineEditor:
    """For a stdin that is a terminal. The history is in memory, and in `history_file` if there is one."""

    def __init__(self, history_file: Path | None) -> None:
        self._history_file = history_file
        newest_first = list(_private_history(history_file).load_history_strings()) if history_file else []
        self._history = InMemoryHistory(newest_first[::-1])

    def entries(self) -> Iterator[str]:
        """Each may have several lines. They end with Ctrl-D."""
        # Stdout should hold only the answers when it is redirected.
        screen = next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)
        with suppress(EOFError):
            for entry in self._edited(screen) if screen else _unedited():
                if self._history_file and entry.strip():
                    # Bytes that the terminal's encoding lacks arrive as surrogates, which a file cannot hold.
                    _private_history(self._history_file).store_string(entry.encode(errors="replace").decode())
                yield entry

    def _edited(self, screen: TextIO) -> Iterator[str]:
        output = create_output(screen)
        if isinstance(output, Vt100_Output):
            # Only menus need the cursor's position, and asking for it stalls a terminal that does not reply.
            output.enable_cpr = False
        # Given the output itself, a session would not allow for TERM=dumb.
        with create_app_session(output=output):
            session = PromptSession[str](
                FormattedText([("bold ansicyan", _PROMPT)]),
                prompt_continuation=lambda width, _line, wraps: "" if wraps else " " * width,
                input_processors=[TabsProcessor(char1=" ", char2=" ")],  # only as they are shown
                history=self._history,
                key_bindings=_keys(),
                enable_suspend=True,
            )
        while True:
            yield session.prompt()


def _unedited() -> Iterator[str]:
    """With no screen to draw on, the terminal's own echo has to do."""
    while True:
        print(_PROMPT, end="", file=sys.stderr, flush=True)
        yield input()


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter", filter=~is_searching)
    @keys.add("escape", "c-j", filter=~is_searching)  # some terminals send this for Enter
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching & Condition(lambda: bool(get_app().current_buffer.text)))
    def discard(event: KeyPressEvent) -> None:
        event.app.exit(result="", style="class:aborting")

    return keys


def _private_history(path: Path) -> FileHistory:
    """A new file can be read by its owner alone."""
    try:
        path.touch(mode=0o600)
        path.open("ab+").close()
    except OSError as error:
        raise DataError(f"cannot keep the history in {path}: {error.strerror}") from error
    return FileHistory(path)
