"""The architecture of a model that turns texts into hidden states."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from einloom.families._family import EncoderFamily
from einloom.models._architecture.inventory import take_inventory
from einloom.models._architecture.naming import Naming
from einloom.models._architecture.text import TextArchitecture, sample_states


@dataclass(frozen=True)
class Encoder(TextArchitecture):
    @classmethod
    def of(cls, family: EncoderFamily) -> Encoder:
        return cls(family, take_inventory(partial(sample_states, family)))

    @property
    def namings(self) -> list[Naming]:
        return with_and_without_root(super().namings, self.family.root)


def with_and_without_root(usual: list[Naming], root: str) -> list[Naming]:
    """An encoder is adapted both with a head and without one."""
    return [*usual, *(replace(naming, root=root) for naming in usual)]
