"""Which reader and which objective an encoder's data calls for."""

from __future__ import annotations

from typing import Any

from einloom._errors import ArgumentError, DataError
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields
from einloom._training.data.labelled_texts import LabelledText, read_labelled
from einloom._training.data.raw import RawRecord
from einloom._training.data.reading import placed
from einloom._training.data.source import DataSource
from einloom._training.data.text_pairs import TextPair, read_pairs
from einloom._training.data.texts import text_task
from einloom._training.encoders.classifier import Classifying
from einloom._training.encoders.embeddings import Contrasting
from einloom._training.encoders.labels import choose_labels
from einloom._training.encoders.pipeline import as_embedder, sides_of
from einloom._training.encoders.ranking import MOST_CANDIDATES
from einloom._training.objective import Objective
from einloom._training.settings import RunSettings
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import WholeTextModel


def is_for_encoder(source: DataSource, model: WholeTextModel[Any]) -> bool:
    """A language model that also embeds learns the texts of a record that has any, unless the user names a column."""
    if isinstance(model, TextEncoder) or source.columns.keys() & {"label", "anchor", "positive"}:
        return True
    if not isinstance(first := source.peek(), RawRecord):
        return False
    with placed(first.place):
        has_column = Fields(first, source.columns).has_column
    return has_column("anchor") and has_column("positive") and not any(map(has_column, ("text", "messages", "prompt")))


def read_for_encoder(source: DataSource, model: WholeTextModel[Any], max_length: int | None) -> Dataset[Any]:
    if text_task(source) == "classifier":
        return read_labelled(source, model._reader(None), max_length)
    embedder = as_embedder(model)
    return read_pairs(source, embedder._embedding_reader, max_length, sides_of(embedder))


def encoder_objective(
    model: WholeTextModel[Any], settings: RunSettings, data: Dataset[Any], held_out: Dataset[Any] | None
) -> Objective[Any, Any]:
    has_labels = isinstance(data.examples[0], LabelledText)
    if held_out is not None and isinstance(held_out.examples[0], LabelledText) != has_labels:
        labelled, paired = (data, held_out) if has_labels else (held_out, data)
        raise DataError(f"{labelled.name} has labels and {paired.name} has pairs; both must be of one kind")
    if has_labels:
        trained, unseen = ({example.label for example in each.examples} if each else set() for each in (data, held_out))
        return Classifying(model, settings, choose_labels(model, trained, unseen, settings.eval_split is not None))
    for pairs in filter(None, (data, held_out)):
        _check_batches(pairs, settings.batch_size)
    return Contrasting(model, settings)


def _check_batches(data: Dataset[TextPair], batch_size: int) -> None:
    pairs, negatives = min(batch_size, len(data.examples)), max(len(pair.negatives) for pair in data.examples)
    if pairs * (1 + negatives) > MOST_CANDIDATES:
        raise ArgumentError(f"a batch can have up to {MOST_CANDIDATES:,} positives and negatives; lower --batch-size")
    if negatives:
        return
    why = 'an anchor\'s negatives are the other positives of its batch, and any in a "negative" column'
    if batch_size == 1:
        raise ArgumentError(f"--batch-size 1 leaves {data.name} without negatives: {why}; try 32")
    first = data.examples[0]
    for side in ("anchor", "positive"):
        if all(getattr(pair, side).ids == getattr(first, side).ids for pair in data.examples):
            lack = "only one pair" if len(data.examples) == 1 else f"the same {side} in every pair"
            raise DataError(f"{data.name} has {lack}, and so no negatives: {why}")
