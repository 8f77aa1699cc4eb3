"""The activations that sentence-transformers' files name by their classes in PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import einloom as el
from einloom import Tensor, nn
from einloom._formats.config import Settings

_BY_CLASS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Sigmoid": nn.sigmoid,
    "Tanh": el.tanh,
    "ReLU": nn.relu,
    "GELU": nn.gelu,
    "SiLU": nn.silu,
}


def read_torch_activation(settings: Settings, key: str, default: str) -> Callable[[Tensor], Tensor]:
    package, _, name = settings.text(key, f"torch.nn.{default}").rpartition(".")
    if not f"{package}.".startswith("torch.nn.") or name not in _BY_CLASS:
        settings.unsupported(key, f"einloom implements {', '.join(_BY_CLASS)} from torch.nn")
    return _BY_CLASS[name]
