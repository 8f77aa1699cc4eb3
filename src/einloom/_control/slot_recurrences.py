"""Recurrences over the tokens of many sequences laid end to end, whose states lie in the slots of a store.

    store    [slot, ...]
    loads    [token]   the slot whose state the token starts from, FRESH for zeros, or GOES_ON from the token before
    saves    [token]   the slot that receives the state after the token, or UNSAVED

A run is a token that loads and those that go on from it. No run may save into a slot that another loads or saves. The
indices must be in range, and unused slots may hold anything.

Every sum is taken token by token, so the bits do not depend on where the runs were cut.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from einloom._control.delta_rule import labels_by_heads, operands_fit
from einloom._control.scan import Scan
from einloom._ir.builder import build, emit, emit_one
from einloom._ir.primitive import Labels
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.recurrence import GOES_ON, DeltaOperands, Recurrence, stored_columns
from einloom._ops.reductions import reduce_sum
from einloom._ops.rules import require
from einloom._ops.shapes import broadcast, concat, expand, full, move_axis, narrow, rename, reshape
from einloom._passes.batch import one_row
from einloom._records import record
from einloom._storage.dtypes import FLOAT32, FLOAT64, INT64


class RecurrenceInSlots(Recurrence):
    """Takes the store, the loads, the saves and its own operands. Gives the outputs and the new store."""

    wholes = 0  # how many of its own operands, the first ones, have no axis of tokens

    def step(self, state: Value, *operands: Value) -> tuple[Value, Value]:
        """For one token: the state after it, and its output."""
        raise NotImplementedError

    def decompose(self, *operands: Value) -> Sequence[Value]:
        store, loads, saves, *own = (rename(operand, None) for operand in operands)
        wholes, rows = own[: self.wholes], [loads, saves, *own[self.wholes :]]
        state = full(0, one_row(store.type))
        body = build(self._through_token, [*types_of([store, state, *wholes]), *(one_row(row.type) for row in rows)])
        store, _, outputs = emit(Scan(body, loads.shape[0], 2, self.wholes), store, state, *wholes, *rows)
        types = self.infer(*types_of(operands))
        assert not isinstance(types, TensorType)
        return [rename(result, type_.names) for result, type_ in zip((outputs, store), types)]

    def _through_token(self, store: Value, state: Value, *operands: Value) -> Sequence[Value]:
        wholes, (load, save, *rows) = operands[: self.wholes], operands[self.wholes :]
        load, save = (broadcast(index, state.shape, ()) for index in (load, save))
        loaded = ew.select(ew.less(load, 0), 0, emit_one(Gather(0), store, ew.maximum(load, 0)))
        state, output = self.step(ew.select(ew.equal(load, GOES_ON), state, loaded), *wholes, *rows)
        # A token that saves nothing writes the first slot's own contents back.
        slot = ew.maximum(save, 0)
        saved = ew.select(ew.less(save, 0), emit_one(Gather(0), store, slot), state)
        return emit_one(Scatter(0, add=False), store, slot, saved), state, output


def _indices_fit(loads: TensorType, saves: TensorType, per_token: TensorType) -> bool:
    return loads.shape == saves.shape == per_token.shape[:1] and loads.dtype == saves.dtype == INT64


@record
class ShortConvInSlots(RecurrenceInSlots):
    """Of `weight[tap, *features]` and `x[token, *features]`. A slot holds the last inputs, `[past, *features]`."""

    name = "short_conv_in_slots"
    wholes = 1

    def infer(self, *operands: TensorType) -> list[TensorType]:
        store, loads, saves, weight, x = operands
        taps = weight.shape[0]
        shapes_fit = isinstance(taps, int) and taps > 1 and store.shape[1:] == (taps - 1, *x.shape[1:])
        shapes_fit &= weight.shape[1:] == x.shape[1:]
        dtypes_fit = x.dtype in (FLOAT32, FLOAT64) and store.dtype == weight.dtype == x.dtype
        require(shapes_fit and dtypes_fit and _indices_fit(loads, saves, x), self, *operands)
        return [x, store]

    def labels(self, *operands: TensorType) -> Labels:
        like_x: list[Hashable] = [None, *range(len(operands[-1].shape) - 1)]
        return Labels([[None, *like_x], [None], [None], like_x, like_x], [like_x, [None, *like_x]])

    def step(self, state: Value, *operands: Value) -> tuple[Value, Value]:
        weight, x = operands
        window = concat([state, reshape(x, (1, *x.shape))], 0)
        return narrow(window, 0, 1, state.shape[0]), reduce_sum(ew.multiply(window, weight), [0])


@record
class DeltaRuleInSlots(RecurrenceInSlots):
    """Of `DeltaOperands`. A slot is `[*heads, dim, value_dim]`, but see `stored_columns` for the order within."""

    name = "delta_rule_in_slots"

    def infer(self, *operands: TensorType) -> list[TensorType]:
        store, loads, saves, *own = operands
        q, _, v, *_ = own
        store_fits = (store.dtype, store.shape[1:]) == (v.dtype, (*q.shape[1:], v.shape[-1])) and v.shape[-1] != 0
        require(operands_fit(DeltaOperands(*own)) and store_fits and _indices_fit(loads, saves, v), self, *operands)
        return [v, store]

    def labels(self, *operands: TensorType) -> Labels:
        own = labels_by_heads(DeltaOperands(*operands[3:]).v)
        return Labels([[*own.v, None], [None], [None], *own], [own.v, [*own.v, None]])

    def step(self, state: Value, *operands: Value) -> tuple[Value, Value]:
        q, k, v, log_decay, beta = operands
        *heads, dim, value_dim = state.shape
        rows, columns = len(heads), stored_columns(value_dim)
        panels = reshape(state, (*heads, value_dim // columns, dim, columns))
        matrix = reshape(move_axis(panels, rows, rows + 1), state.shape)

        def read(matrix: Value, key: Value) -> Value:
            return reduce_sum(ew.multiply(matrix, expand(key, matrix.type, [rows + 1])), [rows])

        matrix = ew.multiply(matrix, broadcast(ew.exp(log_decay), matrix.shape, range(rows)))
        correction = ew.multiply(ew.subtract(v, read(matrix, k)), expand(beta, v.type, [rows]))
        written = ew.multiply(expand(k, matrix.type, [rows + 1]), expand(correction, matrix.type, [rows]))
        matrix = ew.add(matrix, written)
        panels = move_axis(reshape(matrix, (*heads, dim, value_dim // columns, columns)), rows + 1, rows)
        return reshape(panels, state.shape), read(matrix, q)
