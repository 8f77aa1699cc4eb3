"""The compiled programs of training: forward, backward and update in one executable for batches of every size."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._errors import DataError
from einloom._training.data.examples import Example
from einloom._training.data.labelled import IGNORED
from einloom._transforms.jit import Jitted
from einloom.models._language_model import LanguageModel
from einloom.optim._optimizers import Optimizer, State, joint_norm

MAX_ROWS = 4096
_MAX_TARGETS = 1 << 22


class Batch(NamedTuple):
    """The head runs only where there is something to predict, so prompts and padding cost it nothing."""

    ids: Tensor  # [batch, seq]
    positions: Tensor  # [target], counted along the rows of ids laid end to end
    targets: Tensor  # [target], the token that follows each of those positions

    @property
    def size(self) -> int:
        return int(self.targets.shape[0])


def make_batch(ids: NDArray[np.integer], labels: NDArray[np.integer] | None = None) -> Batch:
    """From [batch, seq] arrays as `model.loss` takes them."""
    following = (ids if labels is None else labels)[:, 1:].reshape(-1)
    positions = np.flatnonzero(following != IGNORED)
    if not 0 < len(positions) <= _MAX_TARGETS:
        raise DataError(f"a batch needs from 1 to {_MAX_TARGETS:,} tokens to predict, not {len(positions):,}")
    return Batch(
        el.tensor(ids[:, :-1], names=("batch", "seq"), dtype="int32"),
        el.tensor(positions, names=("target",), dtype="int32"),
        el.tensor(following[positions], names=("target",), dtype="int32"),
    )


def batches(examples: Sequence[Example], size: int) -> Iterator[Batch]:
    """Examples of like length go together, for less padding."""
    ordered = sorted(examples, key=lambda example: len(example.ids))
    for start in range(0, len(ordered), size):
        rows = ordered[start : start + size]
        shape = len(rows), len(rows[-1].ids)
        ids, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        for row, example in enumerate(rows):
            ids[row, : len(example.ids)], labels[row, : len(example.ids)] = example
        yield make_batch(ids, labels)


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float


class Scorer:
    """The loss of held-out batches."""

    def __init__(self, model: LanguageModel) -> None:
        def total(frozen: Params, trained: Params, batch: Batch) -> tuple[Tensor, Params]:
            return model._architecture.summed_loss(frozen | trained, *batch), trained

        # Donating the trained weights and taking them back keeps them in the layout that the step overwrites.
        self._total = _compiled(model, total, donated=(1,))

    def summed_loss(self, frozen: Params, trained: Params, batch: Batch) -> float:
        """`trained` is refilled in place, with the same values."""
        loss, same = self._total(frozen, trained, batch)
        trained.update(same)
        return float(loss.item())


class Trainer:
    """Trains a model's adapter if it has one, and else all of its weights. The model itself is left as it is.

    What is trained is a float32 copy, which each step overwrites. The other weights are the model's own tensors.
    `resumed` gives the trained weights and the optimiser's state of an earlier trainer.
    """

    def __init__(self, model: LanguageModel, optimizer: Optimizer, resumed: tuple[Params, State] | None = None) -> None:
        decoder, params = model._architecture, model._params
        names = trained_names(model)
        self.frozen = {name: model._running_params[name] for name in params if name not in names}
        if resumed is None:
            self.trained: Params = _compiled(model, _widened)({name: params[name] for name in sorted(names)})
            for name in names:
                params[name]._value.stored().drop_pages()
            self.state: State = _compiled(model, optimizer.init)(self.trained)
        else:
            self.trained, self.state = resumed
        self._sums: Params | None = None
        self._scorer = Scorer(model)

        def gradients(frozen: Params, trained: Params, batch: Batch, count: Tensor) -> tuple[Tensor, Params]:
            def share_of_loss(trained: Params) -> Tensor:
                return decoder.summed_loss(frozen | trained, *batch) / count

            result: tuple[Tensor, Params] = el.value_and_grad(share_of_loss)(trained)
            return result

        def update(trained: Params, state: State, grads: Params) -> tuple[Params, State, Tensor]:
            return *optimizer.step(trained, grads, state), joint_norm(el.tree.flatten(grads)[0])

        def step(
            frozen: Params, trained: Params, state: State, batch: Batch, count: Tensor
        ) -> tuple[Params, State, Tensor, Tensor]:
            loss, grads = gradients(frozen, trained, batch, count)
            return *update(trained, state, grads), loss

        def accumulate(
            frozen: Params, trained: Params, sums: Params, batch: Batch, count: Tensor
        ) -> tuple[Params, Params, Tensor]:
            loss, grads = gradients(frozen, trained, batch, count)
            return trained, {name: sums[name] + grads[name] for name in sums}, loss

        def spend(trained: Params, state: State, sums: Params) -> tuple[Params, State, Tensor, Params]:
            return *update(trained, state, sums), _zeros(sums)

        self._step = _compiled(model, step, donated=(1, 2))
        self._accumulate = _compiled(model, accumulate, donated=(1, 2))
        self._spend = _compiled(model, spend, donated=(0, 1, 2))
        self._zeros = _compiled(model, _zeros)

    def step(self, batches: Sequence[Batch]) -> StepResult:
        """One update on the mean loss over all targets, which is the same however they are split into batches."""
        count = np.float32(sum(batch.size for batch in batches))
        if len(batches) == 1:
            self.trained, self.state, norm, loss = self._step(self.frozen, self.trained, self.state, batches[0], count)
            return StepResult(loss.item(), norm.item())
        sums, total = self._sums or self._zeros(self.trained), 0.0
        for batch in batches:
            self.trained, sums, loss = self._accumulate(self.frozen, self.trained, sums, batch, count)
            total += loss.item()
        self.trained, self.state, norm, self._sums = self._spend(self.trained, self.state, sums)
        return StepResult(total, norm.item())

    def summed_loss(self, batch: Batch) -> float:
        return self._scorer.summed_loss(self.frozen, self.trained, batch)


def trained_names(model: LanguageModel) -> frozenset[str]:
    return model._adapter.trained if model._adapter else frozenset(model._params)


def _compiled(model: LanguageModel, function: Callable[..., Any], donated: tuple[int, ...] = ()) -> Jitted:
    return model._jit(function, donated, batch=MAX_ROWS, seq=model._architecture.context_length, target=_MAX_TARGETS)


def _widened(params: Params) -> Params:
    return {name: weight.astype("float32") for name, weight in params.items()}


def _zeros(like: Params) -> Params:
    return {name: el.zeros_like(weight) for name, weight in like.items()}
