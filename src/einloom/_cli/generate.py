"""`einloom generate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from einloom._cli.answer_options import answer_options, system_option
from einloom._cli.answers import show_answer
from einloom._cli.framing import Framing
from einloom._cli.inputs import stdin_bytes, stdin_is_a_terminal
from einloom._cli.options import ModelLoader, debug_option, engine_options, model_options
from einloom._errors import DataError
from einloom._formats.text_file import decode
from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom._engine.options import Options


@click.command()
@model_options
@engine_options
@click.argument("prompt", required=False)
@click.option("--batch", metavar="FILE.jsonl", help="Answer each prompt of this file, or of stdin for -.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@system_option
@answer_options(max_tokens=256)
@debug_option
def generate(
    load_model: ModelLoader, prompt: str | None, batch: str | None, raw: bool, system: str | None, options: Options
) -> None:
    """Stream a model's answer to PROMPT, or answer a file of prompts.

    MODEL is a Hugging Face id, a folder or a GGUF file. If PROMPT is - or left out, it is read from stdin.
    The answer goes to stdout, and everything else to stderr.

    With --batch, each line is a JSON string, or an object with "prompt" or "messages" and any options of its own,
    such as {"id": 7, "prompt": "Hello", "max_tokens": 20}. The results are JSON lines, in the same order.
    """
    if raw and (system is not None or options.template_args):
        raise click.UsageError("--system and --template-args go to the chat template, which --raw leaves out")
    if batch is not None and prompt is not None:
        raise click.UsageError("give either PROMPT or --batch, not both")
    if batch is None and prompt is None and stdin_is_a_terminal():
        raise click.UsageError("give a PROMPT, pipe one to stdin, or name a file of them with --batch")

    if batch is not None:
        from einloom._cli.batch import answer_file

        answer_file(batch, load_model, options, Framing(raw, system))
        return
    if prompt is None or prompt == "-":
        prompt = _prompt_from_stdin()
    generator = load_model.language_model()._generator
    framing = Framing(raw, system).fitted_to(generator.prompts, options)
    request = generator.begin(framing.framed(prompt), options)
    note(show_answer(request.answer, generator.stream(request)))


def _prompt_from_stdin() -> str:
    """Without its last line end, so that `echo TEXT |` means the same as the argument TEXT."""
    from einloom._distributed.job import job

    ranks = job()
    content = ranks.exchange("reads the prompt", stdin_bytes().read() if ranks.leads else b"")[0]
    prompt = decode(content, "stdin").removesuffix("\n")
    if not prompt:
        raise DataError("stdin is empty; give a PROMPT, or pipe one to the command")
    return prompt
