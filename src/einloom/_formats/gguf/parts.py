"""A model that is split over several GGUF files. The first has the metadata, and each has some of the tensors."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._formats.gguf.file import GgufFile, GgufTensor, read_gguf_file, read_whole_metadata
from einloom._formats.gguf_names import PartName

_INDEX, _PARTS, _TENSORS = "split.no", "split.count", "split.tensors.count"


def read_all_parts(path: Path) -> GgufFile:
    """The whole model, from any of its parts or from a file that is not split. Its path is the first part's."""
    given = read_gguf_file(path, skips_long_texts=True)
    total = int(Settings(given.metadata, path).real(_PARTS, 0))
    if total <= 1:  # joining the parts leaves a count of 0
        return given
    name = PartName.of(path.name)
    if name is None or name.total != total:
        raise CheckpointError(
            f"{path} is one of {total:,} parts, which are found by their names; "
            f"give them back names such as model-00001-of-{total:05}.gguf"
        )
    paths = [path.with_name(name.sibling(number)) for number in range(1, total + 1)]
    if missing := [other for other in paths if not os.path.isfile(other)]:
        more = f", and so are {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise CheckpointError(f"{missing[0]} is missing{more}; put all {total:,} parts of the model in one folder")
    parts = [given if other == path else read_gguf_file(other, skips_long_texts=True) for other in paths]
    for index, part in enumerate(parts):
        _check_place(part, index, total)
        _check_same_model(part, parts[0])
    return replace(parts[0], tensors=_joined_tensors(parts))


def _check_place(part: GgufFile, index: int, total: int) -> None:
    own_index, own_total = part.metadata.get(_INDEX), part.metadata.get(_PARTS)
    if type(own_index) is not int or type(own_total) is not int or own_total <= 1:
        _refuse(f"{part.path} is not a part of a split model")
    if (own_index, own_total) != (index, total):
        _refuse(f"{part.path} is named as part {index + 1} of {total}, but holds part {own_index + 1} of {own_total}")


def _check_same_model(part: GgufFile, first: GgufFile) -> None:
    if part is first:
        return
    own, usual = part.metadata, first.metadata
    if part.has_skipped_texts:
        own, usual = read_whole_metadata(part), read_whole_metadata(first)
    for key, value in own.items():
        if key != _INDEX and usual.get(key, value) != value:
            _refuse(f"{part.path} and {first.path.name} are parts of different models, since their {key!r} differs")


def _joined_tensors(parts: list[GgufFile]) -> dict[str, GgufTensor]:
    tensors: dict[str, GgufTensor] = {}
    for part in parts:
        for name, tensor in part.tensors.items():
            if name in tensors:
                _refuse(
                    f"{part.path} and {tensors[name].path.name} both hold {name!r}, so they are of different splits"
                )
            tensors[name] = tensor
    first = parts[0]
    if (expected := Settings(first.metadata, first.path).size(_TENSORS, len(tensors))) != len(tensors):
        held = ", ".join(f"{len(part.tensors):,} in {part.path.name}" for part in parts)
        _refuse(f"{first.path} is of a model with {expected:,} tensors, but its parts have {len(tensors):,} ({held})")
    return tensors


def _refuse(cause: str) -> NoReturn:
    raise CheckpointError(f"{cause}; fetch the model's parts again")
