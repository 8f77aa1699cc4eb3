"""Sampling where a step has left its logits, so that only the tokens come back from an accelerator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._backends.device import Prepared
from einloom._engine.runner import Drawn, Prediction
from einloom._engine.sampling import Draws, Filters, draw_token
from einloom._engine.stepper import MOST_TOKENS
from einloom._storage.dtypes import Array
from einloom._tensor.borrowing import adopt
from einloom._transforms.jit import Jitted

# What a row has for a filter that only other rows of its step use. No level satisfies the first two.
_KEEPING_ALL = Filters(top_k=np.inf, top_p=2.0, log_min_p=-np.inf)


class RowsToDraw(NamedTuple):
    """Each row after the first checks a draft, and takes the key after that of the row before."""

    stream: Draws
    rows: int


def _tokens(logits: Tensor, keys: Tensor, temperatures: Tensor, filters: Filters) -> Tensor:
    def of_row(row: Tensor, key: Tensor, temperature: Tensor, own: Filters) -> Tensor:
        return draw_token(row, key, temperature, *own)[0]

    tokens: Tensor = el.vmap(of_row)(logits, keys, temperatures, filters)
    return tokens


_tokens_compiled = Jitted(_tokens, bounds={"row": MOST_TOKENS})
_next_keys = el.jit(el.vmap(lambda key: el.random.split(key)[1]), dynamic={"row": MOST_TOKENS})


class DeviceDraws:
    """Keeps a call for each set of filters, as the runner keeps the step's, so that the device can replay it."""

    def __init__(self) -> None:
        self._calls: dict[tuple[bool, ...], Prepared] = {}

    def draw_ahead(self, prediction: Prediction, wanted: Mapping[int, RowsToDraw]) -> None:
        """Notes in the prediction what each stream would draw, from the row that it is listed under onwards."""
        if not wanted:
            return
        rows = prediction.logits.shape[0]
        keys, next_keys = _keys_of_rows(wanted, rows)
        temperatures = np.ones(rows, np.float32)
        filters: list[Array | None] = [None] * len(_KEEPING_ALL)
        for first, (stream, count) in wanted.items():
            temperatures[first : first + count] = stream.temperature
            for number, setting in enumerate(stream.filters):
                if setting is not None:
                    if (column := filters[number]) is None:
                        column = filters[number] = np.full(rows, _KEEPING_ALL[number], np.float32)
                    column[first : first + count] = setting
        tokens = self._run(prediction.logits, keys, temperatures, filters)
        for first, (_, count) in wanted.items():
            for row in range(first, first + count):
                prediction.drawn_ahead[row] = Drawn(keys[row], tokens[row], next_keys[row])

    def _run(self, logits: Tensor, keys: Array, temperatures: Array, filters: list[Array | None]) -> list[int]:
        kind = tuple(column is not None for column in filters)
        if (call := self._calls.get(kind)) is None:
            named = Filters(*(None if column is None else adopt(column, "row") for column in filters))
            _, call = _tokens_compiled.call((logits, adopt(keys, "row"), adopt(temperatures, "row"), named), {})
            assert call is not None
            self._calls[kind] = call
        else:
            used = [column for column in filters if column is not None]
            call.rebind([logits._value.stored(), keys, temperatures, *used], (len(keys),))
            call.run()
        tokens: list[int] = call.results[0].stored().peek().tolist()
        return tokens


def _keys_of_rows(wanted: Mapping[int, RowsToDraw], rows: int) -> tuple[Array, Array]:
    """Each row's key, and the one after it. No key depends on a token, so the host works them out beforehand."""
    keys = np.zeros(rows, np.int64)
    for first, (stream, _) in wanted.items():
        keys[first] = stream.key
    for depth in range(1, max(own.rows for own in wanted.values()) + 1):
        next_keys = _next_keys(el.tensor(keys, "row")).numpy()
        following = [first + depth for first, own in wanted.items() if depth < own.rows]
        keys[following] = next_keys[[row - 1 for row in following]]
    return keys, next_keys
