"""Low-rank adapters, stacked so that each token of a step can name its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._backends.device import Device
from einloom._engine.stepper import ADAPTER_AXIS, Params
from einloom._integers import round_up
from einloom._ir.builder import emit_one
from einloom._ops.grouped import GroupedContract

RANK = "rank"
_RANK_STEP = 8  # a narrower product would not fill a vector
_MOST_KEPT = 8  # unless one step wants more

_numbers = itertools.count()


class StackableAdapter:
    """`factors` gives tensors with a "rank" axis, by their names among the params. Any that it lacks are zeros."""

    def __init__(self, factors: Callable[[], Params], fingerprint: str = "") -> None:
        self.factors, self.fingerprint = factors, fingerprint  # by which ranks know that they mean the same one
        self.scope = f"adapter {next(_numbers)}".encode()


class AdapterStack:
    def __init__(self, adapters: Sequence[StackableAdapter], device: Device) -> None:
        self._places = {adapter.scope: place for place, adapter in enumerate(adapters)}
        self.extents = {ADAPTER_AXIS: len(adapters)}
        factors = [adapter.factors() for adapter in adapters]
        names = sorted({name for own in factors for name in own})
        self.params = {name: _stacked([own.get(name) for own in factors], device) for name in names}

    def __contains__(self, adapter: StackableAdapter) -> bool:
        return adapter.scope in self._places

    def place_of(self, scope: bytes) -> int:
        return self._places.get(scope, -1)


class AdapterShelf:
    """Keeps a stack of the adapters that were last wanted, for as long as someone refers to one of them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._known: WeakValueDictionary[bytes, StackableAdapter] = WeakValueDictionary()  # the latest last
        self._stack: AdapterStack | None = None

    def stack_with(self, adapters: Iterable[StackableAdapter | None]) -> AdapterStack | None:
        """None if no adapter is wanted, so that such a step pays nothing for them."""
        if not (wanted := dict.fromkeys(adapter for adapter in adapters if adapter is not None)):
            if self._stack and not self._known:
                self._stack = None
            return None
        for adapter in wanted:
            self._known.pop(adapter.scope, None)
            self._known[adapter.scope] = adapter
        if self._stack is None or not all(adapter in self._stack for adapter in wanted):
            recent = list(self._known.values())[-max(len(wanted), _MOST_KEPT) :]
            self._stack = AdapterStack(recent, self._device)
        return self._stack


def by_own_adapter(x: Tensor, stack: Tensor, over: str | tuple[str, ...], places: Tensor) -> Tensor:
    """Each row of `x` times its own adapter's factor, or zeros. The rows are first rounded as the factors are."""
    depth = (over,) if isinstance(over, str) else over
    (rows,) = places.sizes
    columns = {name: size for name, size in stack.sizes.items() if name not in (ADAPTER_AXIS, *depth)}
    left = x.astype(stack.dtype).astype(x.dtype).transpose(rows, *depth).merge_axes(depth, "depth")
    right = stack.transpose(ADAPTER_AXIS, *depth, *columns).merge_axes(depth, "depth").merge_axes(tuple(columns), "out")
    in_one_chain = GroupedContract(summed=(1,), dtype=left._value.dtype, one_chain=True)
    product = Tensor(emit_one(in_one_chain, left._value, right._value, places._value))
    return product.named(rows, "out").split_axis("out", **columns)


def _stacked(factors: Sequence[Tensor | None], device: Device) -> Tensor:
    """Padded with zeros to one rank, which changes no sum."""
    present = [factor for factor in factors if factor is not None]
    rank = round_up(max(factor.sizes[RANK] for factor in present), _RANK_STEP)
    sizes = {**present[0].sizes, RANK: rank}
    stack = np.zeros((len(factors), *sizes.values()), present[0].dtype)
    for place, factor in enumerate(factors):
        if factor is not None:
            stack[place][tuple(map(slice, factor.shape))] = factor.numpy()
    return el.tensor(stack, (ADAPTER_AXIS, *sizes), device=device.name)
