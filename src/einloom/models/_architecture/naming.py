"""What Transformers calls a model's modules, which depends on its version and on the class that holds them."""

from __future__ import annotations

from dataclasses import dataclass

# Runs of whole parts of a dotted name, each with what replaces it, in the order in which they are tried.
Renamings = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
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
