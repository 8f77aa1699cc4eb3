"""The tensors that hold a model's pages. They grow with need."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom._backends.cpu.device import CPU
from einloom._engine.layer_state import LayerPages
from einloom._engine.stepper import Stepper
from einloom._ir.extents import upper_bound
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.shapes import with_extent
from einloom._storage.allocation import has_unlimited_addresses
from einloom._storage.storage import Untouched
from einloom._tensor.borrowing import borrowed
from einloom._transforms.pieces import addresses_of, piecewise

_FIRST_BYTES_ON_THE_HOST = 2 << 30  # where they cost nothing until they are written
_FIRST_PAGES = 16


class PageMemory:
    def __init__(self, stepper: Stepper, most: int) -> None:
        self._states, self._most = stepper.network.layer_states, most
        self._on_host = stepper.device is CPU
        is_free = self._on_host and has_unlimited_addresses()
        self._first = _FIRST_BYTES_ON_THE_HOST // stepper.page_bytes if is_free else _FIRST_PAGES
        self.capacity = 0
        self.layers: list[LayerPages] = []

    def addresses(self) -> list[object]:
        return [address for layer in self.layers for part in layer for address in addresses_of(part)]

    def grow(self, pages: int) -> None:
        """To at least so many. A layer at a time, so that the old and the new never exist whole side by side."""
        self.capacity = min(max(pages, 2 * self.capacity, self._first), self._most)
        if not self.layers:
            self.layers = [LayerPages(*map(_untouched, state.types(self.capacity))) for state in self._states]
            return
        for number, layer in enumerate(self.layers):
            self.layers[number] = LayerPages(*(piecewise(self._extended, [part]) for part in layer))

    def _extended(self, part: Tensor) -> Tensor:
        held = part.sizes["page"]
        if not self._on_host:
            return el.pad(part, {"page": (0, self.capacity - held)})
        longer = _untouched(with_extent(part._value.type, 0, self.capacity))
        borrowed(longer)[:held] = borrowed(part)
        return longer


def _untouched(type_: TensorType) -> Tensor:
    return Tensor(Value(type_, None, Untouched(tuple(map(upper_bound, type_.shape)), type_.dtype)))
