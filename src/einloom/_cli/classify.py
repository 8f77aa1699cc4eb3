"""`einloom classify`."""

from __future__ import annotations

import click

from einloom._cli.options import ModelLoader, debug_option, model_options
from einloom._cli.terminal import counted, harmless, note
from einloom._errors import DataError


@click.command()
@model_options
@click.argument("images", nargs=-1, required=True, metavar="IMAGE...")
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, metavar="N", help="Labels to show.")
@debug_option
def classify(load_model: ModelLoader, images: tuple[str, ...], top: int) -> None:
    """Show the likeliest labels of each IMAGE.

    MODEL is a Hugging Face id or a folder. An image that cannot be read does not stop the others.
    """
    model, failures = load_model.image_classifier(), 0
    for image in images:
        try:
            labels = model.classify(image, top)
        except DataError as error:
            if len(images) == 1:
                raise
            note(f"einloom: {error}")
            failures += 1
            continue
        click.echo(harmless("\n".join([image, *(f"  {probability:.4f}  {label}" for label, probability in labels)])))
    if failures:
        raise DataError(f"{counted(failures, 'image')} of {len(images)} could not be classified")
