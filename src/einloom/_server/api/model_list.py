"""/v1/models, with the fields of both vendors."""

from __future__ import annotations

from datetime import UTC, datetime

from einloom._server.catalogue import Catalogue, ServedLanguageModel
from einloom._server.wire import JsonObject


def of_all(catalogue: Catalogue) -> JsonObject:
    names = list(catalogue.models)
    data = [of_one(catalogue, name) for name in names]
    return {"object": "list", "data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}


def of_one(catalogue: Catalogue, name: str) -> JsonObject:
    served = catalogue.named(name)
    prompts = served.generator.prompts if isinstance(served, ServedLanguageModel) else None
    of_openai = {"id": name, "object": "model", "created": catalogue.loaded_at, "owned_by": "einloom"}
    of_anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(catalogue.loaded_at, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": served.context_length,
    }
    own = {
        "task": reader.task if (reader := catalogue.encoders.get(name)) else "generate",
        "has_chat_template": bool(prompts and prompts.chat_template),
        "context_length": served.context_length,
    }
    return of_openai | of_anthropic | own
