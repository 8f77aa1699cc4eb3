"""/v1/embeddings."""

from __future__ import annotations

import base64
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from einloom._errors import DataError
from einloom._server.api.bodies import RequestBody, Unimplemented, malformed, one_or_many
from einloom._server.api.replies import ReadingReply
from einloom._server.catalogue import Catalogue
from einloom._server.jobs import ReadingOrder
from einloom._server.limits import MOST_TEXTS
from einloom._server.refusals import naming
from einloom._server.wire import JsonObject
from einloom._text.prompts import PromptTooLongError, check_length, check_token_range
from einloom._text.truncation import CutText
from einloom.models._pooling import normalised
from einloom.models._whole_texts import VectorOptions, WholeTextModel


class _EmbeddingBody(RequestBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = {
        "truncate": (False,),
        **dict.fromkeys(["truncate_prompt_tokens", "add_special_tokens", "embd_normalize"], ()),
        **dict.fromkeys(["instruction", "input_type", "task"], ("",)),
        **dict.fromkeys(["output_dimension", "output_dtype"], ()),
    }

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None
    normalize: bool | None = None


def read(given: JsonObject, catalogue: Catalogue) -> _EmbeddingReply:
    body = _EmbeddingBody.read(given)
    served = catalogue.encoder(body.model)
    with naming("model"):
        settings = served.model._sentences
    if (body.dimensions or 0) > settings.width:
        raise malformed("dimensions", f"at most this model's {settings.width}", body.dimensions)
    with naming("prompt_name"):
        options = served.model._vector_options(body.prompt_name or None, body.normalize)
    texts, needs_text = [], bool(body.prompt_name or options.skipped)
    for param, text in one_or_many(body.input, "input", MOST_TEXTS).items():
        with naming(param):
            if needs_text and not isinstance(text, str):
                raise DataError("token ids are run as they are, so they cannot take a prompt; send text")
            texts.append(_tokens_of(text, served.model, options))
    is_shortened = (body.dimensions or settings.width) < settings.width
    normalises = settings.normalises if body.normalize is None else body.normalize
    return _EmbeddingReply(ReadingOrder(served.id, texts, options), body, is_shortened and normalises)


def _tokens_of(text: str | list[int], model: WholeTextModel[Any], options: VectorOptions) -> CutText:
    reader = model._embedding_reader
    if isinstance(text, str):
        tokens = reader(text, options.prompt)
    else:
        check_length(len(text), reader.max_length)
        tokens = CutText(text, was_cut=False)
    if tokens.was_cut:
        raise PromptTooLongError(
            f"the text has more than the model's {reader.max_length} tokens; split it or shorten it"
        )
    check_token_range(min(tokens.ids), max(tokens.ids), model._architecture.vocab)
    return options.checked(tokens)


class _EmbeddingReply(ReadingReply):
    def __init__(self, order: ReadingOrder, body: _EmbeddingBody, normalises_again: bool) -> None:
        self.order, self._normalises_again = order, normalises_again
        self._dimensions, self._is_packed = body.dimensions, body.encoding_format == "base64"
        self._data: list[JsonObject] = []

    def _gather(self, results: NDArray[np.float32]) -> None:
        vectors = results[:, : self._dimensions]
        for vector in normalised(vectors) if self._normalises_again else vectors:
            shown = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._is_packed else vector.tolist()
            self._data.append({"object": "embedding", "index": len(self._data), "embedding": shown})

    def whole(self) -> JsonObject:
        return {"object": "list", "data": self._data, "model": self.order.model, "usage": self._usage()}
