"""Which labels a classifier gets, and in what order."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from einloom._errors import DataError
from einloom._formats import file_names
from einloom._terminal.text import note
from einloom.models._architecture.encoder import Encoder
from einloom.models._labels import ONE_LABEL, label_names
from einloom.models._whole_texts import WholeTextModel

MOST_LABELS = 100_000
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?", re.ASCII)
_LISTED = 8


class HeadLabels(NamedTuple):
    names: list[str]  # by the rows of the last layer
    keeps_last_layer: bool  # the model's own, whose rows mean these


def choose_labels(
    model: WholeTextModel[Any], trained: Collection[str], held_out: Collection[str], is_split: bool
) -> HeadLabels:
    """`is_split` says that the held-out texts were drawn from the same data as the others."""
    given = {*trained, *held_out} if is_split else set(trained)
    names = _own_labels_as_given(model, given)
    labels = HeadLabels(names or _new_labels(model, given), keeps_last_layer=names is not None)
    if unknown := set(held_out) - set(labels.names):
        raise DataError(
            f"the held-out data has {_listed(unknown)}, which the training data lacks; it has "
            f"{_listed(trained)}. Add examples of every label, or leave those texts out"
        )
    if unlearnt := set(labels.names) - set(trained):
        note(f"No text that is trained on has {_listed(unlearnt)}, which the classifier will learn never to give.")
    return labels


def _own_labels_as_given(model: WholeTextModel[Any], given: set[str]) -> list[str] | None:
    """Those of the model's classifier, if it has all that are given: so spelt, in another case, or by their numbers."""
    config = model._checkpoint.settings(file_names.CONFIG)
    own = label_names(config, _label_count(model))
    if len(set(own)) < max(len(own), 2) or config.text("problem_type", ONE_LABEL) != ONE_LABEL:
        return None
    if given <= set(own):
        return own
    by_case = {name.casefold(): name for name in given}
    respelt = [by_case.get(name.casefold(), name) for name in own]
    numbers = [str(number) for number in range(len(own))]
    if given <= set(respelt) and len(set(respelt)) == len(own):
        return respelt
    if given == set(numbers):
        note(f"The labels are read as the numbers of the classifier's own, which were {_listed_in_order(own)}.")
        return numbers
    return None


def _new_labels(model: WholeTextModel[Any], given: set[str]) -> list[str]:
    names = _in_order(given)
    if len(names) < 2:
        raise DataError(f"every text has {_listed(names)}, and a classifier needs at least two to tell apart")
    if len(names) > MOST_LABELS:
        raise DataError(
            f"the data has {len(names):,} labels, over the limit of {MOST_LABELS:,}; is it the right column?"
        )
    if count := _label_count(model):
        own = label_names(model._checkpoint.settings(file_names.CONFIG), count)
        note(f"The model's classifier for {_listed(own)} gets a new last layer, which picks one of {_listed(names)}.")
    return names


def _label_count(model: WholeTextModel[Any]) -> int:
    return model._architecture.labels if isinstance(model._architecture, Encoder) else 0


def _in_order(names: Collection[str]) -> list[str]:
    """Numbers come first, by their values."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    return sorted(numbers, key=lambda name: (Decimal(name), name)) + sorted(set(names) - set(numbers))


def _listed(names: Collection[str]) -> str:
    return f"the label{'s' * (len(names) > 1)} {_listed_in_order(_in_order(names))}"


def _listed_in_order(names: Sequence[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_LISTED])
    return shown + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")
