"""The [batch, seq] arrays of ids, labels and masks that callers pass, checked and named."""

from __future__ import annotations

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._errors import DTypeError, ShapeError
from einloom._text.prompts import check_length, check_token_range
from einloom.models._architecture.decoder import Decoder
from einloom.models._architecture.text import TextArchitecture

_AXES = ("batch", "seq")
_IGNORED_LABEL = -100


def named_ids(ids: object, network: TextArchitecture) -> Tensor:
    named = _named(ids, "ids", network.vocab, ignored=None)
    if isinstance(length := named.sizes["seq"], int):
        check_length(length, network.context_length)
    return named


def named_labels(labels: object, ids: Tensor, decoder: Decoder) -> Tensor:
    if isinstance(length := ids.sizes["seq"], int) and length < 2:
        raise ShapeError(f"loss needs at least 2 tokens in each row, one to predict the other; ids has {length}")
    if labels is None:
        return ids
    named = _named(labels, "labels", decoder.vocab, ignored=_IGNORED_LABEL)
    if named.shape != ids.shape:
        raise ShapeError(f"labels {named.shape} must have the shape of ids {ids.shape}; loss does the shifting itself")
    return named


def named_mask(mask: object, ids: Tensor) -> Tensor:
    given = mask if isinstance(mask, Tensor) else el.tensor(mask)
    given = given.transpose(*_AXES) if set(given.names or ()) == set(_AXES) else given
    if given.shape != ids.shape:
        raise ShapeError(
            f"mask {given.shape} must have the shape of ids {ids.shape}, with 1 for a token and 0 for padding"
        )
    return given.unnamed().named(*_AXES).astype("bool")


def _named(values: object, what: str, vocab: int, ignored: int | None) -> Tensor:
    try:
        ids = values if isinstance(values, Tensor) else np.asarray(values)
    except ValueError as error:
        raise ShapeError(f"the rows of {what} differ in length; pad them at the end to [batch, seq]") from error
    if len(ids.shape) != 2:
        raise ShapeError(f"{what} must be [batch, seq], not of shape {ids.shape}; for one sequence pass [{what}]")
    if any(isinstance(extent, int) and extent == 0 for extent in ids.shape):
        raise ShapeError(f"{what} of shape {ids.shape} is empty; give at least one token")
    if ids.dtype.kind not in "iu":
        raise DTypeError(f"{what} must be integers, not {ids.dtype}")

    if isinstance(ids, np.ndarray):
        counted = ids if ignored is None else ids[ids != ignored]
        check_token_range(int(counted.min(initial=0)), int(counted.max(initial=0)), vocab)
        return el.tensor(ids.astype(np.int32), names=_AXES)

    # A tensor's values may not exist yet. Indexing will report those past the vocabulary, but would count a negative
    # one from the end, so it is moved out of range.
    ids = ids.transpose(*_AXES) if set(ids.names or ()) == set(_AXES) else ids.unnamed().named(*_AXES)
    if ids.dtype.name not in ("int32", "int64"):  # a narrow dtype may not hold `vocab`
        ids = ids.astype("int64") if ids.dtype != "uint64" else el.minimum(ids, vocab).astype("int64")
    negative = ids < 0 if ignored is None else (ids < 0) & (ids != ignored)
    return el.where(negative, vocab, ids)
