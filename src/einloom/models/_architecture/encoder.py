"""The architecture of a model that reads whole texts and predicts no tokens, with or without a classifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, replace
from functools import cached_property, partial
from typing import Self

from einloom import Tensor
from einloom._errors import CheckpointError
from einloom._records import record
from einloom.families._family import DecoderFamily, EncoderFamily
from einloom.families._module import Module
from einloom.models._architecture.inventory import Inventory, MakeSample, require_axes, take_inventory
from einloom.models._architecture.naming import Naming, WeightNames
from einloom.models._architecture.text import TextArchitecture, positions_of, sample_states

_DECODERS_HEADS = ("lm_head.", "embed_out.", "score.")


@record
class Encoder(TextArchitecture):
    """Its family may be a decoder's, whose own head is then left out."""

    labels: int = field(default=0, kw_only=True)  # 0 without a classifier
    head: Inventory = field(default_factory=Inventory, kw_only=True)  # the classifier's share of the inventory

    @classmethod
    def of(cls, family: EncoderFamily | DecoderFamily) -> Encoder:
        return cls(family, take_inventory(partial(sample_states, family)))

    def with_classifier(self, labels: int) -> Self:
        def run(p: Module, placeholder: MakeSample) -> Tensor:
            name, states = type(self.family).__name__, placeholder("float32", {"seq": 1, "embed": self.embed})
            if (logits := self._classifier(p, states, labels)) is None:
                raise CheckpointError(f"the family {name} defines no classifier")
            require_axes(f"{name}.classifier", logits, "seq", "label")
            return states

        head = take_inventory(run)
        whole = replace(self.inventory, parts=self.inventory.parts | head.parts)
        return replace(self, inventory=whole, labels=labels, head=head)

    def head_logits(self, params: Mapping[str, Tensor], pooled: Tensor) -> Tensor:
        """From a state for each text, along "seq", to [seq, label]."""
        logits = self._classifier(self._whole(params, positions_of(pooled)), pooled, self.labels)
        assert logits is not None
        return logits.transpose("seq", "label")

    @cached_property
    def names(self) -> WeightNames:
        spare = _DECODERS_HEADS if isinstance(self.family, DecoderFamily) else ()
        in_use = tuple(f"{name.removeprefix(self.family.root).rpartition('.')[0]}." for name in self.head.parts)
        return _EncoderNames(self.family, self._text_modules, spare, in_use)

    @property
    def namings(self) -> list[Naming]:
        """An encoder is adapted both with a head and without one."""
        usual = super().namings
        return [*usual, *(self._rerooted(each, start) for each in usual for start in (self.family.root, ""))]

    @property
    def own_naming(self) -> Naming:
        """That of the class which Transformers builds for this very model, with its classifier or with no head."""
        return self._rerooted(self.namings[0], self.family.root if self.labels else "")

    def _rerooted(self, naming: Naming, start: str) -> Naming:
        root = self.family.root
        outside = tuple(f"{name.partition('.')[0]}." for name in self.head.parts if not name.startswith(root))
        return _Rerooted(naming.renamings, root, start, outside)

    def _classifier(self, p: Module, x: Tensor, labels: int) -> Tensor | None:
        if isinstance(self.family, EncoderFamily):
            return self.family.classifier(p, x, labels)
        return p.linear("score", x, {"embed": self.embed}, {"label": labels}, exact=True)


@record
class _EncoderNames(WeightNames):
    spare: tuple[str, ...]  # starts of names, beside the family's `unused`
    in_use: tuple[str, ...]  # those of the classifier's modules, which do run

    def is_unused(self, name: str) -> bool:
        bare = name.removeprefix(self.family.root)
        return (super().is_unused(name) or bare.startswith(self.spare)) and not bare.startswith(self.in_use)


@record
class _Rerooted(Naming):
    """Every name gets `start` in place of the root, whether or not it has that, but for a head's."""

    start: str = ""
    outside: tuple[str, ...] = ()

    def __call__(self, name: str) -> str:
        renamed = Naming(self.renamings)(name)
        return renamed if name.startswith(self.outside) else self.start + renamed.removeprefix(self.root)
