"""A classifier's labels, for texts and for images, as in Transformers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from einloom._formats.config import Settings

REGRESSION, ONE_LABEL, ANY_LABELS = "regression", "single_label_classification", "multi_label_classification"


def ranked_labels(logits: NDArray[np.float32], config: Settings, top: int) -> list[list[tuple[str, float]]]:
    """For each row, the best labels with their probabilities, or for a regression their values."""
    config.allow_only("problem_type", REGRESSION, ONE_LABEL, ANY_LABELS)
    names = config.section("id2label")
    return [[(_name(names, index), value) for index, value in row] for row in _likeliest(logits, config, top)]


def label_names(config: Settings, count: int) -> list[str]:
    return [_name(config.section("id2label"), index) for index in range(count)]


def _name(names: Settings, index: int) -> str:
    """A model that was trained on numbered classes may have those numbers for names."""
    name = names.values.get(str(index))
    return str(name) if isinstance(name, int) else names.text(str(index), f"LABEL_{index}")


def _likeliest(logits: NDArray[np.float32], config: Settings, top: int) -> list[list[tuple[int, float]]]:
    """For each row, the numbers of the best labels with their probabilities, or for a regression their values."""
    problem, values = config.text("problem_type", ONE_LABEL), logits.astype(np.float64)
    if problem != REGRESSION:
        are_independent = problem == ANY_LABELS or logits.shape[1] == 1
        total = np.logaddexp(0, values) if are_independent else np.logaddexp.reduce(values, axis=1, keepdims=True)
        values = np.exp(values - total)
    orders = np.argsort(-logits, axis=1, kind="stable")[:, :top]
    return [[(int(index), float(row[index])) for index in order] for row, order in zip(values, orders)]


def numbered_labels(own_class: str, ending: str, count: int) -> dict[str, object]:
    """What a config must say of an adapter's head, which does not name its labels. The base's no longer apply."""
    labels = [f"LABEL_{number}" for number in range(count)]
    return {"architectures": [class_with(own_class, ending)], "num_labels": count, **label_tables(labels)}


def class_with(own_class: str, ending: str) -> str:
    """The family's class in Transformers that has another head, or with "Model" none."""
    return own_class.partition("For")[0].removesuffix("Model").removesuffix("LMHead") + ending


def label_tables(labels: Sequence[str]) -> dict[str, object]:
    return {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }
