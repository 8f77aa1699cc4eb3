"""The classes that a family derives from. It reads a config when it is made, and then only computes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal

from einloom import Tensor
from einloom._formats.config import Settings
from einloom.families._module import Module


class Family(ABC):
    root = ""  # starts the weights' names in a checkpoint that has a head, and not in one without
    leftovers: tuple[str, ...] = ()  # ends of the names of stored buffers that follow from the config
    unused: tuple[str, ...] = ()  # starts, after the root, of the names of weights that are saved again but never run
    renamings: tuple[tuple[str, str], ...] = ()  # from parts of the family's names to those that Transformers now has

    context_length: int

    @abstractmethod
    def __init__(self, config: Settings) -> None:
        """Read the sizes, and refuse each option that changes the mathematics and is not implemented."""


class DecoderFamily(Family):
    """A language model. Its tensors have the axis "seq", and perhaps "batch"."""

    causal = True

    @abstractmethod
    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        """The last layer, after its norm, with the further axis "embed"."""

    @abstractmethod
    def head(self, p: Module, x: Tensor) -> Tensor:
        """From some tokens' hidden states to their logits, with "vocab" in place of "embed"."""


class EncoderFamily(Family):
    """A model in which each token sees its whole text. Its tensors have the axis "seq", and perhaps "batch"."""

    causal = False
    pooling: Literal["first", "mean"] = "first"  # which of a text's hidden states `classifier` is given

    @abstractmethod
    def hidden_states(self, p: Module, ids: Tensor) -> Tensor:
        """The last layer, with the further axis "embed"."""

    def classifier(self, p: Module, x: Tensor, labels: int) -> Tensor | None:
        """From one state for each text to its logits, with "label" in place of "embed". None if it has no such head.

        Its weights have their full names in a ...ForSequenceClassification checkpoint, and are among the `unused`.
        """
        return None


class ImageFamily(Family):
    channels: int
    image_size: tuple[int, int]
    labels: int  # 0 without a classifier

    @abstractmethod
    def hidden_states(self, p: Module, pixels: Tensor) -> Tensor:
        """From [batch, channel, height, width] to the last layer, [batch, seq, embed]."""

    @abstractmethod
    def head(self, p: Module, x: Tensor) -> Tensor:
        """From the hidden states to the logits, [batch, label]."""
