"""The one compiled function behind prefill, decoding, scoring and checking drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._backends.device import Device, Prepared
from einloom._engine.cache_size import MOST_UNITS
from einloom._engine.kinds import FULL_PAGES, CacheKind, PageKind, RecurrentSlots, pages_with
from einloom._engine.layer_state import DeclaredState, HeldState, PagedState, RecurrentState, StepBatch
from einloom._integers import ceil_div
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding
from einloom._ir.value import Value
from einloom._ops.paged import PAGE
from einloom._tensor.borrowing import adopt
from einloom._transforms.jit import Jitted

NO_TOKEN = 2**31 - 1
ADAPTER_AXIS = "adapter"
MOST_TOKENS = 1024  # in a step
_MOST_ADAPTERS = 1 << 16

Params = dict[str, Tensor]


class Network(Protocol):
    """What the engine needs of a model."""

    @property
    def context_length(self) -> int: ...

    @property
    def vocab(self) -> int: ...

    @property
    def layer_states(self) -> tuple[DeclaredState, ...]: ...

    def step(self, params: Params, state: list[Any], batch: StepBatch) -> tuple[Tensor, list[Any]]:
        """The logits [row, vocab] of what follows the batch's `rows`, and the state with the batch's tokens in it.

        The state has a `LayerPages` or a `LayerSlots` for each of the `layer_states`.
        """


class Stepped(NamedTuple):
    state: list[HeldState]
    call: Prepared  # whose first results are the logits and the likeliest tokens


def _likeliest(logits: Tensor) -> Tensor:
    """An argmax that checks the logits in the same two passes. One NaN makes the maximum NaN, which nothing equals."""
    peak = logits.max("vocab")
    wanted = el.where(el.isfinite(peak), peak, np.nan)
    ids = el.arange(logits.sizes["vocab"], names=("vocab",))
    return el.where(logits == wanted, ids, NO_TOKEN).min("vocab")


def _page_kinds(network: Network) -> list[PageKind]:
    """In the order of a batch's tables, which as a dict is flattened by its keys."""
    kinds = {pages_with(state.window) for state in network.layer_states if isinstance(state, PagedState)}
    return sorted(kinds, key=lambda kind: kind.axis)


def _is_recurrent(network: Network) -> bool:
    return any(isinstance(state, RecurrentState) for state in network.layer_states)


def _axes_of_batch(network: Network) -> list[tuple[str, ...]]:
    """Of its leaves. It has only the tables and routes that the network's layers read."""
    tables = [("sequence", "column")] * len(_page_kinds(network))
    routes = [("seq",)] * 2 if _is_recurrent(network) else []
    return [*[("seq",)] * 4, ("row",), *tables, *routes]


def _batch_of(leaves: Sequence[Any], page_kinds: Sequence[PageKind]) -> StepBatch:
    ids, positions, owners, adapters, rows, *rest = leaves
    tables = {kind.axis: table for kind, table in zip(page_kinds, rest)}
    return StepBatch(ids, positions, owners, adapters, rows, tables, routes=tuple(rest[len(tables) :]))


def trace_step(network: Network, params: dict[str, Any]) -> tuple[Graph, Sequence[Value]]:
    """The step over specs of the weights, which are its first inputs, and the inputs that are one page or slot."""
    state = [declared.made(1, lambda type_: type_) for declared in network.layer_states]
    leaves = [el.spec("int64", (1,) * len(axes), axes) for axes in _axes_of_batch(network)]
    graph = el.trace(network.step, params, state, _batch_of(leaves, _page_kinds(network)))._graph
    return graph, graph.inputs[len(params) : -len(leaves)]


class Stepper:
    """Holds no weights and no state, so models of one architecture can share it.

    No bound follows from the size of the cache, so that it changes no kernel, and so no bit.
    """

    def __init__(self, network: Network, device: Device, sharding: Sharding | None = None) -> None:
        def step(batch: StepBatch, params: Params, state: list[HeldState]) -> tuple[Tensor, Tensor, list[HeldState]]:
            logits, state = network.step(params, state, batch)
            return logits, _likeliest(logits), state

        self.network, self.device = network, device
        self.page_kinds, self.is_recurrent = _page_kinds(network), _is_recurrent(network)
        self.pads_steps = device.replays
        self.spare_pages = int(self.pads_steps)  # before the cache's own, for the keys of the tokens that pad
        self.axes_of_batch = _axes_of_batch(network)
        self.most_columns = ceil_div(network.context_length, PAGE)
        bounds = dict.fromkeys(("seq", "row", "sequence"), MOST_TOKENS)
        bounds |= {"column": self.most_columns, ADAPTER_AXIS: _MOST_ADAPTERS}
        bounds |= {kind.axis: MOST_UNITS + self.spare_pages for kind in self.kinds()}
        self._step = Jitted(step, donated=(2,), bounds=bounds, sharding=sharding, device=device.name)

    @property
    def page_bytes(self) -> int:
        """Of the layers that see every token."""
        return unit_bytes(self)[FULL_PAGES]

    def slots(self, is_draft_model: bool) -> RecurrentSlots:
        return RecurrentSlots(self.network.context_length, is_draft_model)

    def kinds(self, is_draft_model: bool = False) -> list[CacheKind]:
        """Of each layer's memory."""
        slots, states = self.slots(is_draft_model), self.network.layer_states
        return [pages_with(state.window) if isinstance(state, PagedState) else slots for state in states]

    def call(self, batch: Sequence[NDArray[np.int64]], params: Params, state: list[HeldState]) -> Stepped:
        """Runs a step, and uses the state up. The call reads the batch's arrays afresh each time that it runs again."""
        tensors = _batch_of(list(map(adopt, batch, self.axes_of_batch)), self.page_kinds)
        (_, _, state), call = self._step.call((tensors, params, state), {})
        assert call is not None
        return Stepped(state, call)


def unit_bytes(model: Stepper, draft: Stepper | None = None) -> dict[CacheKind, int]:
    """Of a page or a slot of each kind in their cache."""
    sizes: dict[CacheKind, int] = {FULL_PAGES: 0}
    for stepper, is_draft_model in [(model, False), (draft, True)] if draft else [(model, False)]:
        for kind, state in zip(stepper.kinds(is_draft_model), stepper.network.layer_states):
            sizes[kind] = sizes.get(kind, 0) + state.unit_bytes
    return sizes
