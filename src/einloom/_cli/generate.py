"""`einloom generate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from einloom._cli.answers import show_answer
from einloom._cli.options import ModelLoader, debug_option, decoding_options, engine_options, model_options
from einloom._cli.terminal import note

if TYPE_CHECKING:
    from einloom._engine.options import Options


@click.command()
@model_options
@engine_options
@click.argument("prompt")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@decoding_options(max_tokens=256)
@debug_option
def generate(load_model: ModelLoader, prompt: str, raw: bool, options: Options) -> None:
    """Stream a model's answer to PROMPT.

    MODEL is a Hugging Face id, a folder or a GGUF file. The answer goes to stdout, and everything else to stderr.
    """
    generator = load_model.language_model()._generator
    generator.prompts.require_tokenizer()
    if not raw and generator.prompts.chat_template is None:
        note("This model has no chat template, so it continues the prompt as it is.")
        raw = True
    request = generator.begin(prompt if raw else [{"role": "user", "content": prompt}], options)
    note(show_answer(request.answer, generator.stream(request)))
