"""`einloom classify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from einloom._cli.options import ModelLoader, debug_option, model_options
from einloom._cli.text_lines import note_cut_lines, text_lines
from einloom._errors import DataError
from einloom._terminal.text import as_field, counted, harmless, note

if TYPE_CHECKING:
    from einloom.models._image_classifier import ImageClassifier
    from einloom.models._text_encoder import TextEncoder


@click.command()
@model_options
@click.argument("images", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--top", type=click.IntRange(min=1), default=5, metavar="N", help="Labels to show.  [default: 5, or 1 for text]"
)
@debug_option
def classify(load_model: ModelLoader, images: tuple[str, ...], top: int) -> None:
    """Show the likeliest labels of each image, or of each line of text.

    MODEL is a Hugging Face id or a folder. For an image model, each FILE is an image, and one that cannot be read does
    not stop the others. For a text model, each line of FILE, or of stdin for -, gets a line with its label and that
    one's probability.
    """
    from einloom.models._text_encoder import TextEncoder

    model = load_model.classifier()
    if not isinstance(model, TextEncoder):
        return _classify_images(model, images, top)
    is_given = click.get_current_context().get_parameter_source("top") is not ParameterSource.DEFAULT
    return _classify_lines(model, images, top if is_given else 1)


def _classify_lines(model: TextEncoder, files: Sequence[str], top: int) -> None:
    limit, all_cut = model._classifying_reader.max_length, 0
    for file in files:
        with text_lines(file) as lines:
            for results, cut in model._classified(lines, top, lines.place_of):
                for labels in results:
                    click.echo("\t".join(f"{as_field(label)}\t{probability:.4f}" for label, probability in labels))
                all_cut += cut
    note_cut_lines(all_cut, limit)


def _classify_images(model: ImageClassifier, images: Sequence[str], top: int) -> None:
    failures = 0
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
