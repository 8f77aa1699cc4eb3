"""From an image in any of Pillow's modes to 8 bits a channel, at the brightness that it was meant to have."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's direct way from these to RGB is missing, warns, or leaves colours multiplied by their alpha.
_STEPPING_STONES = {"P": "RGBA", "PA": "RGBA", "La": "LA", "RGBa": "RGBA"}
_BITS_PER_SAMPLE, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339  # TIFF's tags
_WHITE_IS_ZERO, _SEPARATE_PLANES, _UNSIGNED, _SIGNED = 0, 2, 1, 2
_BIG_ENDIAN = b"MM"
_OVERSHOOT = 1 / 8  # resampling floats goes a little beyond black and white
_WAY_OUT = "scale it to 8 or 16 bits without a sign"


class UnclearBrightnessError(ValueError):
    """Neither an image's mode nor its file says which of its values are black and white."""


def with_eight_bits(image: Image, original: Image, mode: str) -> Image:
    """In the mode "L" or "RGB". `image` is a copy of `original`, which alone still knows what its file said."""
    from PIL.Image import fromarray

    tags = getattr(original, "tag_v2", {})
    _check_that_pillow_understood(original, tags)
    # Pillow would clip these to 255, not scale them.
    if image.mode.startswith(("I", "F")) and image.width and image.height:
        grey = _grey_levels(np.asarray(image), original, tags).astype(np.uint8)
        image = fromarray(255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey)
    if image.mode in _STEPPING_STONES:
        image = image.convert(_STEPPING_STONES[image.mode])
    return image if image.mode == mode else image.convert("RGB").convert(mode)


def _check_that_pillow_understood(original: Image, tags: Any) -> None:
    is_signed_tiff = original.mode == "L" and _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    if is_signed_tiff or (original.format == "FITS" and original.mode != "L"):
        raise UnclearBrightnessError(f"its values have a sign, so it is unclear which one is black; {_WAY_OUT}")
    bits = tags.get(_BITS_PER_SAMPLE, (8,))
    is_raw = original.info.get("compression") == "raw"
    if is_raw and tags.get(_PLANAR) == _SEPARATE_PLANES and len(bits) > 1 and bits[0] > 8:
        raise UnclearBrightnessError(
            f"Pillow misreads a TIFF with a plane of {bits[0]} bits for each colour; save it interleaved, or as PNG"
        )
    if not is_raw and original.mode in ("I", "F") and getattr(tags, "prefix", None) == _BIG_ENDIAN:
        raise UnclearBrightnessError("Pillow swaps the bytes of a compressed big-endian TIFF; save it uncompressed")


def _grey_levels(values: NDArray[Any], original: Image, tags: Any) -> NDArray[Any]:
    if values.dtype.kind == "f":
        return _levels_of_floats(values)
    bits = _stated_bits(original, tags) or _evident_bits(values)
    # Pillow holds 32 bits without a sign as int32. The mask undoes that.
    return np.asarray((values >> (bits - 8)) & 0xFF)


def _stated_bits(original: Image, tags: Any) -> int | None:
    if _BITS_PER_SAMPLE in tags and _UNSIGNED in tags.get(_SAMPLE_FORMAT, (_UNSIGNED,)):
        return int(tags[_BITS_PER_SAMPLE][0])
    # Pillow stretches a PGM's values to 16 bits, whatever its maximum.
    return 16 if original.mode.startswith("I;16") or original.format == "PPM" else None


def _evident_bits(values: NDArray[Any]) -> int:
    """Values in between could be a dark image of 16 bits, or a bright one of 10, 12 or 14."""
    lowest, highest = values.min(), values.max()
    if lowest >= 0 and highest < 2**8:
        return 8
    if lowest >= 0 and 2**14 <= highest < 2**16:
        return 16
    raise UnclearBrightnessError(
        f"its integers run from {lowest} to {highest}, and nothing says which value is white; {_WAY_OUT}"
    )


def _levels_of_floats(values: NDArray[Any]) -> NDArray[Any]:
    """White is 1 in files and in most libraries, but 255 in what Pillow converts to floats."""
    lowest, highest = values.min(), values.max()
    if lowest >= -_OVERSHOOT and highest <= 1 + _OVERSHOOT:
        return np.asarray(np.rint(values.clip(0, 1) * 255))
    # With a high dynamic range, white is 1 too, and only the highlights are far beyond it.
    if lowest >= -255 * _OVERSHOOT and 1 < highest <= 255 * (1 + _OVERSHOOT) and np.median(values[values > 0]) > 2:
        return values.clip(0, 255)
    raise UnclearBrightnessError(
        f"its floats run from {lowest:g} to {highest:g}, and nothing says which value is white; scale it from 0 to 1"
    )
