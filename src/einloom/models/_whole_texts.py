"""What a model gives for a whole text: a vector, or a score against a query. Encoders and decoders share this."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._engine.options import positive_count
from einloom._errors import ArgumentError, DataError, DTypeError
from einloom._formats.checkpoint import Checkpoint
from einloom._tensor.borrowing import adopt, borrowed
from einloom._text.prompts import check_token_range
from einloom._text.tokenizer import require_tokenizer, require_unicode
from einloom._text.truncation import CutText
from einloom.models._architecture.text import TextArchitecture
from einloom.models._model import Model
from einloom.models._packs import PACK_TEXTS, PACK_TOKENS, TextPack, in_groups, packs_of
from einloom.models._params import Mapped
from einloom.models._pooling import Floats, finite, normalised, pool
from einloom.models._score_settings import ScoreSettings
from einloom.models._sentence_settings import SentenceSettings, read_sentence_settings
from einloom.models._text_reader import TextReader, read_each

T = TypeVar("T", bound=TextArchitecture)
# Read on first use, so that a pipeline which is refused still leaves the model's other methods.
_READ_LATE = ("_sentences", "_embedding_reader", "_scoring", "_reranking_reader")


class PackResults(NamedTuple):
    values: Floats  # a row or a number for each text
    cut: int  # how many of the texts were longer than the model takes


class VectorOptions(NamedTuple):
    prompt: str
    skipped: int  # of each text's first tokens, which are the prompt's and are not pooled
    normalize: bool | None

    def checked(self, text: CutText) -> CutText:
        if len(text.ids) <= self.skipped:
            raise DataError("the text has no token after its prompt, which this model leaves out of the vector")
        return text


class WholeTextModel(Model[T]):
    def _take_up(self, checkpoint: Checkpoint, mapped: Mapped) -> None:
        for name in _READ_LATE:
            vars(self).pop(name, None)
        super()._take_up(checkpoint, mapped)

    def _compile_packs(self) -> None:
        network = self._architecture
        self._packed_states = self._jit(network.packed_states, seq=max(network.context_length, PACK_TOKENS))
        self._packed_rows = self._jit(
            network.packed_states, seq=max(network.context_length, PACK_TOKENS), text=PACK_TOKENS
        )
        self._head_logits = self._jit(network.head_logits, seq=PACK_TOKENS)

    def embed(
        self,
        texts: str | Iterable[str],
        batch_size: int = PACK_TEXTS,
        *,
        prompt_name: str | None = None,
        normalize: bool | None = None,
    ) -> NDArray[np.float32]:
        """A vector for each text, pooled as the checkpoint says: [n, dim], or [dim] for one string.

        Up to `batch_size` texts run at once. A text is cut to the checkpoint's maximum length. `prompt_name` picks one
        of its prompts, such as "query", and `normalize` overrules whether it gives vectors of length 1.
        """
        given = _strings(
            "embed", "texts", [texts] if isinstance(texts, str) else texts, "a string or a list of strings"
        )
        options = self._vector_options(prompt_name, normalize)
        parts = [part.values for part in self._embedded(given, options, batch_size, "texts[{}]".format)]
        vectors = np.concatenate(parts) if parts else np.empty((0, self._sentences.width), np.float32)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str]) -> NDArray[np.float32]:
        """A score for each document, in their order: the higher, the better it answers the query."""
        if not isinstance(query, str):
            raise DTypeError(f"rerank's query must be a string, not {type(query).__name__}")
        given = _strings("rerank", "documents", documents, "a list of documents")
        parts = [part.values for part in self._reranked(query, given, "documents[{}]".format)]
        return np.concatenate(parts) if parts else np.empty(0, np.float32)

    def _embedded(
        self, texts: Iterable[str], options: VectorOptions, batch_size: int, place_of: Callable[[int], str]
    ) -> Iterator[PackResults]:
        """In the order of `texts`, of which only one is held at a time. An error names a text by its place."""
        most_texts, reader = positive_count("batch_size", batch_size), self._embedding_reader
        tokens = read_each(texts, lambda text: options.checked(reader(text, options.prompt)), place_of)
        for pack in self._packs(tokens, most_texts):
            yield PackResults(self._embed_pack(pack, options), pack.cut)

    def _reranked(self, query: str, documents: Iterable[str], place_of: Callable[[int], str]) -> Iterator[PackResults]:
        reader = self._reranking_reader
        try:
            require_unicode(query)
        except DataError as error:
            raise DataError(f"the query: {error}") from error
        prompt = reader.prompt(None)
        for pack in self._packs(read_each(documents, lambda document: reader((query, document), prompt), place_of)):
            yield PackResults(self._score_pack(pack), pack.cut)

    def _vector_options(self, prompt_name: object, normalize: object) -> VectorOptions:
        if not isinstance(prompt_name, str | None):
            raise DTypeError(f"prompt_name must be a string or None, not {type(prompt_name).__name__}")
        if not isinstance(normalize, bool | np.bool_ | None):
            raise ArgumentError(f"normalize must be True, False or None, not {normalize!r:.80}")
        prompt = self._embedding_reader.prompt(prompt_name)
        skipped = 0 if self._sentences.includes_prompt else self._embedding_reader.prompt_tokens(prompt)
        return VectorOptions(prompt, skipped, None if normalize is None else bool(normalize))

    def _packs(self, texts: Iterable[CutText], most_texts: int = PACK_TEXTS) -> Iterator[TextPack]:
        return packs_of(in_groups(texts), most_texts if self._architecture.packs_texts else 1)

    def _embed_pack(self, pack: TextPack, options: VectorOptions) -> Floats:
        settings, skipped = self._sentences, options.skipped
        if settings.modes == ("cls",):
            vectors = self._states(pack, pack.starts + skipped)
        elif settings.modes == ("lasttoken",):
            vectors = self._states(pack, pack.last_tokens())
        else:
            vectors = pool(self._states(pack), pack.lengths, settings.modes, skipped)
        for dense in settings.dense:
            vectors = dense(vectors)
        vectors = finite(vectors, "hidden states")
        if options.normalize is None and settings.normalises:  # the checkpoint's own comes before the cut
            return normalised(vectors)[:, : settings.width]
        return normalised(vectors[:, : settings.width]) if options.normalize else vectors[:, : settings.width]

    def _score_pack(self, pack: TextPack) -> Floats:
        scoring, logits = self._scoring, self._pack_logits(pack)
        scores = logits[:, scoring.wanted] - (0 if scoring.unwanted is None else logits[:, scoring.unwanted])
        return scoring.activation(el.tensor(finite(scores, "logits"))).numpy()

    def _pack_logits(self, pack: TextPack) -> Floats:
        pooled = adopt(np.ascontiguousarray(self._pooled_for_head(pack)), names=("seq", "embed"))
        logits: Tensor = self._head_logits(self._running_params, pooled)
        return logits.numpy()

    def _pooled_for_head(self, pack: TextPack) -> Floats:
        return self._states(pack, pack.last_tokens())

    def _states(self, pack: TextPack, rows: NDArray[np.int64] | None = None) -> Floats:
        """The last layer at every token, or only at `rows`, which spares much of that layer's work."""
        check_token_range(int(pack.ids.min()), int(pack.ids.max()), self._architecture.vocab)
        columns = (pack.ids, pack.positions, pack.owners, pack.types)
        inputs = [None if x is None else adopt(x.astype(np.int32), "seq") for x in columns]
        if rows is None:
            states = self._packed_states(self._running_params, *inputs)
        else:
            states = self._packed_rows(self._running_params, *inputs, adopt(rows.astype(np.int32), "text"))
        return finite(borrowed(states), "hidden states")

    def _reader(self, task: str | None) -> TextReader:
        return TextReader(self._checkpoint, require_tokenizer(self._tokenizer), self._architecture._context, task)

    @abstractmethod
    def _read_scoring(self) -> ScoreSettings:
        """Raises if the model is no reranker."""

    @cached_property
    def _sentences(self) -> SentenceSettings:
        return read_sentence_settings(self._checkpoint, self._architecture.embed)

    @cached_property
    def _embedding_reader(self) -> TextReader:
        _ = self._sentences  # which says best why a pipeline is not an embedder's
        return self._reader("feature-extraction")

    @cached_property
    def _scoring(self) -> ScoreSettings:
        return self._read_scoring()

    @cached_property
    def _reranking_reader(self) -> TextReader:
        reader = self._reader(self._scoring.task)
        reader.require_pairs()
        return reader


def _strings(method: str, name: str, texts: object, expected: str) -> Iterator[str]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise DTypeError(f"{method} takes {expected}, not {type(texts).__name__}")
    for text in texts:
        if not isinstance(text, str):
            raise DTypeError(f"{method} takes strings, but one of the {name} is {text!r:.80}")
        yield text
