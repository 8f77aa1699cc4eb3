"""A model's parts, put together as a GGUF file."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import gguf

from einloom._engine.stepper import Params
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.gguf.checkpoint import GgufCheckpoint
from einloom._formats.gguf.writer import Metadata, OnWritten, PendingTensor, write_gguf_file
from einloom._formats.sampling import sampling_for_gguf
from einloom._records import record
from einloom._text.tokenizer import Tokenizer
from einloom.models._architecture.base import Architecture
from einloom.models._gguf.grouping import regrouped
from einloom.models._gguf.hyperparameters import require_writable
from einloom.models._gguf.tensors import pending_tensors
from einloom.models._gguf.tokens import tokenizer_metadata
from einloom.models._mixes import MIXES, mixed_formats

_NAME, _FILE_TYPE = "general.name", "general.file_type"
# These describe the source file, where its other general keys, such as its licence, describe the model.
_NOT_KEPT = ("general.architecture", "general.alignment", _FILE_TYPE)
# llama.cpp changes how it tokenises for a model with one of these in its name.
_TELLING_NAMES = re.compile("phi-?3|modern-bert", re.IGNORECASE)


@record
class GgufExport:
    """All that can be refused in advance has been, and no weight is converted yet."""

    family: str
    metadata: Metadata
    tensors: Sequence[PendingTensor]

    def write(self, path: Path, on_written: OnWritten = lambda count, name: None) -> None:
        write_gguf_file(path, self.family, self.metadata, self.tensors, on_written)


def prepare_export(
    checkpoint: Checkpoint,
    architecture: Architecture,
    params: Params,
    tokenizer: Tokenizer | None,
    quantize: str | None,
) -> GgufExport:
    """`quantize` narrows the weights on their way to the file, after an adapter has been folded into them."""
    layout = require_writable(architecture, checkpoint.settings(file_names.CONFIG), checkpoint.source)
    layout.warn_of_losses(checkpoint.source)
    source = checkpoint if isinstance(checkpoint, GgufCheckpoint) else None
    kept: Metadata = dict(source.read_metadata()) if source else {}
    of_tokenizer = tokenizer_metadata(checkpoint, tokenizer, layout.model.vocab, kept, layout.architecture.name)
    plain, weights = pending_tensors(layout, params, source.tensors if source else {}, quantize)

    general = _name(checkpoint) | sampling_for_gguf(checkpoint.settings(file_names.GENERATION_CONFIG).values)
    general |= {key: value for key, value in kept.items() if key.startswith("general.") and key not in _NOT_KEPT}
    general |= {"general.type": "model", "general.quantization_version": gguf.GGML_QUANT_VERSION}
    matrices = {layer.weight: weights[layer.weight] for layer in plain.matrices() if layer.weight in weights}
    if _FILE_TYPE in kept and source and _has_same_types(source, matrices):
        general[_FILE_TYPE] = kept[_FILE_TYPE]
    elif (file_type := _file_type(plain, matrices, quantize)) is not None:
        general[_FILE_TYPE] = file_type
    tensors = [PendingTensor(name, "F32", array.shape, array.copy) for name, array in layout.rope_tensors.items()]
    tensors += regrouped(list(weights.values()), layout.architecture)
    return GgufExport(layout.architecture.name, general | layout.metadata | of_tokenizer, tensors)


def _name(checkpoint: Checkpoint) -> Metadata:
    """That of its folder, file or repository."""
    name = re.sub(r"(?i)\.gguf$", "", Path(checkpoint.source).name).encode(errors="replace").decode()
    return {_NAME: name} if name and not _TELLING_NAMES.search(name) else {}


def _has_same_types(source: GgufCheckpoint, matrices: dict[str, PendingTensor]) -> bool:
    before = {name: tensor.dtype_code for name, tensor in source.tensors.items()}
    return all(before.get(name, tensor.dtype_code) == tensor.dtype_code for name, tensor in matrices.items())


def _file_type(model: Architecture, matrices: dict[str, PendingTensor], quantize: str | None) -> int | None:
    """The label that tools show: the mix that the matrices follow, or else the type that most of the weights have."""
    weights: Counter[str] = Counter()
    for tensor in matrices.values():
        weights[tensor.dtype_code] += math.prod(tensor.shape)
    commonest = weights.most_common(1)[0][0]

    def follows(mix: str) -> bool:
        formats = mixed_formats(model, mix)
        return bool(formats) and all(matrices[n].dtype_code == f.name.upper() for n, f in formats.items())

    mixes = [mix.upper() for mix in ([quantize] if quantize else []) + list(MIXES) if follows(mix)]
    labels = {kind.name.partition("_")[2]: int(kind) for kind in gguf.LlamaFileType}
    names = *mixes, commonest, f"{commonest}_M", f"{commonest}_MOE"
    return next((labels[name] for name in names if name in labels), None)
