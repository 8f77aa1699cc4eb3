"""The tensors that hold a model's pages and slots. They grow with need."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import einloom as el
from einloom import Tensor
from einloom._backends.cpu.device import CPU
from einloom._engine.cache import StateCache
from einloom._engine.kinds import CacheKind, RecurrentSlots
from einloom._engine.layer_state import HeldState
from einloom._engine.stepper import Stepper
from einloom._ir.extents import upper_bound
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.shapes import with_extent
from einloom._storage.allocation import has_unlimited_addresses
from einloom._storage.storage import Untouched
from einloom._tensor.borrowing import borrowed
from einloom._transforms.pieces import addresses_of, piecewise

_FIRST_BYTES_ON_THE_HOST = 2 << 30  # of each kind, where they cost nothing until they are written
_FIRST_PAGES = 16


class StateMemory:
    def __init__(self, stepper: Stepper, kinds: Sequence[CacheKind], cache: StateCache) -> None:
        """`kinds` has that of each layer."""
        self._declared, self._cache = list(zip(kinds, stepper.network.layer_states)), cache
        self._on_host = stepper.device is CPU
        self._pools = {kind.axis: cache.pools[kind] for kind in kinds}
        self._spare = {kind.axis: 0 if isinstance(kind, RecurrentSlots) else stepper.spare_pages for kind in kinds}
        self.capacities = {kind.axis: self._first_capacity(kind) + self._spare[kind.axis] for kind in kinds}
        self.layers: list[HeldState] = [
            state.made(self.capacities[kind.axis], _untouched) for kind, state in self._declared
        ]

    def addresses(self) -> list[object]:
        return [address for layer in self.layers for part in layer for address in addresses_of(part)]

    def is_outgrown(self) -> bool:
        return any(self._needed(axis) > capacity for axis, capacity in self.capacities.items())

    def grow(self) -> None:
        """To what is in use. A layer at a time, so that the old and the new never exist whole side by side."""
        for number, (kind, _) in enumerate(self._declared):
            used, layer = self._needed(kind.axis), self.layers[number]
            if used > (held := self.capacities[kind.axis]):
                most = self._cache.size.pools[kind].total + self._spare[kind.axis]
                self.capacities[kind.axis] = min(max(used, 2 * held), most)
            if layer[0].sizes[kind.axis] < used:
                extended = partial(self._extended, kind.axis)
                self.layers[number] = type(layer)(*(piecewise(extended, [part]) for part in layer))

    def _needed(self, axis: str) -> int:
        return self._pools[axis].used + self._spare[axis]

    def _first_capacity(self, kind: CacheKind) -> int:
        if self._on_host and has_unlimited_addresses():
            units = _FIRST_BYTES_ON_THE_HOST // sum(state.unit_bytes for own, state in self._declared if own == kind)
        else:
            units = 1 if isinstance(kind, RecurrentSlots) else _FIRST_PAGES
        return min(max(units, 1), self._cache.size.pools[kind].total)

    def _extended(self, axis: str, part: Tensor) -> Tensor:
        held, capacity = part.sizes[axis], self.capacities[axis]
        if not self._on_host:
            return el.pad(part, {axis: (0, capacity - held)})
        longer = _untouched(with_extent(part._value.type, 0, capacity))
        borrowed(longer)[:held] = borrowed(part)
        return longer


def _untouched(type_: TensorType) -> Tensor:
    return Tensor(Value(type_, None, Untouched(tuple(map(upper_bound, type_.shape)), type_.dtype)))
