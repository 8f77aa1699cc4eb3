"""`einloom merge`."""

from __future__ import annotations

from pathlib import Path

import click

from einloom._cli.options import chat_template_option, debug_option, family_option, revision_option
from einloom._errors import CheckpointError
from einloom._terminal.text import note


@click.command()
@click.argument("model")
@click.argument("adapter")
@click.option("--out", type=click.Path(path_type=Path), required=True, metavar="DIR", help="A new or empty folder.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Store every weight in this.  [default: adapted ones in float32, the others as they are]",
)
@revision_option
@family_option
@chat_template_option
@debug_option
def merge(
    model: str, adapter: str, out: Path, dtype: str | None, revision: str | None, chat_template: str | None
) -> None:
    """Fold a LoRA adapter into a model's weights.

    MODEL is a Hugging Face id, a folder or a GGUF file, and ADAPTER a folder in PEFT's format.
    """
    from einloom._storage.dtypes import as_dtype
    from einloom._training.run_folder import is_occupied
    from einloom.models import load

    if is_occupied(out := out.expanduser()):
        raise CheckpointError(f"{out} is not empty; use another --out")
    adapted = load(model, adapter=adapter, revision=revision, chat_template=chat_template)
    adapted._save(out, None if dtype is None else as_dtype(dtype))
    note(f"Wrote the model to {out}.")
