"""What a method of training supplies: the batches of a step, their loss, and the model that comes of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from einloom import Tensor
from einloom._distributed.replicas import Replicas
from einloom._engine.stepper import Params
from einloom._records import record
from einloom._tensor.borrowing import adopt
from einloom._training.settings import RunSettings
from einloom.models._model import Model

E = TypeVar("E")  # an example
M = TypeVar("M", bound=Model[Any])


class Loss(NamedTuple):
    """Of one batch. The figures go into the log under their names."""

    total: Tensor  # a sum, which the step divides by `StepWork.divisor`
    sums: Mapping[str, Tensor] = {}  # added up and divided likewise
    peaks: Mapping[str, Tensor] = {}  # of which the step keeps the largest


class StepWork(NamedTuple):
    batches: Sequence[Any]  # trees of tensors: this replica's share, which may be nothing
    divisor: float  # the tokens, pairs or texts over which the loss is a mean, in all replicas together
    figures: Mapping[str, float] = MappingProxyType({})  # for the log


def along(axis: str, numbers: ArrayLike) -> Tensor:
    """A batch's ids or places."""
    return adopt(np.array(numbers, np.int32), axis)


class Weights(Protocol):
    """The weights as they now are."""

    @property
    def params(self) -> Params:
        """Good until the next update, which overwrites the trained ones."""

    def apply(self, function: Callable[[Params, Any], Any], batch: Any) -> Any:
        """`function(params, batch)`, compiled once for all batches."""


@record
class Occasion:
    step: int | None  # the updates so far, or None for held-out data, which gets no dropout
    weights: Weights
    replicas: Replicas


class Objective(ABC, Generic[M, E]):
    """Trains the model's adapter if it has one, and else all of its weights."""

    def __init__(self, model: M, settings: RunSettings) -> None:
        self.model, self.settings = model, settings

    @property
    def trained_names(self) -> frozenset[str]:
        return self.model._adapter.trained if self.model._adapter else frozenset(self.model._params)

    @property
    def decayed_names(self) -> set[str]:
        """Matrices and their adapters. Norms and biases are spared, as in Transformers."""
        architecture = self.model._architecture
        factors = {name for update in architecture.updates.values() for name in update.shapes()}
        return factors | {layer.weight for layer in architecture.adaptable_layers()}

    def frozen(self) -> Params:
        """What `loss` finds among its params besides the trained weights."""
        trained = self.trained_names
        return {name: self.model._running_params[name] for name in self.model._params if name not in trained}

    @property
    @abstractmethod
    def bounds(self) -> dict[str, int]:
        """The axes whose extents differ between batches, each with its largest."""

    @abstractmethod
    def work(self, examples: Sequence[E], occasion: Occasion) -> StepWork:
        """Every rank is given all examples of a step. The result may depend on nothing but the arguments."""

    @abstractmethod
    def loss(self, params: Params, batch: Any) -> Loss:
        """A pure function, which is traced."""

    def badness(self, figures: dict[str, float]) -> float:
        """From the figures of held-out data to the one that the best checkpoint has least of."""
        return figures["loss"]

    def tuned(self, params: Params) -> M:
        return self.model._with_params({name: params[name] for name in self.model._params})

    def export(self, folder: Path, params: Params) -> None:
        """Only the leading rank calls this."""
        tuned = self.tuned(params)
        if adapter := tuned._adapter:
            base = tuned._checkpoint
            adapter = replace(adapter, documents=base.documents_for_adapter(adapter.documents))
            adapter.with_base_revision(base.source, base.revision).save(folder, params)
        else:
            tuned.save(folder)
