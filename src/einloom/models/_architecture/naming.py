"""What checkpoints and Transformers call a model's weights, which depends on the version and on the class."""

from __future__ import annotations

import re

from einloom._records import record
from einloom.families._family import Family

# Runs of whole parts of a dotted name, each with what replaces it, in the order in which they are tried.
Renamings = tuple[tuple[str, str], ...]

_OLD_ENDINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
# Where a multimodal checkpoint has its text model. That differs between families and versions of Transformers.
_TEXT_ROOTS = ("model.language_model.", "language_model.model.", "language_model.", "model.language_model.model.")
_TOWERS = ("visual.", "vision_tower.", "audio_tower.", "multi_modal_projector.", "embed_vision.", "embed_audio.")
IN_A_TOWER = rf"(.*\.)?({'|'.join(tower[:-1] for tower in _TOWERS)})\..*"


@record
class Naming:
    """From the name of a module or a weight in an architecture to its name in an adapter."""

    renamings: Renamings = ()
    root: str = ""  # taken from a name that starts with it, and put before any other

    def __call__(self, name: str) -> str:
        dotted = f".{name}."
        for old, new in self.renamings:
            dotted = dotted.replace(f".{old}.", f".{new}.")
        name = dotted[1:-1]
        return name.removeprefix(self.root) if name.startswith(self.root) else self.root + name


@record
class WeightNames:
    family: Family
    text_modules: tuple[str, ...] | None  # of a multimodal checkpoint, what its text model consists of

    @property
    def namings(self) -> list[Naming]:
        """The ways in which an adapter may name the modules. The first, in which adapters are written, takes any."""
        own = self.family.renamings
        usual = [Naming(own), Naming()] if own else [Naming()]
        if self.text_modules is None:
            return usual
        older = [(f"model.{name}", f"language_model.model.{name}") for name in self.text_modules]
        older.append(("lm_head", "language_model.lm_head"))
        current = [("language_model.model", "model.language_model"), ("language_model.lm_head", "lm_head")]
        current += [(f"model.{name}", f"model.language_model.{name}") for name in self.text_modules]
        return [Naming((*own, *current)), *usual, Naming((*own, *older))]

    def spellings(self, name: str) -> list[str]:
        """The names that a parameter may be stored under, the usual one first."""
        root, names = self.family.root, []
        for current in dict.fromkeys([name, Naming(self.family.renamings)(name)]):
            bare = current.removeprefix(root)
            names += [current, bare, root + bare, *(start + bare for start in _TEXT_ROOTS)]
        older = [n.removesuffix(new) + old for new, old in _OLD_ENDINGS.items() for n in names if n.endswith(new)]
        return names + older

    def is_unused(self, name: str) -> bool:
        """Whether a stored weight belongs to another head or to a tower, and so is saved again but never run."""
        bare_names = [name.removeprefix(start) for start in (self.family.root, *_TEXT_ROOTS)]
        starts = self.family.unused + (() if self.text_modules is None else _TOWERS)
        return any(bare.startswith(starts) for bare in bare_names)

    def is_of_another_head(self, name: str) -> bool:
        return self.is_unused(name) and not is_in_a_tower(name)


def is_in_a_tower(name: str) -> bool:
    return re.fullmatch(IN_A_TOWER, name) is not None


def ends_with(name: str, end: str) -> bool:
    """In whole parts, as PEFT matches a target."""
    return f".{name}".endswith(f".{end}")
