"""/v1/rerank, in the form that Cohere, Jina and vLLM share."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from einloom._server.api.bodies import RequestBody, Unimplemented, malformed, require_at_most
from einloom._server.api.replies import ReadingReply, new_id
from einloom._server.catalogue import Catalogue
from einloom._server.jobs import ReadingOrder
from einloom._server.limits import MOST_RERANKED_CHARACTERS, MOST_TEXTS
from einloom._server.refusals import RefusedError, naming
from einloom._server.wire import JsonObject
from einloom._text.prompts import check_token_range
from einloom._text.tokenizer import require_unicode


class _RerankBody(RequestBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = {
        **dict.fromkeys(["truncate", "truncation"], (True,)),
        **dict.fromkeys(["instruction", "prompt_name"], ("",)),
        **dict.fromkeys(["max_tokens_per_doc", "max_chunks_per_doc", "truncate_prompt_tokens", "rank_fields"], ()),
        **dict.fromkeys(["raw_scores", "normalize", "activation", "use_activation", "top_k"], ()),
    }

    query: str
    documents: list[Any]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


def read(given: JsonObject, catalogue: Catalogue) -> _RerankReply:
    served = catalogue.reranker(RequestBody.read({"model": given.get("model")}).model)
    body, reader = _RerankBody.read(given), served.model._reranking_reader
    if not body.documents:
        raise malformed("documents", "a list that is not empty", body.documents)
    require_at_most(MOST_TEXTS, body.documents, "documents")
    if len(body.query) * len(body.documents) > MOST_RERANKED_CHARACTERS:
        message = f"the query, once for each document, is over {MOST_RERANKED_CHARACTERS:,} characters; shorten it"
        raise RefusedError(message, "query")
    with naming("query"):
        require_unicode(body.query)
    documents, pairs, prompt = [], [], reader.prompt(None)
    for index, document in enumerate(body.documents):
        param = f"documents[{index}]"
        documents.append(_text_of(document, param))
        with naming(param):
            pairs.append(reader((body.query, documents[-1]), prompt))
            check_token_range(min(pairs[-1].ids), max(pairs[-1].ids), served.model._architecture.vocab)
    return _RerankReply(ReadingOrder(served.id, pairs, None), body.top_n, documents if body.return_documents else None)


def _text_of(document: object, param: str) -> str:
    match document:
        case str(text) | {"text": str(text)}:
            return text
    raise malformed(param, 'a string, or an object with one as its "text"', document)


class _RerankReply(ReadingReply):
    def __init__(self, order: ReadingOrder, most: int | None, shown: list[str] | None) -> None:
        self.order, self._most, self._shown = order, most, shown
        self._scores: list[float] = []

    def _gather(self, results: NDArray[np.float32]) -> None:
        self._scores += results.tolist()

    def whole(self) -> JsonObject:
        results = []
        for index in sorted(range(len(self._scores)), key=lambda index: -self._scores[index])[: self._most]:
            result: JsonObject = {"index": index, "relevance_score": self._scores[index]}
            results.append(result if self._shown is None else result | {"document": {"text": self._shown[index]}})
        return {"id": new_id("rerank-"), "model": self.order.model, "results": results, "usage": self._usage()}
