"""Giving a text encoder its classifier, from its checkpoint or from an adapter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.documents import as_document
from einloom._formats.peft import PREFIX, is_for_classifying
from einloom._formats.safetensors import StoredTensor
from einloom.models._adapter import Adapter
from einloom.models._architecture.encoder import Encoder
from einloom.models._architecture.naming import is_in_a_tower
from einloom.models._labels import ONE_LABEL, class_with, label_tables, numbered_labels
from einloom.models._params import Mapped, stored_weight
from einloom.models._sentence_modules import without_pipeline
from einloom.models._stored_adapter import adapt_params

_ON_LABELS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
_CLASS_ENDING = "ForSequenceClassification"


def with_classifier(checkpoint: Checkpoint, body: Mapped) -> tuple[Adapter | None, Checkpoint, Mapped]:
    """The model with its head, and with the checkpoint's adapter on both. Raises if it has no head that can run."""
    encoder, stored, config = body.architecture, checkpoint.adapter, checkpoint.settings(file_names.CONFIG)
    assert isinstance(encoder, Encoder)
    own_labels, new_labels = _labels_in(config), 0
    if stored is not None and is_for_classifying(stored):
        # Such an adapter has its own copy of the last layer, with a row for each label.
        last = encoder.with_classifier(1).head.layers[-1].weight
        if (tensor := stored.tensors.get(PREFIX + last)) and tensor.shape:
            new_labels = tensor.shape[0]
        elif not own_labels:
            raise CheckpointError(f"the adapter has no {last!r}")
    if not (own_labels or new_labels):
        raise CheckpointError(f"its config names no ...{_CLASS_ENDING} among its architectures")
    mapped = _with_stored_head(body, encoder.with_classifier(new_labels or own_labels), is_optional=bool(new_labels))
    if stored is not None and new_labels and file_names.ADAPTER_LABELS in stored.documents:
        checkpoint, mapped = as_named_classifier(checkpoint, mapped, _adapters_labels(checkpoint, new_labels))
    elif new_labels not in (0, own_labels):
        checkpoint = checkpoint.with_config(numbered_labels(class_stem(config, encoder), _CLASS_ENDING, new_labels))
    adapter = None
    if stored is not None:
        adapter, checkpoint, mapped = adapt_params(checkpoint, stored, mapped)
    if missing := [name for name, _ in mapped.architecture.param_shapes() if name not in mapped.params]:
        raise CheckpointError(f"its weights lack {missing[0]!r}")
    return adapter, checkpoint, mapped


def as_named_classifier(checkpoint: Checkpoint, mapped: Mapped, labels: Sequence[str]) -> tuple[Checkpoint, Mapped]:
    """In the form that Transformers saves one, with nothing left by which a loader would take it for what it was."""
    encoder, config = mapped.architecture, checkpoint.settings(file_names.CONFIG)
    assert isinstance(encoder, Encoder)
    values = without_labels(config) | label_tables(labels) | {"problem_type": ONE_LABEL}
    values["architectures"] = [class_stem(config, encoder) + _CLASS_ENDING]
    documents = without_pipeline(checkpoint.documents) | {file_names.CONFIG: as_document(values)}
    documents.pop(file_names.ADAPTER_LABELS, None)

    head, root = dict(encoder.head.shapes()), encoder.family.root
    names = {name: stored for name, stored in mapped.stored_names.items() if name not in head}
    if not encoder.is_multimodal:
        names = {name: root + stored.removeprefix(root) for name, stored in names.items()}
    towers = {name: tensor for name, tensor in mapped.other_heads.items() if is_in_a_tower(name)}
    return replace(checkpoint, documents=documents), Mapped(encoder, mapped.params, names, towers)


def without_labels(config: Settings) -> dict[str, object]:
    return {key: value for key, value in config.values.items() if key not in _ON_LABELS}


def class_stem(config: Settings, encoder: Encoder) -> str:
    """How Transformers' classes for this model start. Those without "Text" may be a multimodal relative's."""
    stem = class_with(next(iter(config.texts("architectures")), type(encoder.family).__name__), "")
    return stem.removesuffix("Text") + "Text" if config.text("model_type").endswith("_text") else stem


def _adapters_labels(checkpoint: Checkpoint, count: int) -> list[str]:
    document = checkpoint.settings(file_names.ADAPTER_LABELS)
    if len(labels := document.texts("labels")) != count:
        document.invalid("labels", f"a name for each of the {count} labels of the adapter's head")
    return labels


def _labels_in(config: Settings) -> int:
    if not any(name.endswith(_CLASS_ENDING) for name in config.texts("architectures")):
        return 0
    return len(config.section("id2label").values) or config.size("num_labels", 2)


def _with_stored_head(body: Mapped, encoder: Encoder, is_optional: bool) -> Mapped:
    """If an adapter brings a head, a stored weight of another shape is one that it replaces."""
    params, stored_names, others = dict(body.params), dict(body.stored_names), dict(body.other_heads)
    for name, axes in encoder.head.shapes():
        spelling = next((each for each in encoder.names.spellings(name) if each in others), None)
        if spelling is not None:
            weight: StoredTensor = others.pop(spelling)
            if not is_optional or weight.shape == tuple(axes.values()):
                params[name] = stored_weight(weight, axes, "its config", "the two must come from the same model")
                stored_names[name] = spelling
    return Mapped(encoder, params, stored_names, others)
