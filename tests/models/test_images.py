"""Every mode and depth of image comes out at its brightness, or is refused."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import einloom as el
from einloom.models._images import Preprocessor

pytestmark = pytest.mark.filterwarnings("error")

LEVELS = np.arange(256).reshape(16, 16)
GREY = Image.fromarray(LEVELS.astype(np.uint8))


def check_levels(source, tolerance=0, wanted=LEVELS):
    for mode in ("L", "RGB"):
        unscaled = Preprocessor(mode, None, 0, None, 1.0, np.zeros(1), np.ones(1), wanted.shape)
        assert_allclose(unscaled(source), [wanted] * len(mode), atol=tolerance, rtol=0)


def check_file(path, tolerance=0):
    check_levels(path, tolerance)
    with Image.open(path) as opened:
        check_levels(opened, tolerance)


def stretched(white):
    return np.rint(LEVELS * (white / 255)).astype(np.int64)


def write_tiff(path, data, bits, order="<", photometric=1, sample_format=1, planes=1, channels=1, deflates=False):
    """Pillow reads many more kinds than it writes."""
    strip = zlib.compress(data) if deflates else data
    tags = {256: [16], 257: [16], 258: [bits] * channels, 259: [8 if deflates else 1], 262: [photometric]}
    tags |= {273: [8] * planes, 277: [channels], 278: [16], 279: [len(strip)] * planes, 284: [min(planes, 2)]}
    tags[339] = [sample_format] * channels
    body, entries = strip + b"\0" * (len(strip) % 2), b""
    for tag, values in tags.items():
        field = struct.pack(f"{order}{len(values)}H", *values)
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), field)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    path.write_bytes(header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize("mode", ["L", "LA", "P", "PA", "I", "F", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "HSV", "LAB"])
def test_modes_that_pillow_converts_to(mode):
    check_levels(GREY.convert(mode), tolerance={"YCbCr": 1, "LAB": 2}.get(mode, 0))  # their own rounding


def test_one_bit_and_premultiplied_alpha():
    check_levels(Image.fromarray(LEVELS > 99), wanted=(LEVELS > 99) * 255)
    for straight, premultiplied in [("LA", "La"), ("RGBA", "RGBa")]:
        image = GREY.convert(straight)
        image.putalpha(128)
        check_levels(image)
        check_levels(image.convert(premultiplied), tolerance=2)


@pytest.mark.parametrize(("mode", "dtype"), [("I;16", "<u2"), ("I;16L", "<u2"), ("I;16B", ">u2"), ("I;16N", "=u2")])
def test_sixteen_bits_in_each_byte_order(mode, dtype):
    check_levels(Image.frombytes(mode, (16, 16), (LEVELS * 256 + 128).astype(dtype).tobytes()))


@pytest.mark.parametrize(
    ("values", "suffixes"),
    [
        (stretched(65535).astype(np.uint16), ["png", "tiff", "pgm", "jp2"]),
        (stretched(65535).astype(np.int32), ["tiff", "pgm"]),
        ((LEVELS / 255).astype(np.float32), ["tiff", "pfm"]),
        (LEVELS.astype(np.float32), ["tiff"]),
    ],
)
def test_deep_images_in_memory_and_as_pillow_saves_them(tmp_path, values, suffixes):
    check_levels(Image.fromarray(values))
    for suffix in suffixes:
        Image.fromarray(values).save(tmp_path / f"image.{suffix}")
        check_file(tmp_path / f"image.{suffix}")


@pytest.mark.parametrize("white", [100, 256, 1023, 4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_netpbm_with_any_maximum(tmp_path, magic, white):
    values = stretched(white).repeat(3 if magic in ("P3", "P6") else 1)
    binary = values.astype(">u2" if white > 255 else "u1").tobytes()
    data = binary if magic in ("P5", "P6") else " ".join(map(str, values)).encode()
    (tmp_path / "image").write_bytes(f"{magic} 16 16 {white}\n".encode() + data)
    check_file(tmp_path / "image", tolerance=1)


def test_a_dark_image_stays_dark(tmp_path):
    (tmp_path / "dark.pgm").write_bytes(b"P5 16 16 65535\n" + LEVELS.astype(">u2").tobytes())
    for source in (tmp_path / "dark.pgm", Image.fromarray(LEVELS.astype(np.uint16))):
        check_levels(source, wanted=LEVELS * 0)


@pytest.mark.parametrize("deflates", [False, True])
def test_tiff_says_its_depth_and_which_end_is_white(tmp_path, deflates):
    twelve = bytes.fromhex("".join(f"{value:03x}" for value in stretched(4095).flat))
    for data, bits, options in [
        (twelve, 12, {}),
        (stretched(65535).astype("<u2"), 16, {}),
        ((LEVELS * 256).astype(">u2"), 16, {"order": ">"}),
        ((65535 - stretched(65535)).astype("<u2"), 16, {"photometric": 0}),
        ((255 - LEVELS).astype("u1"), 8, {"photometric": 0}),
        (stretched(2**32 - 1).astype("<u4"), 32, {}),
        ((1 - LEVELS / 255).astype("<f4"), 32, {"photometric": 0, "sample_format": 3}),
        ((LEVELS * 256).repeat(3).astype("<u2"), 16, {"photometric": 2, "channels": 3}),
    ]:
        check_file(write_tiff(tmp_path / "image.tiff", bytes(data), bits, deflates=deflates, **options))


def test_tiff_that_pillow_would_misread_is_refused(tmp_path):
    path, planes = tmp_path / "image.tiff", {"photometric": 2, "channels": 3, "planes": 3}
    check_file(write_tiff(path, bytes((LEVELS * 256).astype("<u2")), 16, deflates=True, **planes))
    with pytest.raises(el.DataError, match="a plane of 16 bits"):
        check_levels(write_tiff(path, bytes((LEVELS * 256).astype("<u2")), 16, **planes))
    floats = bytes((LEVELS / 255).astype(">f4"))
    check_file(write_tiff(path, floats, 32, ">", sample_format=3))
    with pytest.raises(el.DataError, match="compressed big-endian"):
        check_levels(write_tiff(path, floats, 32, ">", sample_format=3, deflates=True))
    with pytest.raises(el.DataError, match="have a sign"):
        check_levels(write_tiff(path, bytes((LEVELS - 128).astype("i1")), 8, sample_format=2))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (stretched(4095).astype(np.int32), "integers run from 0 to 4095"),
        (stretched(2**31 - 1).astype(np.int32), "integers run from 0 to 2147483647"),
        ((LEVELS - 128).astype(np.int32), "integers run from -128"),
        ((LEVELS / 127.5 - 1).astype(np.float32), "floats run from -1 to 1"),
        (stretched(65535).astype(np.float32), "floats run from 0 to 65535"),
        (np.where(LEVELS == 255, 40, LEVELS / 255).astype(np.float32), "floats run from 0 to 40"),
        (np.where(LEVELS == 255, np.nan, LEVELS).astype(np.float32), "floats run from nan"),
    ],
)
def test_values_with_no_known_white_are_refused(values, message):
    with pytest.raises(el.DataError, match=message):
        check_levels(Image.fromarray(values))
