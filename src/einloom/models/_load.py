"""`el.models.load`: from a source to the model of its family."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from einloom._backends.registry import find_device
from einloom._distributed.job import processes_for
from einloom._distributed.process_group import OneProcess
from einloom._errors import ArgumentError, CheckpointError, warn
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.peft import is_for_classifying, is_for_embedding, open_adapter
from einloom._formats.safetensors import fingerprint
from einloom._formats.sources import open_checkpoint
from einloom._ir.sharding import shard_count
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.decoder import Decoder
from einloom.models._architecture.encoder import Encoder
from einloom.models._engine_arguments import EngineArguments
from einloom.models._language_model import LanguageModel
from einloom.models._model import Model
from einloom.models._quantising import check_format
from einloom.models._registry import read_architecture, read_kind

_PRECISIONS = ("float32", "bfloat16")


if TYPE_CHECKING:
    from einloom.models._image_classifier import ImageClassifier
    from einloom.models._text_encoder import TextEncoder

    class AnyModel(TextEncoder, LanguageModel, ImageClassifier):  # type: ignore[misc]
        """What a type checker sees of a loaded model, whose kind only the checkpoint knows. Nothing has this class.

        Every model does answer to all of these methods: those of another kind raise an error that names its own.
        """
else:
    AnyModel = Model


def load(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    precision: str = "float32",
    device: str = "cpu",
    shards: int = 1,
    adapter: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    speculate: bool | str | os.PathLike[str] = True,
    cache_size: int | None = None,
    context: int | None = None,
    chat_template: str | None = None,
) -> AnyModel:
    """Open a Hugging Face checkpoint, given as a folder or a hub id, or a GGUF file.

    A GGUF file on the hub is "owner/name:Q4_K_M" or "owner/name:file.gguf". `revision` is the branch, tag or commit
    of any hub id.

    The result is a language model, a text encoder or an image classifier, as the checkpoint says. `quantize` is "q8_0",
    "q4_0", "q4_k_m", "q5_k_m" or "q6_k", `precision` "float32" or "bfloat16", and `device` "cpu", "cuda", "cuda:N" or
    "mlx". `adapter` is the folder of a LoRA adapter in PEFT's format, whose own tokenizer and chat template are used if
    it has them. `shards` splits the model over threads or, under `mpiexec`, the ranks.

    The rest is for language models. `speculate` is True for drafts from the text so far, False for none, or the source
    of a smaller model that drafts too; no answer depends on it. `cache_size` limits the KV cache, in bytes, and
    `context` a prompt with its answer, in tokens. `chat_template` is a Jinja text in place of the checkpoint's.

    A cached model loads without the network. No code from the checkpoint is run and no pickle is opened.
    """
    check_format(quantize)
    if not (isinstance(precision, str) and precision in _PRECISIONS):
        raise ArgumentError(f"precision must be {' or '.join(_PRECISIONS)}, not {precision!r}")
    arguments = EngineArguments(speculate, cache_size, context, chat_template)
    target = find_device(device)
    processes = OneProcess(1) if shard_count(shards) == 1 else processes_for(int(shards))
    stored_adapter = None if adapter is None else open_adapter(adapter)
    checkpoint = _open(source, revision)
    if stored_adapter is not None:
        checkpoint = checkpoint.with_adapter(stored_adapter)
    if processes.is_distributed:
        processes.agree(f"loads the checkpoint {_identity(checkpoint)} with {quantize=} and {precision=}")
    config = checkpoint.settings(file_names.CONFIG)
    architecture = replace(_architecture_of(checkpoint), precision=precision, chosen_context=arguments.context)
    if architecture.is_multimodal:
        warn(f"{source} is a multimodal {config.text('model_type')} model; einloom loads its text model alone")
    if not isinstance(architecture, Decoder):
        kind = _kind(type(architecture))
        arguments.refuse_for(checkpoint.source, kind._KIND)
        return cast(AnyModel, kind(checkpoint, architecture, processes, quantize, target))
    if processes.is_distributed:
        drafts = speculate if isinstance(speculate, bool) else "a model"  # whose path may differ between machines
        processes.agree(f"loads it with {cache_size=}, {context=} and speculate={drafts}")
    draft = None if isinstance(speculate, bool) else _draft_model(speculate, quantize, precision, device)
    decoder = LanguageModel
    if file_names.MODULES in checkpoint.documents:
        from einloom.models._reading_decoder import ReadingDecoder

        decoder = ReadingDecoder
    return cast(AnyModel, decoder(checkpoint, architecture, processes, quantize, target, arguments, draft))


def is_language_model(source: str) -> bool:
    """Without loading it."""
    return isinstance(_architecture_of(_open(source, None)), Decoder)


def _architecture_of(checkpoint: Checkpoint) -> Architecture:
    """An embedder may keep a language model's config but not its head, and an adapter may put a classifier there."""
    architecture = read_architecture(checkpoint.settings(file_names.CONFIG))
    if not isinstance(architecture, Decoder):
        return architecture
    classifies = is_for_classifying(checkpoint.adapter)
    if not (classifies or file_names.MODULES in checkpoint.documents):
        return architecture
    body = replace(Encoder.of(architecture.family), is_multimodal=architecture.is_multimodal)
    if classifies or is_for_embedding(checkpoint.adapter):
        return body
    stored = checkpoint.map_weights()
    of_head = dict(architecture.param_shapes()).keys() - dict(body.param_shapes()).keys()
    has_head = all(stored.keys() & architecture.names.spellings(name) for name in of_head)
    return architecture if has_head else body


def _open(source: str | os.PathLike[str], revision: str | None) -> Checkpoint:
    return open_checkpoint(source, lambda config: _kind(read_kind(config))._DOCUMENTS, revision)


def _draft_model(source: str | os.PathLike[str], quantize: str | None, precision: str, device: str) -> LanguageModel:
    """It is held like the model itself, but whole in each process."""
    draft = load(source, quantize, precision, device)
    if not isinstance(draft._architecture, Decoder):
        raise CheckpointError(f"{source} is {draft._KIND}, so it cannot draft; speculate takes a language model")
    return draft


def _kind(architecture: type[Architecture]) -> type[Model[Any]]:
    """The other kinds are imported only when they are needed, which a language model's first token gains by."""
    if architecture is Decoder:
        return LanguageModel
    from einloom.models._image_classifier import ImageClassifier
    from einloom.models._text_encoder import TextEncoder

    return TextEncoder if architecture is Encoder else ImageClassifier


def _identity(checkpoint: Checkpoint) -> str:
    """Of every byte that matters, since fine-tuned copies of one model differ in nothing but their weights."""
    digest = hashlib.sha256(b"".join(checkpoint.documents.values()) + checkpoint.fingerprint().encode())
    if (adapter := checkpoint.adapter) is not None:
        digest.update(fingerprint(adapter.settings.values, adapter.tensors).encode())
    return digest.hexdigest()[:12]
