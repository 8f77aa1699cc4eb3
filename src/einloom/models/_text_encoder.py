"""The object that `load` returns for a BERT."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._engine.options import positive_count
from einloom._errors import DataError, DTypeError
from einloom._formats import file_names
from einloom._tensor.borrowing import adopt, borrowed
from einloom._text.prompts import check_token_range
from einloom._text.tokenizer import require_tokenizer
from einloom._text.truncation import CutText, Truncator
from einloom.models._architecture.encoder import Encoder
from einloom.models._model import MAX_BATCH, Model
from einloom.models._pooling import pool, pooled_width
from einloom.models._sentence_settings import SentenceSettings, read_sentence_settings
from einloom.models._token_ids import named_ids, named_mask

_PACK_TOKENS = 1024  # enough rows for the products, and few enough for the activations to stay in the caches
_TOKENIZED_AT_ONCE = 1024
_BATCH_SIZE = 32


class Embedded(NamedTuple):
    vectors: NDArray[np.float32]
    cut: int  # how many of the texts were longer than the model takes


class TextEncoder(Model[Encoder]):
    _KIND = "a text encoder"
    _DOCUMENTS = (file_names.TOKENIZER, file_names.TOKENIZER_CONFIG, *file_names.SENTENCE_DOCUMENTS)
    _ADAPTER_TASKS = ("FEATURE_EXTRACTION",)

    def _compile(self) -> None:
        bert = self._architecture
        self._hidden_states = self._jit(bert.hidden_states, batch=MAX_BATCH, seq=bert.context_length)
        self._packed_states = self._jit(bert.packed_states, seq=max(bert.context_length, _PACK_TOKENS))

    def _sample_calls(self, tokens: int) -> Iterator[tuple[str, Prepared | None]]:
        tokens = min(tokens, self._architecture.context_length)
        columns = (adopt(x.astype(np.int32), "seq") for x in (np.zeros(tokens), np.arange(tokens), np.zeros(tokens)))
        yield f"a text of {tokens}", self._packed_states.call((self._running_params, *columns), {})[1]

    def embed(self, texts: str | Iterable[str], batch_size: int = _BATCH_SIZE) -> NDArray[np.float32]:
        """A vector for each text, pooled as the checkpoint says: [n, dim], or [dim] for one string.

        Up to `batch_size` texts run at once. A text is cut to the checkpoint's maximum length.
        """
        if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
            raise DTypeError(f"embed takes a string or a list of strings, not {type(texts).__name__}")
        parts = [part.vectors for part in self._embedded([texts] if isinstance(texts, str) else texts, batch_size)]
        vectors = np.concatenate(parts) if parts else np.empty((0, self._width), np.float32)
        return vectors[0] if isinstance(texts, str) else vectors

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

    @cached_property
    def _sentences(self) -> SentenceSettings:
        """Read on first use, so that a pipeline which is refused still leaves `hidden_states`."""
        return read_sentence_settings(self._checkpoint, self._architecture.context_length)

    @property
    def _width(self) -> int:
        return pooled_width(self._architecture.embed, self._sentences)

    @cached_property
    def _truncator(self) -> Truncator:
        settings = self._sentences
        return Truncator(require_tokenizer(self._tokenizer), settings.max_length, settings.keeps, settings.lowers_case)

    def _embedded(self, texts: Iterable[str], batch_size: int, file: str | None = None) -> Iterator[Embedded]:
        """In the order of `texts`, of which only one is held at a time. An error names them as the lines of `file`."""
        batch_size = positive_count("batch_size", batch_size)
        remaining = _cut_texts(texts, self._sentences.prompt, self._truncator, file)
        while group := list(islice(remaining, _TOKENIZED_AT_ONCE)):
            cut = sum(text.was_cut for text in group)
            for pack in packs_of([text.ids for text in group], batch_size):
                yield Embedded(self._embed_pack(pack), cut)
                cut = 0

    def _embed_pack(self, rows: list[list[int]]) -> NDArray[np.float32]:
        lengths = np.array([len(row) for row in rows])
        ids = np.fromiter(chain.from_iterable(rows), np.int32)
        check_token_range(int(ids.min()), int(ids.max()), self._architecture.vocab)
        positions = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths)
        texts = np.repeat(np.arange(len(rows)), lengths)
        states = self._packed_states(
            self._running_params, *(adopt(x.astype(np.int32), "seq") for x in (ids, positions, texts))
        )
        return pool(borrowed(states), lengths, self._sentences)


def _cut_texts(texts: Iterable[str], prompt: str, truncator: Truncator, file: str | None) -> Iterator[CutText]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise DTypeError(f"embed takes strings, but one of the texts is {text!r:.80}")
        try:
            yield truncator(prompt + text)
        except DataError as error:
            place = f"texts[{index}]" if file is None else f"{file}:{index + 1}"
            raise DataError(f"{place}: {error}") from error


def packs_of(rows: list[list[int]], most_rows: int = _BATCH_SIZE) -> Iterator[list[list[int]]]:
    """A vector's last bits depend on its pack, so these are the same whether the rows come in groups or all at once."""
    pack: list[list[int]] = []
    tokens = 0
    for number, row in enumerate(rows):
        begins_group = number % _TOKENIZED_AT_ONCE == 0
        if pack and (begins_group or len(pack) == most_rows or tokens + len(row) > _PACK_TOKENS):
            yield pack
            pack, tokens = [], 0
        pack.append(row)
        tokens += len(row)
    yield pack
