"""SGD and AdamW. Each parameter's update is elementwise code, which the compiler fuses into one kernel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import einloom as el
from einloom import Tensor
from einloom._errors import ArgumentError, DTypeError, ShapeError
from einloom._trees import flatten, leaves_like, unflatten

Schedule: TypeAlias = Callable[[Any], Any]
Rate: TypeAlias = float | Tensor | Schedule
State: TypeAlias = dict[str, Any]
# From a parameter, its gradient and its moments to the new parameter and the new moments.
_UpdateRule: TypeAlias = Callable[..., tuple[Tensor, ...]]

_NARROW = ("float16", "bfloat16")


def sgd(lr: Rate, momentum: float = 0.0) -> Optimizer:
    """Gradient descent, as `torch.optim.SGD`. `lr` is a number, or a function of the number of steps taken."""
    return _Sgd(_rate("sgd", lr), None, _number("sgd", "momentum", momentum))


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    clip_norm: float | None = None,
) -> Optimizer:
    """As `torch.optim.AdamW`. `clip_norm` first scales the gradients so that their joint norm is at most that."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ArgumentError(f"adamw: betas must be a pair such as (0.9, 0.999), not {betas!r}")
    if clip_norm is not None and _number("adamw", "clip_norm", clip_norm) == 0:
        raise ArgumentError("adamw: a clip_norm of 0 would erase every gradient; pass None not to clip")
    first, second = (_number("adamw", "betas", beta, below=1) for beta in betas)
    eps, weight_decay = _number("adamw", "eps", eps), _number("adamw", "weight_decay", weight_decay)
    return _AdamW(_rate("adamw", lr), clip_norm and float(clip_norm), first, second, eps, weight_decay)


def warmup_cosine(peak: float, warmup: int, steps: int) -> Schedule:
    """A rate that climbs from 0 to `peak` in `warmup` steps, falls along a cosine to 0 at `steps`, and stays there."""
    peak = _number("warmup_cosine", "peak", peak)
    if not (isinstance(warmup, Integral) and isinstance(steps, Integral) and 0 <= warmup < steps):
        raise ArgumentError(f"warmup_cosine: needs integers with 0 <= warmup < steps, not {warmup!r} and {steps!r}")

    def schedule(step: Any) -> Tensor:
        taken = el.tensor(step, dtype="float64")
        progress = el.minimum((taken - warmup) / (steps - warmup), 1)
        share = el.where(taken < warmup, taken / max(warmup, 1), (1 + el.cos(math.pi * progress)) / 2)
        return (peak * share).astype("float32")

    return schedule


@dataclass(frozen=True, eq=False)
class Optimizer(ABC):
    """Holds settings only. Its state is a dict of tensors, which `el.save` stores and `el.jit` can donate."""

    _lr: Rate
    _clip_norm: float | None

    def init(self, params: Any) -> State:
        """The state before the first step."""
        leaves, structure = flatten(params)
        weights = [_floating(leaf, "a parameter") for leaf in leaves]
        state: State = {"step": el.zeros((), "int32")}
        for moment in self._moments():
            state[moment] = unflatten(structure, [el.zeros_like(p, _state_dtype(p)) for p in weights])
        # What rounding took from each 16-bit parameter, without which small updates would never add up.
        state["remainder"] = {i: el.zeros_like(p, "float32") for i, p in enumerate(weights) if p.dtype.name in _NARROW}
        return state

    def step(self, params: Any, grads: Any, state: State) -> tuple[Any, State]:
        """The new parameters and the new state."""
        if not isinstance(state, Mapping) or set(state) != {"step", "remainder", *self._moments()}:
            raise ArgumentError("step(params, grads, state) takes the state from this optimiser's init or last step")
        leaves, structure = flatten(params)
        weights = [_floating(leaf, "a parameter") for leaf in leaves]
        if set(state["remainder"]) != {i for i, p in enumerate(weights) if p.dtype.name in _NARROW}:
            raise DTypeError("step: the state was made for parameters of other dtypes; call init again")

        def like_params(tree: Any, what: str) -> list[Tensor]:
            return [_like(p, leaf, what) for p, leaf in zip(weights, leaves_like(structure, tree, f"step: {what}"))]

        gradients = like_params(grads, "grads")
        if self._clip_norm is not None:
            gradients = _clipped(gradients, self._clip_norm)
        moments = [like_params(state[moment], f"state[{moment!r}]") for moment in self._moments()]
        lr = el.tensor(self._lr(state["step"]) if callable(self._lr) else self._lr, dtype="float64")
        if lr.ndim:
            raise ShapeError(f"step: the learning rate must be a scalar, not of shape {lr.shape}")
        rule = self._rule(lr, state["step"] + 1)

        rows, remainders = [], {}
        for i, (p, *others) in enumerate(zip(weights, gradients, *moments)):
            narrow = i in state["remainder"]
            exact, *new_moments = rule(p.astype("float32") + state["remainder"][i] if narrow else p, *others)
            rounded = exact.astype(p.dtype)
            if narrow:
                remainders[i] = exact - rounded
            rows.append((rounded, *new_moments))
        new_params, *trees = (unflatten(structure, [row[i] for row in rows]) for i in range(1 + len(moments)))
        return new_params, {"step": state["step"] + 1, **dict(zip(self._moments(), trees)), "remainder": remainders}

    @abstractmethod
    def _moments(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _rule(self, lr: Tensor, number: Tensor) -> _UpdateRule:
        """The update of the step with this number, counted from 1. Its scalars are worked out once, in float64."""


@dataclass(frozen=True, eq=False)
class _Sgd(Optimizer):
    _momentum: float

    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self._momentum else ()

    def _rule(self, lr: Tensor, number: Tensor) -> _UpdateRule:
        def update(p: Tensor, gradient: Tensor, velocity: Tensor | None = None) -> tuple[Tensor, ...]:
            if velocity is None:
                return (p - lr.astype(p.dtype) * gradient,)
            velocity = self._momentum * velocity + gradient
            return p - lr.astype(p.dtype) * velocity, velocity

        return update


@dataclass(frozen=True, eq=False)
class _AdamW(Optimizer):
    _beta1: float
    _beta2: float
    _eps: float
    _weight_decay: float

    def _moments(self) -> tuple[str, ...]:
        return "mean", "variance"

    def _rule(self, lr: Tensor, number: Tensor) -> _UpdateRule:
        count = number.astype("float64")
        scalars = 1 - lr * self._weight_decay, lr / (1 - self._beta1**count), el.rsqrt(1 - self._beta2**count)

        def update(p: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, ...]:
            decay, size, unbias = (scalar.astype(p.dtype) for scalar in scalars)
            mean = self._beta1 * mean + (1 - self._beta1) * gradient
            variance = self._beta2 * variance + (1 - self._beta2) * gradient * gradient
            decayed = p * decay if self._weight_decay else p
            return decayed - size * mean / (el.sqrt(variance) * unbias + self._eps), mean, variance

        return update


def joint_norm(gradients: Sequence[Tensor]) -> Tensor:
    return el.sqrt(sum(((gradient * gradient).sum() for gradient in gradients), el.zeros(())))


def _clipped(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    """As `torch.nn.utils.clip_grad_norm_`."""
    factor = el.minimum(limit / (joint_norm(gradients) + 1e-6), 1)
    return [gradient * factor.astype(gradient.dtype) for gradient in gradients]


def _state_dtype(p: Tensor) -> str:
    return "float32" if p.dtype.name in _NARROW else p.dtype.name


def _floating(leaf: Any, what: str) -> Tensor:
    tensor = leaf if isinstance(leaf, Tensor) else el.tensor(leaf)
    if tensor.dtype.name not in (*_NARROW, "float32", "float64"):
        raise DTypeError(f"{what} is {tensor.dtype}, but optimisers update floats; keep it out of the trained tree")
    return tensor


def _like(p: Tensor, leaf: Any, what: str) -> Tensor:
    """`leaf` in the axis order of its parameter and in the dtype of the arithmetic. It must not merely broadcast."""
    tensor = _floating(leaf, f"a leaf of {what}")
    if p.names and tensor.names != p.names and set(tensor.names or ()) == set(p.names):
        tensor = tensor.transpose(*p.names)
    if (tensor.shape, tensor.names) != (p.shape, p.names):
        raise ShapeError(f"step: {what} has {tensor.sizes or tensor.shape} where params has {p.sizes or p.shape}")
    return tensor.astype(_state_dtype(p))


def _rate(optimiser: str, lr: Rate) -> Rate:
    return lr if isinstance(lr, Tensor) or callable(lr) else _number(optimiser, "lr", lr)


def _number(function: str, name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise ArgumentError(f"{function}: {name} must be a number that is at least 0 and {bound}, not {value!r}")
    return float(value)
