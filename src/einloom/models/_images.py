"""From an image to the pixels that a model takes, as its preprocessor_config.json says."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from einloom._errors import CheckpointError, DataError, DTypeError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.files import as_path
from einloom._records import record
from einloom.models._pixel_depth import with_eight_bits

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSource: TypeAlias = "str | os.PathLike[str] | Image"

_PROCESSORS = ("ViTImageProcessor", "ViTImageProcessorFast", "ViTImageProcessorPil", "ViTFeatureExtractor")
_MODES = {1: "L", 3: "RGB"}  # by the number of channels
_BILINEAR = 2
_MAX_PIXELS = 1 << 27  # after resizing


@record
class Preprocessor:
    mode: str
    size: tuple[int, int] | int | None  # the height and width, or the shorter edge
    resample: int
    crop: tuple[int, int] | None
    scale: float
    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]
    wanted: tuple[int, int]

    def __call__(self, source: ImageSource) -> NDArray[np.float32]:
        image = self._resized(_upright(source, self.mode))
        if self.crop:
            top, left = (image.height - self.crop[0]) // 2, (image.width - self.crop[1]) // 2
            image = image.crop((left, top, left + self.crop[1], top + self.crop[0]))
        if (image.height, image.width) != self.wanted:
            raise DataError(
                f"{file_names.PREPROCESSOR} leaves this image {image.width} wide and {image.height} high, "
                f"but the model takes {self.wanted[1]} by {self.wanted[0]}; resize it"
            )
        values = (np.atleast_3d(np.asarray(image)) * self.scale).astype(np.float32)
        return np.ascontiguousarray(((values - self.mean) / self.deviation).transpose(2, 0, 1))

    def _resized(self, image: Image) -> Image:
        if self.size is None:
            return image
        if isinstance(self.size, int):
            height, width = (self.size * edge // min(image.size) for edge in (image.height, image.width))
        else:
            height, width = self.size
        if height * width > _MAX_PIXELS:
            raise DataError(f"{file_names.PREPROCESSOR} would enlarge this image to {width} by {height}; crop it first")
        return image.resize((width, height), self.resample)


def read_preprocessor(checkpoint: Checkpoint, channels: int, wanted: tuple[int, int]) -> Preprocessor:
    if file_names.PREPROCESSOR not in checkpoint.documents:
        raise CheckpointError(
            f"{checkpoint.source} has no {file_names.PREPROCESSOR}, so it takes pixels but not images"
        )
    checkpoint.settings(file_names.CONFIG).allow_only("num_channels", *_MODES)
    settings = checkpoint.settings(file_names.PREPROCESSOR)
    settings.allow_only(
        "image_processor_type" if "image_processor_type" in settings else "feature_extractor_type", *_PROCESSORS
    )
    settings.allow_only("do_pad", False)
    settings.allow_only("resample", *range(6))
    normalises = _is_on(settings, "do_normalize")
    deviation = _per_channel(settings, "image_std", channels) if normalises else np.ones(1, np.float32)
    if not deviation.all():
        settings.invalid("image_std", "free of zeros")
    return Preprocessor(
        mode=_MODES[channels],
        size=_read_size(settings) if _is_on(settings, "do_resize") else None,
        resample=int(settings.real("resample", _BILINEAR)),
        crop=_read_crop(settings, wanted) if settings.flag("do_center_crop", False) else None,
        scale=settings.number("rescale_factor", 1 / 255) if _is_on(settings, "do_rescale") else 1.0,
        mean=_per_channel(settings, "image_mean", channels) if normalises else np.zeros(1, np.float32),
        deviation=deviation,
        wanted=wanted,
    )


def _is_on(settings: Settings, step: str) -> bool:
    """Transformers takes a step that is not mentioned, and skips one that is null."""
    return settings.flag(step, step not in settings.values)


def _read_size(settings: Settings) -> tuple[int, int] | int:
    if isinstance(size := settings.values.get("size"), dict) and size.get("shortest_edge"):
        settings.section("size").allow_only("longest_edge")
        return settings.section("size").size("shortest_edge")
    if isinstance(size, int) and not settings.flag("default_to_square", True):
        return settings.size("size")
    return settings.height_and_width("size", 224)


def _read_crop(settings: Settings, wanted: tuple[int, int]) -> tuple[int, int]:
    if settings.height_and_width("crop_size") != wanted:
        settings.invalid("crop_size", f"the model's image_size, {list(wanted)}")
    return wanted


def _per_channel(settings: Settings, key: str, channels: int) -> NDArray[np.float32]:
    values = settings.reals(key, 0.5)
    if len(values) not in (1, channels):
        settings.invalid(key, f"one number or {channels}")
    return np.array(values, np.float32)


def _upright(source: ImageSource, mode: str) -> Image:
    """Turned as its EXIF data says. Transparency is dropped."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if not isinstance(source, str | os.PathLike | Image.Image):
        raise DTypeError(f"an image is a path or a PIL image, not {type(source).__name__}; see PIL.Image.fromarray")
    try:
        opening = nullcontext(source) if isinstance(source, Image.Image) else Image.open(as_path(source, "the image"))
        with opening as original:
            image = with_eight_bits(ImageOps.exif_transpose(original), original, mode)
    except UnidentifiedImageError as error:
        raise DataError(f"{source} is not an image in a format that Pillow reads; save it as PNG or JPEG") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise DataError(f"cannot read the image {source}: {getattr(error, 'strerror', None) or error}") from error
    if not image.width or not image.height:
        raise DataError(f"the image {source} has no pixels")
    return image
