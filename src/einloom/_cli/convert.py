"""`einloom convert`."""

from __future__ import annotations

from pathlib import Path

import click

from einloom._cli.options import chat_template_option, debug_option, quantize_option, revision_option
from einloom._errors import CheckpointError
from einloom._terminal.progress import progress_bar
from einloom._terminal.text import note


@click.command()
@click.argument("model")
@click.option("--out", type=click.Path(path_type=Path), required=True, metavar="FILE.gguf", help="The file to write.")
@quantize_option
@click.option("--adapter", metavar="DIR", help="A LoRA adapter in PEFT's format, to merge first.")
@revision_option
@chat_template_option
@debug_option
def convert(
    model: str, out: Path, quantize: str | None, adapter: str | None, revision: str | None, chat_template: str | None
) -> None:
    """Write a GGUF file for llama.cpp or Ollama.

    MODEL is a Hugging Face id, a folder or a GGUF file, of a language model that llama.cpp has.
    Without --quantize, the weights stay as they are.
    """
    from einloom._formats.sources import open_config
    from einloom.models import load
    from einloom.models._gguf.hyperparameters import require_writable
    from einloom.models._quantising import check_format
    from einloom.models._registry import read_architecture

    check_format(quantize)
    if not (out := out.expanduser()).name.lower().endswith(".gguf"):
        raise CheckpointError(f"--out must name a .gguf file, not {out}; `einloom merge` writes a folder")
    if out.is_dir():
        raise CheckpointError(f"{out} is a folder; use another --out")
    config, _ = open_config(model, revision)  # so that the weights of another family are not downloaded in vain
    require_writable(read_architecture(config), config, model)

    loaded = load(model, adapter=adapter, revision=revision, chat_template=chat_template)
    export = loaded._as_gguf(quantize)
    with progress_bar("tensor", len(export.tensors)) as advance:
        export.write(out, advance)
    note(f"Wrote {out} ({out.stat().st_size / 1e6:,.0f} MB).")
