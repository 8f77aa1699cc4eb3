"""`einloom chat`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from einloom._cli.answers import show_answer
from einloom._cli.options import ModelLoader, debug_option, decoding_options, engine_options, model_options
from einloom._cli.terminal import note
from einloom._errors import DataError
from einloom._formats.text_file import lines_of

if TYPE_CHECKING:
    from einloom._engine.options import Options


@click.command()
@model_options
@engine_options
@decoding_options(max_tokens=1024)
@debug_option
def chat(load_model: ModelLoader, options: Options) -> None:
    """Hold a conversation with a model.

    MODEL is a Hugging Face id, a folder or a GGUF file. Each line of input is a turn.
    Ctrl-C stops an answer; Ctrl-D leaves.
    """
    from einloom._engine.chat import Conversation

    generator = load_model.language_model()._generator
    conversation, processes = Conversation(generator, options), generator.processes
    # Ranks cannot agree on where an answer was interrupted, so with them Ctrl-C ends the chat.
    interactive = sys.stdin.isatty() and not processes.is_distributed
    lines = iter(()) if not processes.leads else _typed_lines() if interactive else lines_of(sys.stdin.buffer, "stdin")
    while (question := processes.exchange("waits for a question", next(lines, None))[0]) is not None:
        if not question.strip():
            continue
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


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() line editing and history)

    note("Ctrl-C stops an answer; Ctrl-D leaves.")
    while True:
        # input() prompts on stdout, which should hold only the answers when it is redirected.
        on_screen = sys.stdout.isatty()
        if not on_screen:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " if on_screen else "")
        except EOFError:
            note("")
            return
