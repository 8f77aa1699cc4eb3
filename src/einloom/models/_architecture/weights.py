"""A family's calls on real weights, with any adapters on them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import partial, reduce

import einloom as el
from einloom import Tensor
from einloom._engine.adapters import RANK, by_own_adapter
from einloom._engine.stepper import ADAPTER_AXIS
from einloom._ops.contraction import Precision
from einloom._records import record
from einloom._tensor.contraction import contract_by_name
from einloom._tensor.grouped import grouped_contract_by_name
from einloom.families._axes import WeightParts, WeightView
from einloom.families._layer import EXPERT, Layer
from einloom.models._architecture.dropout import LoraDropout
from einloom.models._architecture.lora import STACKED_EXPERT, LowRank, stacked_names, widened
from einloom.models._architecture.mixers import other_calls


@record
class GivenWeights:
    """A matrix keeps its dtype, since the compiler widens it in registers."""

    params: Mapping[str, Tensor]
    aliases: Mapping[str, str]  # from the name of a tied weight to the parameter that holds it
    updates: Mapping[str, LowRank]
    precision: Precision
    adapters: Tensor | None = None  # in a step of the engine, each row's place among the stacked adapters
    dropout: LoraDropout | None = None

    def weight(self, name: str, sizes: dict[str, int], parts: WeightParts) -> list[Tensor]:
        return parts(widened(self._param(name)))

    def linear(self, layer: Layer, x: Tensor, inputs: WeightView, outputs: WeightParts) -> list[Tensor]:
        contract, over = partial(contract_by_name, precision=self._precision_of(layer)), tuple(inputs.sizes)
        terms = [[contract(x, part, over) for part in outputs(inputs(self._param(layer.weight)))]]
        if layer.bias:
            terms.append(outputs(self._param(f"{layer.name}.bias")))
        if update := self.updates.get(layer.name):
            down, up = update.factors(self.params)
            kept = self.dropout.applied(layer.name, x, dict(inputs.sizes)) if self.dropout else x
            low = contract(kept, inputs(down), over) * update.scale
            terms.append([contract(low, part, RANK) for part in outputs(up)])
        down_name, up_name = stacked_names(layer)
        if self.adapters is not None and down_name in self.params:
            low = by_own_adapter(x, inputs(self.params[down_name]), over, self.adapters)
            terms.append([by_own_adapter(low, part, RANK, self.adapters) for part in outputs(self.params[up_name])])
        return _sums(terms)

    def embedding(self, layer: Layer, ids: Tensor, outputs: WeightView) -> Tensor:
        (rows,) = layer.inputs
        x = widened(el.take(self._param(layer.weight), ids, axis=rows))
        if update := self.updates.get(layer.name):
            down, up = update.factors(self.params)
            x = x + el.contract(widened(el.take(down, ids, axis=rows)) * update.scale, up, RANK)
        down_name, up_name = stacked_names(layer)
        if self.adapters is not None and down_name in self.params:
            of_every_adapter = el.take(self.params[down_name], ids, axis=rows)
            low = widened(el.take(of_every_adapter, el.maximum(self.adapters, 0), axis=ADAPTER_AXIS))
            x = x + by_own_adapter(low, self.params[up_name], RANK, self.adapters)
        return outputs(x)

    def experts(
        self, layer: Layer, x: Tensor, chosen: Tensor, inputs: WeightView, outputs: WeightParts
    ) -> list[Tensor]:
        def grouped(rows: Tensor, stack: Tensor, over: tuple[str, ...]) -> Tensor:
            return grouped_contract_by_name(rows, stack, chosen, over, EXPERT, self._precision_of(layer))

        over = tuple(inputs.sizes)
        terms = [[grouped(x, part, over) for part in outputs(inputs(self._param(layer.weight)))]]
        if update := self.updates.get(layer.name):
            down, up = update.factors(self.params)
            low = grouped(x, inputs(down), over) * update.scale
            terms.append([grouped(low, part, (RANK,)) for part in outputs(up)])
        down_name, up_name = stacked_names(layer)
        if (adapters := self.adapters) is not None and down_name in self.params:
            low = _by_own_expert(x, inputs(self.params[down_name]), over, adapters, chosen)
            ups = outputs(self.params[up_name])
            terms.append([_by_own_expert(low, part, (RANK,), adapters, chosen) for part in ups])
        return _sums(terms)

    def _precision_of(self, layer: Layer) -> Precision:
        return None if layer.is_exact else self.precision

    def _param(self, name: str) -> Tensor:
        if (param := self.params.get(self.aliases.get(name, name))) is None:
            raise other_calls()
        return param


def _sums(terms: list[list[Tensor]]) -> list[Tensor]:
    """Each of `terms` has a tensor for each part of a layer."""
    return [reduce(operator.add, of_one_part) for of_one_part in zip(*terms)]


def _by_own_expert(x: Tensor, stack: Tensor, over: tuple[str, ...], adapters: Tensor, chosen: Tensor) -> Tensor:
    """Each token and choice takes the factor that its adapter has for that expert."""
    pairs = dict(chosen.sizes)
    places = (chosen + adapters * stack.sizes[STACKED_EXPERT]).merge_axes(tuple(pairs), "pair")
    rows = x.expand(**{name: extent for name, extent in pairs.items() if name not in x.sizes})
    rows = rows.transpose(*pairs, *over).merge_axes(tuple(pairs), "pair")
    flat = stack.merge_axes((ADAPTER_AXIS, STACKED_EXPERT), ADAPTER_AXIS)
    return by_own_adapter(rows, flat, over, el.maximum(places, -1)).split_axis("pair", **pairs)
