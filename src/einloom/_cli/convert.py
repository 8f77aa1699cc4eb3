"""`einloom convert`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from einloom._cli.options import chat_template_option, debug_option, quantize_option, revision_option
from einloom._errors import CheckpointError, warn
from einloom._terminal.progress import progress_bar
from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom._formats.checkpoint import Checkpoint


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
    if adapter and _is_quantised(loaded._checkpoint):
        # Such weights lie on their format's grid, so an update of less than half a step is rounded away whole.
        warn(
            f"{model} is quantised, and quantising it again can lose most of what the adapter learnt; convert the "
            "unquantised model, or use `einloom merge` and convert its folder with --quantize q8_0"
        )
    with progress_bar("tensor", len(export.tensors)) as advance:
        export.write(out, advance)
    note(f"Wrote {out} ({out.stat().st_size / 1e6:,.0f} MB).")


def _is_quantised(checkpoint: Checkpoint) -> bool:
    from einloom._formats.gguf.checkpoint import GgufCheckpoint

    tensors = checkpoint.tensors.values() if isinstance(checkpoint, GgufCheckpoint) else ()
    return any(tensor.block_format or tensor.is_converted for tensor in tensors)
