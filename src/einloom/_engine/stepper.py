"""The one compiled function behind prefill, decoding, scoring and checking drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._backends.device import Device, Prepared
from einloom._engine.layer_state import AXES_OF_BATCH, LayerPages, PagedState, StepBatch
from einloom._integers import ceil_div
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding
from einloom._ir.value import Value
from einloom._ops.paged import PAGE
from einloom._tensor.borrowing import adopt
from einloom._transforms.jit import Jitted

NO_TOKEN = 2**31 - 1
MOST_PAGES = 1 << 24
ADAPTER_AXIS = "adapter"
_MOST_TOKENS, _MOST_ADAPTERS = 1024, 1 << 16

Params = dict[str, Tensor]


class Network(Protocol):
    """What the engine needs of a model."""

    @property
    def context_length(self) -> int: ...

    @property
    def vocab(self) -> int: ...

    @property
    def layer_states(self) -> tuple[PagedState, ...]: ...

    def step(self, params: Params, state: list[LayerPages], batch: StepBatch) -> tuple[Tensor, list[LayerPages]]:
        """The logits [row, vocab] of what follows the batch's `rows`, and the state with the batch's tokens in it."""


class Stepped(NamedTuple):
    state: list[LayerPages]
    call: Prepared  # whose first results are the logits and the likeliest tokens


def _likeliest(logits: Tensor) -> Tensor:
    """An argmax that checks the logits in the same two passes. One NaN makes the maximum NaN, which nothing equals."""
    peak = logits.max("vocab")
    wanted = el.where(el.isfinite(peak), peak, np.nan)
    ids = el.arange(logits.sizes["vocab"], names=("vocab",))
    return el.where(logits == wanted, ids, NO_TOKEN).min("vocab")


def trace_step(network: Network, params: dict[str, Any]) -> tuple[Graph, Sequence[Value]]:
    """The step over specs of the weights, which are its first inputs, and those of its inputs that are one page."""
    pages: Any = [state.types(pages=1) for state in network.layer_states]
    batch: Any = [el.spec("int64", (1,) * len(axes), axes) for axes in AXES_OF_BATCH]
    graph = el.trace(network.step, params, [LayerPages(*own) for own in pages], StepBatch(*batch))._graph
    return graph, graph.inputs[len(params) : -len(batch)]


class Stepper:
    """Holds no weights and no state, so models of one architecture can share it.

    No bound follows from the size of the cache, so that it changes no kernel, and so no bit.
    """

    def __init__(self, network: Network, device: Device, sharding: Sharding | None = None) -> None:
        def step(batch: StepBatch, params: Params, state: list[LayerPages]) -> tuple[Tensor, Tensor, list[LayerPages]]:
            logits, state = network.step(params, state, batch)
            return logits, _likeliest(logits), state

        self.network, self.device = network, device
        self.most_columns = ceil_div(network.context_length, PAGE)
        bounds = dict.fromkeys(("seq", "row", "sequence"), _MOST_TOKENS)
        bounds |= {"column": self.most_columns, "page": MOST_PAGES, ADAPTER_AXIS: _MOST_ADAPTERS}
        self._step = Jitted(step, donated=(2,), bounds=bounds, sharding=sharding, device=device.name)

    @property
    def page_bytes(self) -> int:
        return sum(state.page_bytes for state in self.network.layer_states)

    def call(self, batch: Sequence[NDArray[np.int64]], params: Params, state: list[LayerPages]) -> Stepped:
        """Runs a step, and uses the state up. The call reads the batch's arrays afresh each time that it runs again."""
        tensors = StepBatch(*map(adopt, batch, AXES_OF_BATCH))
        (_, _, state), call = self._step.call((tensors, params, state), {})
        assert call is not None
        return Stepped(state, call)

    def rebind(self, call: Prepared, batch: Sequence[NDArray[np.int64]], others: dict[str, int]) -> None:
        """To a batch of another shape. `others` are the dynamic extents of the params and the state."""
        ids, *_, tables, rows = batch
        extents = {"seq": len(ids), "row": len(rows), "sequence": len(tables), "column": tables.shape[1], **others}
        call.rebind(batch, tuple(extents[name] for name in sorted(extents)))
