import json
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save, save_file

import einloom as el
from einloom._formats.deferred import Deferred
from einloom._formats.safetensors import read_tensor_file, write_tensor_file

ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def file_bytes(header, data=b"\0" * 8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("dtype", [bool, "int32", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_maps_each_dtype_as_stored(tmp_path, dtype):
    arrays = {"matrix": np.arange(6).reshape(2, 3), "scalar": np.array(1), "empty": np.zeros((0, 3))}
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    save_file(arrays, tmp_path / "f", {"note": "kept"})
    file = read_tensor_file(tmp_path / "f")
    assert file.metadata == {"note": "kept"}
    for name, array in arrays.items():
        mapped = file.tensors[name].array()
        assert (mapped.dtype, mapped.shape, mapped.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert not mapped.flags.writeable


def test_a_misaligned_tensor_is_copied(tmp_path):
    header = json.dumps({"x": ENTRY}).encode().ljust(65)
    (tmp_path / "f").write_bytes(file_bytes(header, np.float32([1, 2]).tobytes()))
    array = read_tensor_file(tmp_path / "f").tensors["x"].array()
    assert array.flags.aligned and array.tolist() == [1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident set from /proc")
def test_release_drops_the_pages_and_keeps_the_values(tmp_path):
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    save_file({"x": np.ones(8_000_000, np.float32)}, tmp_path / "f")
    stored = read_tensor_file(tmp_path / "f").tensors["x"]
    array = stored.array()
    assert array.sum() == 8_000_000
    before = resident_bytes()
    stored.release()
    assert before - resident_bytes() > 30_000_000
    assert array.sum() == 8_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (file_bytes({"x": ENTRY})[:20], "truncated"),
        (file_bytes({"x": ENTRY})[:-1], "truncated"),
        (file_bytes({"x": ENTRY}) + b"more", "4 bytes follow"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "safetensors header"),
        (file_bytes(b"{oops"), "not valid JSON"),
        (file_bytes(b"[" * 100_000), "not valid JSON"),
        (file_bytes([]), "JSON object"),
        (file_bytes({"__metadata__": {"a": 1}, "x": ENTRY}), "metadata"),
        (file_bytes({"x": 3}), "'x' has no valid"),
        (file_bytes({"x": ENTRY | {"shape": [-2]}}), "'x' has no valid"),
        (file_bytes({"x": ENTRY | {"shape": [2.0]}}), "'x' has no valid"),
        (file_bytes({"x": ENTRY | {"data_offsets": [8, 0]}}), "'x' has no valid"),
        (file_bytes({"x": ENTRY | {"shape": [0, 2**70], "data_offsets": [0, 0]}}, b""), "'x' has no valid"),
        (file_bytes({"x": ENTRY | {"shape": [3]}}), "does not fit"),
        (file_bytes({"x": ENTRY, "y": ENTRY}), "does not start where"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(el.CheckpointError, match=message) as raised:
        read_tensor_file(tmp_path / "weights")
    assert "weights" in str(raised.value)


def test_an_unreadable_dtype_is_refused_only_when_read(tmp_path):
    save_file({"mask": np.ones(3, np.complex64), "x": np.ones(2, np.float32)}, tmp_path / "f")
    tensors = read_tensor_file(tmp_path / "f").tensors
    assert tensors["x"].array().tolist() == [1, 1]
    with pytest.raises(el.CheckpointError, match="'mask' is stored as C64"):
        tensors["mask"].array()


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 127), st.sampled_from(b'019-.e"[]{},: \0\xff')), min_size=1, max_size=3))
def test_a_changed_header_is_read_in_full_or_refused(tmp_path_factory, changes):
    content = bytearray(save({"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.int64)}))
    for position, byte in changes:
        content[position] = byte
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(content)
    try:
        arrays = [stored.array() for stored in read_tensor_file(path).tensors.values()]
    except el.CheckpointError as error:
        assert path.name in str(error)
    else:
        assert sum(array.nbytes for array in arrays) == 56


def test_writes_views_by_value_and_with_the_usual_permissions(tmp_path):
    view = np.arange(6, dtype=np.int32).reshape(2, 3).T
    write_tensor_file(tmp_path / "new" / "f", {"x": Deferred(view.shape, view.dtype, lambda: view)}, {})
    (tmp_path / "other").touch()
    assert load_file(tmp_path / "new" / "f")["x"].tolist() == view.tolist()
    assert (tmp_path / "new" / "f").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_an_interrupted_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "f").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_tensor_file(tmp_path / "f", {"x": Deferred((2,), np.dtype(float), lambda: np.ones(2))}, {})
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"old")]
