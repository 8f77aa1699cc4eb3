"""The compiled programs of training: forward, backward and update, each one executable for batches of every size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._distributed.replicas import Replicas
from einloom._engine.stepper import Params
from einloom._training.objective import Loss, Objective, StepWork
from einloom._training.tally import Tally
from einloom._transforms.jit import Jitted
from einloom.models._model import Model
from einloom.optim._optimizers import Optimizer, Schedule, State, joint_norm


class Scorer:
    """Runs an objective's functions on weights, and changes none."""

    def __init__(self, objective: Objective[Any, Any], replicas: Replicas, frozen: Params, trained: Params) -> None:
        self._objective, self._replicas = objective, replicas
        self.frozen, self.trained = frozen, trained
        self._applied: dict[Callable[[Params, Any], Any], Jitted] = {}

    @property
    def params(self) -> Params:
        return self.frozen | self.trained

    def apply(self, function: Callable[[Params, Any], Any], batch: Any) -> Any:
        def applied(frozen: Params, trained: Params, batch: Any) -> tuple[Any, Params]:
            return function(frozen | trained, batch), trained

        if function not in self._applied:
            # Donating the trained weights and taking them back keeps them in the layout that the update overwrites.
            self._applied[function] = self._compiled(applied, donated=(1,))
        result, self.trained = self._applied[function](self.frozen, self.trained, batch)
        return result

    def tally(self, batches: Sequence[Any]) -> Tally:
        """Of these batches, and those of the other replicas."""
        return Tally.of([self.apply(self._objective.loss, batch) for batch in batches]).of_all(self._replicas)

    def _compiled(self, function: Callable[..., Any], donated: tuple[int, ...] = ()) -> Jitted:
        model: Model[Any] = self._objective.model
        return model._jit(function, donated, **self._objective.bounds)


class Trainer(Scorer):
    """What is trained is a float32 copy, which each step overwrites. The other weights are the model's own tensors.

    `rate` is the optimiser's, by which the weights also decay.
    `resumed` gives the trained weights and the optimiser's state of an earlier trainer.
    """

    def __init__(
        self,
        objective: Objective[Any, Any],
        replicas: Replicas,
        optimizer: Optimizer,
        rate: Schedule,
        resumed: tuple[Params, State] | None = None,
    ) -> None:
        super().__init__(objective, replicas, objective.frozen(), {})
        self._rate, self._optimizer = rate, optimizer
        if resumed is None:
            start = {name: objective.model._params[name] for name in sorted(objective.trained_names)}
            self.trained = self._compiled(_widened)(start)
            for weight in start.values():
                weight._value.stored().drop_pages()
            self.state: State = self._compiled(self._optimizer.init)(self.trained)
        else:
            self.trained, self.state = resumed
        self._sums: Params | None = None
        self._at_once = self._compiled(self._traced_whole_step, donated=(1, 2))
        self._accumulate = self._compiled(self._traced_accumulation, donated=(1, 2))
        self._spend = self._compiled(self._traced_spending, donated=(0, 1, 2))

    def step(self, work: StepWork) -> dict[str, float]:
        """One update on the mean loss, which is the same however it is split. Gives the figures for the log."""
        divisor, losses = np.float32(work.divisor), []
        # Sums of gradients cost a pass over the trained weights. For an adapter's, a second program would cost more.
        if self._objective.settings.full and len(work.batches) == self._replicas.count == 1:
            self.trained, self.state, norm, loss = self._at_once(
                self.frozen, self.trained, self.state, work.batches[0], divisor
            )
            losses.append(loss)
        else:
            sums = self._sums or self._compiled(_zeros)(self.trained)
            for batch in work.batches:
                self.trained, sums, loss = self._accumulate(self.frozen, self.trained, sums, batch, divisor)
                losses.append(loss)
            self.trained, self.state, norm, self._sums = self._spend(self.trained, self.state, sums)
        figures = Tally.of(losses).of_all(self._replicas).figures(work.divisor)
        return {**figures, "grad_norm": float(norm.item()), **work.figures}

    def _traced_whole_step(
        self, frozen: Params, trained: Params, state: State, batch: Any, divisor: Tensor
    ) -> tuple[Params, State, Tensor, Loss]:
        loss, grads = self._gradients(frozen, trained, batch, divisor)
        return *self._updated(trained, state, grads), loss

    def _traced_accumulation(
        self, frozen: Params, trained: Params, sums: Params, batch: Any, divisor: Tensor
    ) -> tuple[Params, Params, Loss]:
        loss, grads = self._gradients(frozen, trained, batch, divisor)
        return trained, {name: sums[name] + grads[name] for name in sums}, loss

    def _traced_spending(self, trained: Params, state: State, sums: Params) -> tuple[Params, State, Tensor, Params]:
        return *self._updated(trained, state, self._replicas.summed(sums)), _zeros(sums)

    def _gradients(self, frozen: Params, trained: Params, batch: Any, divisor: Tensor) -> tuple[Loss, Params]:
        def share_of_mean(trained: Params) -> tuple[Tensor, Loss]:
            loss = self._objective.loss(frozen | trained, batch)
            return loss.total / divisor, loss

        (_, loss), grads = el.value_and_grad(share_of_mean, has_aux=True)(trained)
        return loss, grads

    def _updated(self, trained: Params, state: State, grads: Params) -> tuple[Params, State, Tensor]:
        if decay := self._objective.settings.weight_decay:
            kept = 1 - self._rate(state["step"]) * decay
            decayed = self._objective.decayed_names
            trained = {name: weight * kept if name in decayed else weight for name, weight in trained.items()}
        return *self._optimizer.step(trained, grads, state), joint_norm(el.tree.flatten(grads)[0])


def _widened(params: Params) -> Params:
    return {name: weight.astype("float32") for name, weight in params.items()}


def _zeros(like: Params) -> Params:
    return {name: el.zeros_like(weight) for name, weight in like.items()}
