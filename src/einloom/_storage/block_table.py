"""GGML's block formats, as data: where each number of a block lies, and how they make a weight.

A block is a run of weights along the depth of one output, in groups that share a factor and an addend:

    weight = scale * group scale * level(code) + addend

The level is the code less `zero`, or the code's entry in a table. The addend is the block's `minimum`, or with
`group_minimums` that times the group's, negated. The NumPy unpacker and every kernel work from this table alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

WORD_BYTES = 4


class Plane(NamedTuple):
    """Some bits of each number in a list. `run` neighbours take the same bits of as many bytes, from byte `start`
    and bit `shift` on. The next `run` take the bits above those, until the bytes are full.
    """

    start: int
    bits: int
    run: int
    shift: int = 0

    def locate(self, number: Any) -> tuple[Any, Any]:
        """The byte and its lowest bit, for an int, an array of them or a kernel's run-time index."""
        per_byte = 8 // self.bits
        byte = self.start + number // (self.run * per_byte) * self.run + number % self.run
        return byte, self.shift + number // self.run % per_byte * self.bits


class Field(NamedTuple):
    """A list of small integers, with their low bits in the first plane. A value is such an integer less `zero`."""

    planes: tuple[Plane, ...]
    zero: int = 0
    signed: bool = False  # a whole byte, in two's complement
    second_half: tuple[Plane, ...] | None = None  # if the list's second half is packed in another way

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat:
    name: str
    ggml_type: int  # its number in a GGUF file
    block: int  # weights
    bytes: int
    codes: Field
    scale: int  # the byte at which this float16 starts
    minimum: int | None = None  # likewise
    group: int = 32
    group_scales: Field | None = None
    group_minimums: Field | None = None
    table: tuple[int, ...] | None = None
    scale_is_exponent: bool = False  # one byte `e`, which stands for 2 ** (e - 128)

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / self.block

    def __repr__(self) -> str:
        return self.name


def _field(*planes: Plane, zero: int = 0) -> Field:
    return Field(planes, zero)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# Sixteen numbers of 6 bits in 12 bytes. The second half of each list borrows the top bits of the first's bytes.
_SIX_BIT_SCALES = Field((Plane(4, 6, 4),), second_half=(Plane(12, 4, 4), Plane(4, 2, 4, shift=6)))
_SIX_BIT_MINIMUMS = Field((Plane(8, 6, 4),), second_half=(Plane(12, 4, 4, shift=4), Plane(8, 2, 4, shift=6)))

_ALL = (
    BlockFormat("q4_0", 2, 32, 18, _field(Plane(2, 4, 16), zero=8), scale=0),
    BlockFormat("q4_1", 3, 32, 20, _field(Plane(4, 4, 16)), scale=0, minimum=2),
    BlockFormat("q5_0", 6, 32, 22, _field(Plane(6, 4, 16), Plane(2, 1, 1), zero=16), scale=0),
    BlockFormat("q5_1", 7, 32, 24, _field(Plane(8, 4, 16), Plane(4, 1, 1)), scale=0, minimum=2),
    BlockFormat("q8_0", 8, 32, 34, Field((Plane(2, 8, 32),), signed=True), scale=0),
    BlockFormat("iq4_nl", 20, 32, 18, _field(Plane(2, 4, 16)), scale=0, table=_NON_LINEAR),
    BlockFormat("mxfp4", 39, 32, 17, _field(Plane(1, 4, 16)), scale=0, table=_DOUBLED_E2M1, scale_is_exponent=True),
    BlockFormat(
        "q2_k",
        ggml_type=10,
        block=256,
        bytes=84,
        codes=_field(Plane(16, 2, 32)),
        scale=80,
        minimum=82,
        group=16,
        group_scales=_field(Plane(0, 4, 16)),
        group_minimums=_field(Plane(0, 4, 16, shift=4)),
    ),
    BlockFormat(
        "q3_k",
        ggml_type=11,
        block=256,
        bytes=110,
        codes=_field(Plane(32, 2, 32), Plane(0, 1, 32), zero=4),
        scale=108,
        group=16,
        group_scales=_field(Plane(96, 4, 8), Plane(104, 2, 4), zero=32),
    ),
    BlockFormat(
        "q4_k",
        ggml_type=12,
        block=256,
        bytes=144,
        codes=_field(Plane(16, 4, 32)),
        scale=0,
        minimum=2,
        group_scales=_SIX_BIT_SCALES,
        group_minimums=_SIX_BIT_MINIMUMS,
    ),
    BlockFormat(
        "q5_k",
        ggml_type=13,
        block=256,
        bytes=176,
        codes=_field(Plane(48, 4, 32), Plane(16, 1, 32)),
        scale=0,
        minimum=2,
        group_scales=_SIX_BIT_SCALES,
        group_minimums=_SIX_BIT_MINIMUMS,
    ),
    BlockFormat(
        "q6_k",
        ggml_type=14,
        block=256,
        bytes=210,
        codes=_field(Plane(0, 4, 64), Plane(128, 2, 32), zero=32),
        scale=208,
        group=16,
        group_scales=Field((Plane(192, 8, 16),), signed=True),
    ),
    BlockFormat(
        "iq4_xs",
        ggml_type=23,
        block=256,
        bytes=136,
        codes=_field(Plane(8, 4, 16)),
        scale=0,
        group_scales=_field(Plane(4, 4, 1), Plane(2, 2, 1), zero=32),
        table=_NON_LINEAR,
    ),
)
FORMATS = {format_.name: format_ for format_ in _ALL}
SHORTEST_BLOCK = min(format_.block for format_ in _ALL)
SMALLEST_GROUP = min(format_.group for format_ in _ALL)
