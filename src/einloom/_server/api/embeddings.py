"""/v1/embeddings and /v1/rerank."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from einloom._server.api.bodies import RequestBody, Unimplemented, malformed, one_or_many
from einloom._server.api.replies import ApiReply
from einloom._server.catalogue import Catalogue, ServedEncoder
from einloom._server.jobs import EmbeddingOrder
from einloom._server.limits import MOST_TEXTS
from einloom._server.refusals import RefusedError, naming
from einloom._server.wire import JsonObject, StreamEvent
from einloom._text.prompts import PromptTooLongError, check_length, check_token_range
from einloom.models._pooling import normalised


class _EmbeddingBody(RequestBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = {
        "truncate": (False,),
        **dict.fromkeys(["truncate_prompt_tokens", "add_special_tokens", "normalize", "embd_normalize"], ()),
        **dict.fromkeys(["prompt_name", "instruction", "input_type", "task"], ("",)),
        **dict.fromkeys(["output_dimension", "output_dtype"], ()),
    }

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


def read(given: JsonObject, catalogue: Catalogue) -> _EmbeddingReply:
    body = _EmbeddingBody.read(given)
    served = catalogue.encoder(body.model)
    if (body.dimensions or 0) > (width := served.model._width):
        raise malformed("dimensions", f"at most this model's {width}", body.dimensions)
    texts = []
    for param, text in one_or_many(body.input, "input", MOST_TEXTS).items():
        with naming(param):
            texts.append(_ids_of(text, served))
    is_shortened = (body.dimensions or width) < width
    return _EmbeddingReply(EmbeddingOrder(served.id, texts), body, is_shortened and served.model._sentences.normalises)


def rerank(given: JsonObject, catalogue: Catalogue) -> NoReturn:
    """No model that loads has a head for reranking."""
    name = RequestBody.read(given).model
    cause = "this server has none" if name is None else f"{name} is {catalogue.named(name).model._KIND}"
    raise RefusedError(f"this route needs a reranker, but {cause}; einloom does not load rerankers yet", "model")


def _ids_of(text: str | list[int], served: ServedEncoder) -> list[int]:
    model, limit = served.model, served.context_length
    if not isinstance(text, str):
        check_length(len(text), limit)
        check_token_range(min(text), max(text), model._architecture.vocab)
        return text
    ids, was_cut = model._truncator(model._sentences.prompt + text)
    if was_cut:
        raise PromptTooLongError(f"the text has more than the model's {limit} tokens; split it or shorten it")
    return ids


class _EmbeddingReply(ApiReply[NDArray[np.float32]]):
    order: EmbeddingOrder

    def __init__(self, order: EmbeddingOrder, body: _EmbeddingBody, normalises_again: bool) -> None:
        self.order, self._normalises_again = order, normalises_again
        self._dimensions, self._is_packed = body.dimensions, body.encoding_format == "base64"
        self._data: list[JsonObject] = []

    def take(self, news: NDArray[np.float32]) -> Iterator[StreamEvent]:
        vectors = news[:, : self._dimensions]
        for vector in normalised(vectors) if self._normalises_again else vectors:
            shown = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._is_packed else vector.tolist()
            self._data.append({"object": "embedding", "index": len(self._data), "embedding": shown})
        return iter(())

    def whole(self) -> JsonObject:
        tokens = sum(map(len, self.order.texts))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": self._data, "model": self.order.model, "usage": usage}
