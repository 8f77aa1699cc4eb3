"""Which of a model's matrices are held in which block format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from einloom._errors import ArgumentError
from einloom._formats.safetensors import StoredTensor
from einloom._storage.block_formats import BLOCK, WORDS
from einloom.models._architecture.base import Architecture

# Four bits in the embedding and the head would cost more accuracy than they do in all the blocks together.
_OUTER_FORMAT = "q8_0"


class Quantised(NamedTuple):
    format: str
    depth_last: bool  # whether the blocks run along the stored matrix's rows


def check_format(quantize: object) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in WORDS):
        raise ArgumentError(f"quantize must be {' or '.join(WORDS)}, not {quantize!r}")


def choose_formats(
    architecture: Architecture, quantize: str | None, stored: Mapping[str, StoredTensor]
) -> dict[str, Quantised]:
    """By parameter. A matrix that is stored in blocks may be narrowed, but is never widened."""
    chosen = {}
    for layer in architecture.matrices():
        name = f"{layer.name}.weight"
        (depth,) = (layer.outputs if layer.is_embedding else layer.inputs).values()
        wanted = quantize and (quantize if layer.in_block else _OUTER_FORMAT)
        formats = [format_ for format_ in (stored[name].block_format if name in stored else None, wanted) if format_]
        if formats and depth % BLOCK == 0 and name not in architecture.aliases:
            chosen[name] = Quantised(min(formats, key=WORDS.__getitem__), not layer.inputs_first)
    return chosen


def quantised_as(architecture: Architecture, formats: Mapping[str, Quantised]) -> Architecture:
    return replace(architecture, weights_per_block=BLOCK if formats else 1)
