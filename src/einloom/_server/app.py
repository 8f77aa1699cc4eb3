"""The routes."""

from __future__ import annotations

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from einloom._server.api import chat_completions, completions, embeddings, messages, model_list, rerank, responses
from einloom._server.catalogue import Catalogue
from einloom._server.chat_page import page_routes
from einloom._server.dispatcher import Dispatcher
from einloom._server.endpoint import ModelEndpoint, ReadRequest
from einloom._server.guard import AccessGuard, AccessRules
from einloom._server.metrics import ServerMetrics
from einloom._server.refusals import RefusedError
from einloom._server.wire import json_response

# Ollama's and llama-server's own routes.
_OF_OTHER_SERVERS = {
    "/api/chat": "/v1/chat/completions",
    "/api/tags": "/v1/models",
    **dict.fromkeys(["/api/generate", "/completion"], "/v1/completions"),
    **dict.fromkeys(["/api/embed", "/api/embeddings", "/embedding"], "/v1/embeddings"),
}
_MODEL_ROUTES: dict[str, ReadRequest] = {
    "/v1/chat/completions": chat_completions.read,
    "/v1/completions": completions.read,
    "/v1/responses": responses.read,
    "/v1/messages": messages.read,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/v1/embeddings": embeddings.read,
    "/v1/rerank": rerank.read,
}


def build_app(catalogue: Catalogue, dispatcher: Dispatcher, metrics: ServerMetrics, rules: AccessRules) -> ASGIApp:
    async def health(_: Request) -> Response:
        dispatcher.require_health()
        return json_response({"status": "ok"})

    async def show_metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    async def all_models(_: Request) -> Response:
        return json_response(model_list.of_all(catalogue))

    async def one_model(request: Request) -> Response:
        return json_response(model_list.of_one(catalogue, request.path_params["name"]))

    routes = [
        *(
            Route(path, ModelEndpoint(read, catalogue, dispatcher, metrics), methods=["POST"])
            for path, read in _MODEL_ROUTES.items()
        ),
        Route("/v1/models", all_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", show_metrics),
        *page_routes(),
    ]
    routed = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, RefusedError: _refuse})
    guarded = AccessGuard(routed, rules)
    if not rules.origins:
        return guarded
    # Outside the guard, since a browser's preflight carries no key.
    return CORSMiddleware(guarded, rules.origins, ["GET", "POST"], ["*"], allow_private_network=True)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RefusedError):
        return error.response(path)
    assert isinstance(error, HTTPException)
    refusal = RefusedError(f"there is no {request.method} {path!r:.200}{_hint(path)}", status=error.status_code)
    return refusal.response(path, error.headers)


def _hint(path: str) -> str:
    if path in _OF_OTHER_SERVERS:
        return f"; use {_OF_OTHER_SERVERS[path]}, which has OpenAI's form"
    return "; the routes of the API begin with /v1" if f"/v1{path}" in (*_MODEL_ROUTES, "/v1/models") else ""
