"""Making an embedder of a model: the files that sentence-transformers reads, and the weights that lie in them."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from einloom._engine.stepper import Params
from einloom._formats import file_names
from einloom._formats.deferred import deferred
from einloom._formats.documents import Documents, as_document
from einloom._formats.safetensors import tensor_bytes
from einloom._text.tokenizer_files import with_class_named
from einloom._training.encoders.body import body_of, for_task
from einloom._training.settings import RunSettings
from einloom._training.trainable import trainable
from einloom.models._classifier_head import class_stem, without_labels
from einloom.models._dense import DenseModule
from einloom.models._sentence_modules import RERANKER, pipeline_type, without_pipeline
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import VectorOptions, WholeTextModel

# Under the names that every version of the library knows.
_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def as_embedder(model: WholeTextModel[Any]) -> TextEncoder:
    """Its body, with files that say how it embeds. Without any of its own, that is by the mean of the tokens."""
    checkpoint = model._checkpoint
    documents = checkpoint.documents
    if pipeline_type(checkpoint) == RERANKER:
        documents = without_pipeline(documents)
    mean = {"word_embedding_dimension": model._architecture.embed, "pooling_mode_mean_tokens": True}
    if file_names.MODULES not in documents:
        documents = {file_names.POOLING: as_document(mean), **documents}
        documents[file_names.MODULES] = json.dumps(_MODULES, indent=2).encode()
    return body_of(model, replace(checkpoint, documents=documents))


def sides_of(embedder: TextEncoder) -> list[VectorOptions]:
    """How anchors are read, and the other texts: as queries and documents, if the model has a prompt for either."""
    prompts = embedder._checkpoint.settings(file_names.SENTENCE_MODEL).section("prompts")
    of_documents = next((name for name in _DOCUMENT_PROMPTS if prompts.text(name, "")), None)
    if not (of_documents or prompts.text("query", "")):
        return [embedder._vector_options(None, None)] * 2
    return [embedder._vector_options(name, None) for name in ("query", of_documents or "document")]


def trainable_embedder(model: WholeTextModel[Any], settings: RunSettings) -> TextEncoder:
    """It has no head, since that would no longer fit what the body gives."""
    body = trainable(as_embedder(model), settings)
    encoder, checkpoint = body._architecture, body._checkpoint
    documents = with_class_named(checkpoint)
    config = checkpoint.settings(file_names.CONFIG)
    headless = without_labels(config)
    headless["architectures"] = [class_stem(config, encoder) + "Model"]
    checkpoint = replace(checkpoint, documents=documents | {file_names.CONFIG: as_document(headless)})

    def is_of_bare_model(name: str) -> bool:
        return "pooler." in name or not encoder.names.is_of_another_head(name)

    spare = {name: tensor for name, tensor in body._other_heads.items() if is_of_bare_model(name)}
    # sentence-transformers looks for the pipeline and the tokenizer in an adapter's own folder.
    adapter = body._adapter and for_task(body._adapter, encoder, documents)
    return TextEncoder._made_from(model, adapter, checkpoint, body._mapped._replace(other_heads=spare))


def dense_params(module: DenseModule) -> Params:
    """Its weights, under names that can stand among a model's."""
    return {_param_name(module, name): weight for name, weight in module.weights.items()}


def dense_weights(module: DenseModule, params: Params) -> Params:
    return {name: params[_param_name(module, name)] for name in module.weights}


def with_dense_files(model: TextEncoder, params: Params) -> TextEncoder:
    """The model with these params, of which those of its Dense modules go back into their files."""
    checkpoint, adapter = model._checkpoint, model._adapter
    files: Documents = {
        module.file: tensor_bytes(
            checkpoint.path_of(module.file),
            {name: deferred(weight) for name, weight in dense_weights(module, params).items()},
            {"format": "pt"},
        )
        for module in model._sentences.dense
    }
    own = {name: params[name] for name, _ in model._architecture.param_shapes()}
    if not files:
        return model._with_params(own)
    adapter = adapter and replace(adapter, documents={**adapter.documents, **files})
    checkpoint = replace(checkpoint, documents={**checkpoint.documents, **files})
    return TextEncoder._made_from(model, adapter, checkpoint, model._mapped._replace(params=own))


def _param_name(module: DenseModule, name: str) -> str:
    return f"{module.file.partition('/')[0]}.{name}"
