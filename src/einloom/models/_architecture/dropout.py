"""Dropout on the inputs of an adapter's layers, while it is trained."""

from __future__ import annotations

import math
import zlib

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._records import record

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


@record
class LoraDropout:
    """A token's mask follows from its key and the layer alone, however the tokens are packed, split or recomputed."""

    rate: float
    keys: Tensor  # uint32, along "seq"

    def applied(self, layer: str, x: Tensor, features: dict[str, int]) -> Tensor:
        numbers = el.arange(math.prod(features.values()), dtype="uint32", names=("feature",))
        of_tokens = _scrambled(self.keys ^ np.uint32(zlib.crc32(layer.encode())))
        bits = _scrambled(of_tokens.expand(**features) + numbers.split_axis("feature", **features) * _GOLDEN_RATIO)
        return el.where(bits < np.uint32(self.rate * 2**32), 0, x * (1 / (1 - self.rate)))


def _scrambled(bits: Tensor) -> Tensor:
    """MurmurHash3's last step, which takes a tenth of the instructions of `el.random`."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
