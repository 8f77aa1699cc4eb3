"""`einloom eval`."""

from __future__ import annotations

import dataclasses
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from einloom._cli.data_options import data_options
from einloom._cli.options import ModelLoader, chat_template_option, context_option, debug_option, model_options
from einloom._terminal.progress import progress_bar
from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom._training.data.dataset import Dataset
    from einloom._training.data.examples import Example
    from einloom.models._language_model import LanguageModel


@click.command("eval")
@data_options
@click.option("--batch-size", type=click.IntRange(1, 4096), default=4, show_default=True, metavar="N")
@model_options
@context_option
@chat_template_option
@debug_option
def evaluate(
    load_model: ModelLoader, data: Path, columns: dict[str, str], batch_size: int, max_length: int | None
) -> None:
    """Show the loss and perplexity on a data file.

    MODEL is a Hugging Face id, a folder or a GGUF file. The data is read as by finetune. With --adapter, the figures
    are shown before and after it is applied.
    """
    from einloom._training.data.examples import read_dataset
    from einloom._training.data.source import DataSource

    model = load_model.language_model()
    dataset = read_dataset(DataSource(data, columns), model._prompts, max_length)
    note("\n".join(dataset.notes()))
    if load_model.adapter is None:
        click.echo(_score(model, dataset, batch_size))
        return
    # The same tokens, so that the two losses can be compared.
    base = dataclasses.replace(load_model, adapter=None).language_model()
    if max(example.ids.max() for example in dataset.examples) < base._prompts.vocab_size:
        click.echo("before: " + _score(base, dataset, batch_size))
    else:
        note("The data has tokens that the adapter adds, so the model has no loss without it.")
    click.echo("after:  " + _score(model, dataset, batch_size))


def _score(model: LanguageModel, data: Dataset[Example], batch_size: int) -> str:
    from einloom._training.decoders.sft import mean_loss

    with progress_bar("example", len(data.examples)) as advance:
        loss = mean_loss(model, data.examples, batch_size, lambda done: advance(done, ""))
    perplexity = math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)
    return f"loss {loss:.6f}  perplexity {perplexity:.4f}"
