"""Which of a model's matrices are held in which block format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from einloom._errors import ArgumentError
from einloom._formats.safetensors import StoredTensor
from einloom._storage.block_table import FORMATS, SHORTEST_BLOCK
from einloom.models._architecture.base import Architecture
from einloom.models._mixes import MIXES, mixed_formats


class Quantised(NamedTuple):
    format: str
    depth_last: bool  # whether the blocks run along the stored matrix's rows


def check_format(quantize: object) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in MIXES):
        *others, last = MIXES
        raise ArgumentError(f"quantize must be {', '.join(others)} or {last}, not {quantize!r}")


def choose_formats(
    architecture: Architecture, quantize: str | None, stored: Mapping[str, StoredTensor]
) -> dict[str, Quantised]:
    """By parameter. A matrix that is stored in blocks may be narrowed, but is never widened."""
    wanted, chosen = mixed_formats(architecture, quantize), {}
    for layer in architecture.matrices():
        name = layer.weight
        own = stored[name].block_format if name in stored and name not in architecture.aliases else None
        # Of two that are equally wide, the stored one comes first, since quantising again would only add error.
        formats = [format_ for format_ in (FORMATS[own] if own else None, wanted.get(name)) if format_]
        if formats:
            narrowest = min(formats, key=lambda format_: format_.bits_per_weight)
            chosen[name] = Quantised(narrowest.name, not layer.inputs_first)
    return chosen


def quantised_as(architecture: Architecture, formats: Mapping[str, Quantised]) -> Architecture:
    """Shards divide a layer's inputs unless those are the hidden state, and must not cut through their blocks."""
    if not formats:
        return replace(architecture, weights_per_block=1)
    divided = [layer.weight for layer in architecture.matrices() if "embed" not in layer.inputs]
    blocks = [FORMATS[formats[name].format].block for name in divided if name in formats]
    return replace(architecture, weights_per_block=max(blocks, default=SHORTEST_BLOCK))
