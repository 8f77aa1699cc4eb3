"""Split, truncated and damaged GGUF files."""

import re
import shutil

import gguf
import numpy as np
import pytest

import einloom as el
from einloom._formats.gguf.file import read_gguf_file
from tests.support.gguf_files import entry_fields, split_gguf, tiny_gguf


def refusal(path):
    with pytest.raises(el.CheckpointError) as caught:
        el.models.load(path)
    return str(caught.value)


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_any_part_opens_the_whole_model(tmp_path, first_is_empty):
    whole = el.models.load(tiny_gguf(tmp_path / "whole.gguf", "Q8_0"))
    parts = split_gguf(tmp_path / "m.gguf", kind="Q8_0", first_is_empty=first_is_empty)
    assert len(parts) == 3 + first_is_empty
    for part in parts:
        model = el.models.load(part)
        assert model._checkpoint.fingerprint() == whole._checkpoint.fingerprint()
    assert model.generate("the cat", 4) == whole.generate("the cat", 4)


def test_a_joined_file_opens_under_any_name(tmp_path):
    path = tiny_gguf(tmp_path / "m-00001-of-00002.gguf", finish=lambda writer: writer.add_uint16("split.count", 0))
    assert el.models.load(path).config.model_type == "llama"


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_part_is_named(tmp_path, lost):
    parts = split_gguf(tmp_path / "m.gguf")
    parts[lost].unlink()
    assert f"{parts[lost]} is missing" in refusal(parts[lost - 1])


@pytest.mark.parametrize("name", ["m.gguf", "m-00001-of-00002.gguf", "m-00000-of-00003.gguf"])
def test_a_renamed_part(tmp_path, name):
    path = split_gguf(tmp_path / "m.gguf")[0].rename(tmp_path / name)
    assert f"{path} is one of 3 parts" in refusal(path)


def test_a_part_in_another_s_place_is_named(tmp_path):
    first, second, third = split_gguf(tmp_path / "m.gguf")
    shutil.copy(third, second)
    assert f"{second} is named as part 2 of 3, but holds part 3 of 3" in refusal(first)
    shutil.copy(split_gguf(tmp_path / "finer.gguf", 6)[1], second)
    assert f"{second} is named as part 2 of 3, but holds part 2 of 4" in refusal(third)
    tiny_gguf(second)
    assert f"{second} is not a part of a split model" in refusal(first)


def test_a_part_of_another_model_or_split_is_named(tmp_path):
    first, second, third = split_gguf(tmp_path / "m.gguf")
    shutil.copy(split_gguf(tmp_path / "coarser.gguf", 9)[2], third)
    assert re.search(rf"its parts have \d+ \(.* in {third.name}\)", refusal(first))
    shutil.copy(split_gguf(tmp_path / "finer.gguf", 7)[1], second)
    assert f"{second} and {first.name} both hold" in refusal(first)
    larger = split_gguf(tmp_path / "larger.gguf", finish=lambda writer: writer.add_tensor("x", np.ones(4, np.float32)))
    shutil.copy(larger[1], second)
    assert f"{second} and {first.name} are parts of different models" in refusal(first)


def test_a_truncated_part_is_named_with_its_tensor(tmp_path):
    first, second, _ = split_gguf(tmp_path / "m.gguf")
    last = gguf.GGUFReader(second).tensors[-1].name
    second.write_bytes(second.read_bytes()[:-40])
    assert re.match(f"{re.escape(str(second))} is truncated.* cuts off the tensor '{last}';", refusal(first))


def test_the_first_tensor_that_is_cut_off_is_named(tmp_path):
    path, cut = tiny_gguf(tmp_path / "m.gguf", "Q4_0"), tmp_path / "cut.gguf"
    for tensor in gguf.GGUFReader(path).tensors:
        for size in (tensor.data_offset, tensor.data_offset + tensor.n_bytes - 1):
            cut.write_bytes(path.read_bytes()[:size])
            assert re.search(f"is truncated: it has {size:,} of .* cuts off the tensor '{tensor.name}'", refusal(cut))


def test_a_cut_in_the_header_names_its_key_or_tensor(tmp_path):
    path, cut = tiny_gguf(tmp_path / "m.gguf"), tmp_path / "cut.gguf"
    whole = path.read_bytes()
    for name, place in [("tokenizer.ggml.tokens", "value of"), ("blk.1.ffn_up.weight", "entry of the tensor")]:
        cut.write_bytes(whole[: whole.index(name.encode()) + len(name) + 9])
        assert re.search(f"is truncated.* in the {place} '{name}'", refusal(cut))


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("offset", lambda offset: offset + 1, "not a multiple of 32"),
        ("offset", lambda offset: offset - 32, "overlaps 'blk.* by 32 bytes"),
        ("offset", lambda offset: 0, "overlaps"),
        ("offset", lambda offset: 2**62, "bytes after the end of"),
        ("type", lambda kind: gguf.GGMLQuantizationType.Q4_0, r"after the end of 'blk.1.ffn_up.weight' \(Q4_0"),
        ("type", lambda kind: gguf.GGMLQuantizationType.F16, r"overlaps 'blk.1.ffn_up.weight' \(F16"),
        ("type", lambda kind: 999, "unknown type 999"),
        ("extents", lambda extents: extents + 1, "not whole Q8_0 blocks"),
        ("extents", lambda extents: 0, "empty shape"),
        ("extents", lambda extents: 2**63, "overlaps"),
        ("rank", lambda rank: 0, "0 axes"),
        ("rank", lambda rank: 5, "5 axes"),
    ],
)
def test_a_damaged_entry_names_its_tensor(tmp_path, field, change, cause):
    path = tiny_gguf(tmp_path / "m.gguf", "Q8_0")
    stored = entry_fields(path, "blk.1.ffn_up.weight")[field]
    stored[:] = change(stored)
    message = refusal(path)
    assert "'blk.1.ffn_up.weight'" in message and re.search(cause, message)


def test_a_tensor_that_is_listed_twice(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes().replace(b"blk.1.ffn_up.weight", b"blk.0.ffn_up.weight"))
    assert "'blk.0.ffn_up.weight' is listed twice" in refusal(path)


def test_tensors_may_lie_in_any_order_and_with_any_alignment(tmp_path):
    path = tiny_gguf(tmp_path / "m.gguf", finish=lambda writer: writer.add_custom_alignment(4096))
    names = "blk.0.ffn_up.weight", "blk.1.ffn_up.weight"
    starts = [read_gguf_file(path).tensors[name].start for name in names]
    one, other = (entry_fields(path, name)["offset"] for name in names)
    one[0], other[0] = other[0], one[0]
    assert [read_gguf_file(path).tensors[name].start for name in names] == starts[::-1]
