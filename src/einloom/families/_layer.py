"""A model's matrices, as loading, quantising, sharding and adapters know them, whatever the family."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

EXPERT = "expert"

# A parameter's name in the checkpoint, and its axes in their stored order.
ParamShape = tuple[str, dict[str, int]]


def block_of(name: str) -> int | None:
    """The block of a layer or a parameter: the first number in its name."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


@dataclass(frozen=True)
class Layer:
    """The matrix of a linear layer, an embedding table, or a stack of matrices with one for each expert."""

    name: str
    outputs: Mapping[str, int]
    inputs: Mapping[str, int]
    bias: bool = False
    inputs_first: bool = False  # in a linear layer's stored matrix
    is_embedding: bool = False
    is_exact: bool = False  # never quantised or rounded
    experts: int = 0
    tied_to: str | None = None  # the layer whose matrix this one uses

    @property
    def weight(self) -> str:
        """The matrix's name among the parameters."""
        return self.name if self.experts else f"{self.name}.weight"

    @property
    def block(self) -> int | None:
        return block_of(self.name)

    @property
    def in_block(self) -> bool:
        return self.block is not None

    @property
    def is_bare(self) -> bool:
        """Transformers holds experts and most routers as bare parameters, which PEFT adapts only when told to."""
        return bool(self.experts) or (self.is_exact and self.in_block)

    def shapes(self) -> Iterator[ParamShape]:
        first, second = (
            (self.inputs, self.outputs) if self.inputs_first or self.is_embedding else (self.outputs, self.inputs)
        )
        yield self.weight, {**({EXPERT: self.experts} if self.experts else {}), **first, **second}
        if self.bias:
            yield f"{self.name}.bias", dict(self.outputs)
