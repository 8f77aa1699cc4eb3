"""What the objects that `load` returns have in common: their weights, and saving and adapting them."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Self, TypeVar, cast

import numpy as np

from einloom import Tensor
from einloom._backends.device import Device, Prepared
from einloom._backends.registry import device_of
from einloom._distributed.process_group import ProcessGroup
from einloom._engine.stepper import Params
from einloom._errors import CheckpointError, warn
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Config
from einloom._formats.files import as_path
from einloom._ir.sharding import Sharding
from einloom._ir.value import Value
from einloom._tensor.borrowing import adopt
from einloom._text.tokenizer import Tokenizer
from einloom._text.tokenizer_files import read_tokenizer
from einloom._transforms.jit import Jitted
from einloom.models._adapter import Adapter, attach_new, fold
from einloom.models._architecture.base import Architecture
from einloom.models._params import WEIGHT_DTYPES, Mapped, conform_params, map_params
from einloom.models._saving import save_folder
from einloom.models._stored_adapter import adapt_params

if TYPE_CHECKING:
    from einloom.models._gguf.export import GgufExport

A = TypeVar("A", bound=Architecture)

MAX_BATCH = 65_536
_TASKS = ("generate", "stream", "score", "logits", "loss", "embed", "hidden_states", "classify", "rerank", "preprocess")


class WrongKindError(CheckpointError, AttributeError):
    """A model was asked for what another kind of model does."""


class Model(ABC, Generic[A]):
    """An architecture with its weights. It never changes, and threads may share it."""

    _KIND: ClassVar[str]
    _DOCUMENTS: ClassVar[tuple[str, ...]]  # a cached copy is complete once it is known whether it has these
    _ADAPTER_TASKS: ClassVar[tuple[str, ...]]  # PEFT's task types
    _replaced: frozenset[str] = frozenset()  # the weights that are not those of its files

    def __init__(
        self, checkpoint: Checkpoint, architecture: A, processes: ProcessGroup, quantize: str | None, device: Device
    ) -> None:
        if checkpoint.adapter is not None:
            checkpoint.adapter.settings.allow_only("task_type", *self._ADAPTER_TASKS)
        self._adapter, checkpoint, mapped = self._completed(checkpoint, map_params(checkpoint, architecture, quantize))
        self._processes, self._quantize, self._device = processes, quantize, device
        self._take_up(checkpoint, mapped)
        if lost := ", ".join(sorted(_formats_of(mapped.params) - _formats_of(self._params))):
            warn(f"{device.name} has no kernels for quantised weights in {lost}, so it holds their values as float32")

    def _completed(self, checkpoint: Checkpoint, mapped: Mapped) -> tuple[Adapter | None, Checkpoint, Mapped]:
        """The stored weights with what goes on top of them, and the checkpoint with a config that describes them."""
        if checkpoint.adapter is None:
            return None, checkpoint, mapped
        return adapt_params(checkpoint, checkpoint.adapter, mapped)

    def _take_up(self, checkpoint: Checkpoint, mapped: Mapped) -> None:
        settled, params, self._stored_names, self._other_heads = mapped
        self._architecture, self._checkpoint, shards = cast(A, settled), checkpoint, self._processes.count
        self._config = Config(checkpoint.settings(file_names.CONFIG).values)
        self._tokenizer = read_tokenizer(checkpoint)
        self._sharding = Sharding(shards, settled.split_axes) if shards > 1 else None
        self._params = self._placed(params)
        self._compile()

    @abstractmethod
    def _compile(self) -> None:
        """Make the architecture's compiled functions, which take the weights as an argument."""

    @abstractmethod
    def _sample_calls(self, tokens: int) -> Iterator[tuple[str, Prepared | None]]:
        """The model's main work on made-up input, by name, for profiling."""

    @property
    def config(self) -> Config:
        """The contents of config.json, by key or by attribute."""
        return self._config

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Has `encode` and `decode`; None if the checkpoint has no tokenizer.json."""
        return self._tokenizer

    @property
    def params(self) -> Params:
        """A new dict of the weights: named tensors in their stored dtype and shape, keyed by checkpoint name."""
        private, weights = self._private_params, detached(self._params)
        return {self._stored_names.get(name, name): x for name, x in weights.items() if name not in private}

    def with_params(self, params: Mapping[str, Tensor]) -> Self:
        """The same model with other weights. It shares this one's compiled code."""
        model = self._with_params(detached(self._conformed(params, WEIGHT_DTYPES)))
        model._replaced = frozenset(model._params)
        return model

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint that einloom and Transformers open, in place of any model in the folder.

        An adapter is folded into the weights, and quantised weights are written as float32. Other files stay.
        A path that ends in .gguf gets one file for llama.cpp instead, in which quantised weights keep their blocks.
        """
        path = as_path(folder, "save's folder")
        if path.name.lower().endswith(".gguf") and not path.is_dir():
            self._as_gguf().write(path)
        else:
            self._save(path)

    def __repr__(self) -> str:
        adapted = " with an adapter" if self._adapter else ""
        return f"<{type(self._architecture.family).__name__} model from {self._checkpoint.folder}{adapted}>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name in _TASKS:
                self._refuse(name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _refuse(self, task: str) -> NoReturn:
        offered = ", ".join(name for name in _TASKS if hasattr(type(self), name))
        raise WrongKindError(f"{self._checkpoint.source} is {self._KIND}, which has no {task}; it has {offered}")

    def _traceable(self, params: Mapping[str, Tensor]) -> Params:
        """Derivatives are checked in float64, so the pure functions take that too."""
        return self._conformed(params, (*WEIGHT_DTYPES, "float64"))

    def _conformed(self, params: Mapping[str, Tensor], dtypes: tuple[str, ...]) -> Params:
        if isinstance(params, Mapping):
            params = {
                **{self._stored_names.get(name, name): self._params[name] for name in self._private_params},
                **params,
            }
        return conform_params(params, self._architecture, self._stored_names, dtypes)

    @property
    def _private_params(self) -> set[str]:
        """Those that `params` leaves out, and `with_params` keeps."""
        return set()

    def _jit(self, function: Callable[..., Any], donated: tuple[int, ...] = (), **bounds: int) -> Jitted:
        return Jitted(function, donated=donated, bounds=bounds, sharding=self._sharding, device=self._device.name)

    def _placed(self, params: Params) -> Params:
        """A sharded model's weights wait, so that only each rank's part reaches its device."""

        def place(weight: Tensor) -> Tensor:
            value = weight._value
            if value.storage is None or device_of(value.storage) is self._device:
                return weight
            storage = self._device.place(value.storage, value.dtype, lazily=self._sharding is not None)
            return Tensor(Value(value.type, None, storage))

        return {name: place(weight) for name, weight in params.items()}

    @cached_property
    def _running_params(self) -> Params:
        """With the matrices rounded once, if each product would round them. `_params` stay as they are stored."""
        architecture = self._architecture
        names = [layer.weight for layer in architecture.matrices() if not layer.is_embedding]
        held_as = [architecture.aliases.get(name, name) for name in names]
        matrices = {name: self._params[name] for name in held_as}
        wide = {name: matrix for name, matrix in matrices.items() if matrix.dtype != "bfloat16"}
        if not (wide and architecture.rounds_products):
            return self._params
        rounded: Params = self._jit(lambda wide: {name: x.astype("bfloat16") for name, x in wide.items()})(wide)
        for matrix in wide.values():
            matrix._value.stored().drop_pages()
        return self._params | rounded

    def _with_params(self, params: Params) -> Self:
        """This borrows the tensors, so the model is good only until one of them is donated."""
        model = copy.copy(self)
        vars(model).pop("_running_params", None)
        model._params = self._placed(params)
        return model

    def _save(self, folder: Path, dtype: np.dtype[Any] | None = None) -> None:
        save_folder(self._checkpoint, folder, self._mapped, dtype)

    @property
    def _mapped(self) -> Mapped:
        return Mapped(self._architecture, self._params, self._stored_names, self._other_heads)

    def _as_gguf(self, quantize: str | None = None) -> GgufExport:
        from einloom.models._gguf.export import prepare_export  # the gguf package is slow to import

        return prepare_export(self._checkpoint, self._architecture, self._params, self._tokenizer, quantize)

    def _with_new_adapter(self, rank: int, alpha: float, targets: Sequence[str], seed: int) -> Self:
        base = self._checkpoint.source
        return self._rebuilt(*attach_new(base, self._architecture, self._params, rank, alpha, targets, seed))

    def _with_adapter_folded(self) -> Self:
        plain, weights = fold(self._architecture, self._params)
        params = {name: adopt(weights[name].read(), names=tuple(axes)) for name, axes in plain.param_shapes()}
        return self._rebuilt(None, plain, params)

    def _rebuilt(self, adapter: Adapter | None, architecture: Architecture, params: Params) -> Self:
        model = self._with_params(params)
        model._adapter, model._architecture = adapter, cast(A, architecture)
        model._compile()
        return model


def detached(params: Params) -> Params:
    """Other tensors over the same memory. Donating one of a pair then neither overwrites the other nor uses it up."""
    others = dict(params)
    for name, weight in params.items():
        value = weight._value
        if value.scope is None:  # a traced weight has no memory
            others[name] = Tensor(Value(value.type, None, value.stored().share()))
    return others


def _formats_of(params: Params) -> set[str]:
    encodings = (weight._value.type._encoding for weight in params.values())
    return {encoding.format.name for encoding in encodings if encoding}
