import codecs
import io

import pytest

import einloom as el
from einloom._formats.text_file import decode, lines_of

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LINE = "marée 🌊 潮"


def whole(content):
    return decode(content, "tides.txt").splitlines()


def line_by_line(content):
    return list(lines_of(io.BytesIO(content), "tides.txt"))


@pytest.fixture(params=[whole, line_by_line])
def read(request):
    return request.param


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_gives_the_encoding(read, encoding, end):
    assert read(f"\ufeff{LINE}{end}{end}low{end}".encode(encoding)) == [LINE, "", "low"]


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("good_lines", [0, 2, 5000])
def test_damage_is_refused_with_its_line(read, encoding, end, good_lines):
    damaged = "\ufeff" + (LINE + end) * good_lines + "low \udc00 tide" + end
    family = encoding.removesuffix("-le").removesuffix("-be").upper()
    with pytest.raises(el.DataError, match=rf"tides\.txt:{good_lines + 1}: this is not {family} text"):
        read(damaged.encode(encoding, "surrogatepass"))


@pytest.mark.parametrize("encoding", MARKED)
def test_a_file_that_ends_inside_a_character_is_refused(read, encoding):
    with pytest.raises(el.DataError, match=r"tides\.txt:2: this is not"):
        read(f"\ufefflow\n{LINE}".encode(encoding)[:-1])


@pytest.mark.parametrize(("text", "encoding"), [("marée", "cp1252"), ("潮", "shift_jis"), ("прилив", "koi8-r")])
def test_another_encoding_is_refused_with_the_name_of_the_file(read, text, encoding):
    with pytest.raises(el.DataError, match=r"tides\.txt:2: this is not UTF-8 text; save the file as UTF-8"):
        read(f"low\n{text}\n".encode(encoding))


@pytest.mark.parametrize("content", [b"low\0", "low\0".encode("utf-16"), "low".encode("utf-16-le")])
def test_a_nul_is_refused(read, content):
    with pytest.raises(el.DataError, match=r"tides\.txt:1: a NUL byte"):
        read(content)


def test_a_mark_alone_is_an_empty_file(read):
    assert read(codecs.BOM_UTF8) == read(codecs.BOM_UTF16_BE) == read(b"") == []
