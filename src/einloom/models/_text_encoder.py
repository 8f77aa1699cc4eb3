"""The object that `load` returns for a model that reads texts and writes none, such as a BERT."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._engine.options import positive_count
from einloom._errors import CheckpointError, DTypeError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.peft import CLASSIFIES, EMBEDS, is_for_classifying
from einloom._tensor.borrowing import adopt
from einloom.families._family import EncoderFamily
from einloom.models._adapter import Adapter
from einloom.models._architecture.encoder import Encoder
from einloom.models._classifier_head import with_classifier
from einloom.models._labels import ranked_labels
from einloom.models._model import MAX_BATCH, Model
from einloom.models._packs import TextPack
from einloom.models._params import Mapped
from einloom.models._pooling import Floats, finite, pool
from einloom.models._score_settings import ScoreSettings, read_score_settings
from einloom.models._text_reader import TextOrPair, TextReader, read_each
from einloom.models._token_ids import named_ids, named_mask
from einloom.models._whole_texts import WholeTextModel

RankedLabels = list[tuple[str, float]]


class TextEncoder(WholeTextModel[Encoder]):
    _KIND = "a text encoder"
    _DOCUMENTS = (file_names.TOKENIZER, file_names.TOKENIZER_CONFIG, *file_names.SENTENCE_DOCUMENTS)
    _ADAPTER_TASKS = (EMBEDS, CLASSIFIES)

    @classmethod
    def _made_from(cls, model: Model[Any], adapter: Adapter | None, checkpoint: Checkpoint, mapped: Mapped) -> Self:
        """Other weights and files, which are held as `model` holds its own."""
        assert isinstance(mapped.architecture, Encoder)
        made = cls.__new__(cls)
        made._adapter, made._why_headless = adapter, None if mapped.architecture.labels else "it was tuned to embed"
        made._processes, made._quantize, made._device = model._processes, model._quantize, model._device
        made._replaced = model._replaced
        made._take_up(checkpoint, mapped)
        return made

    def _completed(self, checkpoint: Checkpoint, mapped: Mapped) -> tuple[Adapter | None, Checkpoint, Mapped]:
        """A head that cannot run leaves the rest of the model, unless the adapter is there for its sake."""
        self._why_headless: str | None = None
        try:
            return with_classifier(checkpoint, mapped)
        except CheckpointError as error:
            if (stored := checkpoint.adapter) and is_for_classifying(stored):
                raise CheckpointError(f"{stored.folder} makes no classifier of {checkpoint.source}: {error}") from error
            self._why_headless = str(error)
        return super()._completed(checkpoint, mapped)

    def _compile(self) -> None:
        encoder = self._architecture
        self._hidden_states = self._jit(encoder.hidden_states, batch=MAX_BATCH, seq=encoder.context_length)
        self._compile_packs()

    def _sample_calls(self, tokens: int) -> Iterator[tuple[str, Prepared | None]]:
        tokens = min(tokens, self._architecture.context_length)
        columns = (adopt(x.astype(np.int32), "seq") for x in (np.zeros(tokens), np.arange(tokens), np.zeros(tokens)))
        yield f"a text of {tokens}", self._packed_states.call((self._running_params, *columns), {})[1]

    @overload
    def classify(self, text: TextOrPair, top: int = 5) -> RankedLabels: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, text: Iterable[TextOrPair], top: int = 5) -> list[RankedLabels]: ...
    def classify(self, text: TextOrPair | Iterable[TextOrPair], top: int = 5) -> RankedLabels | list[RankedLabels]:
        """The `top` likeliest labels, each with its probability. A tuple is a pair, and a list gives a list."""
        is_one = isinstance(text, str | tuple | bytes | Mapping) or not isinstance(text, Iterable)
        texts = map(_text_or_pair, [text] if is_one else text)
        place_of = (lambda _: "the text") if is_one else "text[{}]".format
        results = [labels for part, _ in self._classified(texts, top, place_of) for labels in part]
        return results[0] if is_one else results

    def hidden_states(self, ids: Tensor | ArrayLike, mask: Tensor | ArrayLike | None = None) -> Tensor:
        """From ids [batch, seq] to the last layer, [batch, seq, embed], compiled. `mask` is 0 at padding."""
        states: Tensor = self._hidden_states(self._running_params, *self._inputs(ids, mask))
        return states

    def apply(
        self, params: Mapping[str, Tensor], ids: Tensor | ArrayLike, mask: Tensor | ArrayLike | None = None
    ) -> Tensor:
        """The hidden states as a pure function of the weights, for use under the transforms."""
        return self._architecture.hidden_states(self._traceable(params), *self._inputs(ids, mask))

    def _inputs(self, ids: object, mask: object) -> tuple[Tensor, Tensor | None]:
        named = named_ids(ids, self._architecture)
        return named, None if mask is None else named_mask(mask, named)

    @property
    def _private_params(self) -> set[str]:
        """The classifier's, which `apply` does not use."""
        encoder = self._architecture
        updates = [update for update in encoder.updates.values() if update.layer.weight in encoder.head.parts]
        return {*dict(encoder.head.shapes()), *(name for update in updates for name in update.shapes())}

    def _classified(
        self, texts: Iterable[TextOrPair], top: int, place_of: Callable[[int], str]
    ) -> Iterator[tuple[list[RankedLabels], int]]:
        """For each pack, its texts' labels, and how many of those texts were cut."""
        count, config = positive_count("top", top), self._checkpoint.settings(file_names.CONFIG)
        for pack in self._packs(read_each(texts, self._classifying_reader, place_of)):
            yield ranked_labels(finite(self._pack_logits(pack), "logits"), config, count), pack.cut

    @cached_property
    def _classifying_reader(self) -> TextReader:
        self._require_head("classify")
        return self._reader(None)

    def _read_scoring(self) -> ScoreSettings:
        scoring = read_score_settings(self._checkpoint, vocab=None)
        self._require_head("rerank")
        if (labels := self._architecture.labels) != 1:
            source = self._checkpoint.source
            raise CheckpointError(f"{source} has {labels} labels, and a reranker one score; give classify the pairs")
        return scoring

    def _require_head(self, task: str) -> None:
        if self._why_headless is not None:
            raise CheckpointError(f"{self._checkpoint.source} has no head to {task} with: {self._why_headless}")

    def _pooled_for_head(self, pack: TextPack) -> Floats:
        rows = self._rows_for_head(pack)
        return pool(self._states(pack), pack.lengths, ["mean"]) if rows is None else self._states(pack, rows)

    def _rows_for_head(self, pack: TextPack) -> NDArray[np.int64] | None:
        """The token of each text that the classifier reads, or None if it reads their mean."""
        family = self._architecture.family
        if not isinstance(family, EncoderFamily):
            return pack.last_tokens(self._padding)
        return None if family.pooling == "mean" else pack.starts

    @cached_property
    def _padding(self) -> int | None:
        """Transformers takes this token for padding even at the end of a text, where it is often the EOS."""
        config = self._checkpoint.settings(file_names.CONFIG)
        holder = config.section("text_config") if self._architecture.is_multimodal else config
        return next(iter(holder.token_ids("pad_token_id")), None)


def _text_or_pair(given: object) -> TextOrPair:
    match given:
        case str():
            return given
        case (str(first), str(second)):
            return first, second
    raise DTypeError(f"classify takes a string, a tuple of two, or a list of either, not {given!r:.80}")
