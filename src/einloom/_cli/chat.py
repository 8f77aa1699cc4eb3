"""`einloom chat`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from einloom._cli.answer_options import answer_options, system_option
from einloom._cli.answers import show_answer
from einloom._cli.inputs import from_leader, stdin_bytes, stdin_is_a_terminal
from einloom._cli.options import ModelLoader, debug_option, engine_options, model_options
from einloom._errors import DataError
from einloom._formats.text_file import lines_of
from einloom._launcher import world_size
from einloom._terminal.text import aligned, note

if TYPE_CHECKING:
    from einloom._engine.chat import Conversation
    from einloom._engine.options import Options

_TYPED_COMMANDS = ("/clear", "/help", "/exit", "/bye")
_PIPED_COMMANDS = ("/clear",)  # a script has no use for the others, so there they are turns
_HELP = (
    ("/clear", "forget the conversation, but not --system"),
    ("/exit, /bye, Ctrl-D", "leave"),
    ("//clear", "send the text /clear; so too for the other commands"),
    ("Alt-Enter", "start a new line; so does Esc, then Enter"),
    ("Up, Down, Ctrl-R", "recall or search earlier turns"),
    ("Ctrl-C", "stop an answer, or discard what is typed"),
)


@click.command()
@system_option
@click.option(
    "--history",
    type=click.Path(path_type=Path),
    envvar="EINLOOM_HISTORY",
    show_envvar=True,
    metavar="FILE",
    help="Keep what is typed, for Up to recall in later chats. By default nothing is saved.",
)
@answer_options(max_tokens=1024)
@engine_options
@model_options
@debug_option
def chat(load_model: ModelLoader, system: str | None, history: Path | None, options: Options) -> None:
    """Hold a conversation with a model.

    MODEL is a Hugging Face id, a folder or a GGUF file. Enter sends a turn, and Alt-Enter starts a new line.
    /clear forgets the conversation; Ctrl-C stops an answer; Ctrl-D leaves. With piped input, each line is a turn.
    """
    from einloom._engine.chat import Conversation

    # Ranks cannot agree on where an answer was interrupted, so with them Ctrl-C ends the chat.
    interactive = stdin_is_a_terminal() and world_size() == 1
    entries = _typed_entries(history) if interactive else from_leader(_piped_lines(), "waits for a question")
    commands = _TYPED_COMMANDS if interactive else _PIPED_COMMANDS
    conversation = Conversation(load_model.language_model()._generator, options, system)
    if interactive:
        note("/help lists the commands and keys. Ctrl-C stops an answer; Ctrl-D leaves.")

    for entry in entries:
        command = entry.strip() if entry.strip() in commands else None
        if command in ("/exit", "/bye"):
            break
        if command == "/help":
            note(aligned(_HELP))
        elif command == "/clear":
            conversation.clear()
            note("The conversation starts afresh.")
        elif entry.strip():
            _take_turn(conversation, _unescaped(entry, commands), interactive)


def _take_turn(conversation: Conversation, question: str, interactive: bool) -> None:
    try:
        forgotten = conversation.forgotten
        answer, pieces = conversation.ask(question)
        if conversation.forgotten > forgotten:
            note("The model's context is full, so it forgets the start of the conversation.")
        show_answer(answer, pieces)
    except (DataError, KeyboardInterrupt) as error:
        # A person can try again, but a script's later turns would rest on a gap.
        if not interactive:
            raise
        note(f"einloom: {error}" if isinstance(error, DataError) else "The answer was stopped.")


def _unescaped(entry: str, commands: Collection[str]) -> str:
    """A command with more slashes before it is text, and loses one. Any other entry, such as a path, keeps them."""
    text = entry.strip()
    is_escaped = text.startswith("//") and "/" + text.lstrip("/") in commands
    return entry.replace("/", "", 1) if is_escaped else entry


def _typed_entries(history: Path | None) -> Iterator[str]:
    from einloom._cli.line_editor import LineEditor

    return LineEditor(history and history.expanduser()).entries()


def _piped_lines() -> Iterator[str]:
    """A generator, so that only a rank that reads them touches stdin."""
    yield from lines_of(stdin_bytes(), "stdin")
