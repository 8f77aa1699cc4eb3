import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import einloom as el

FIXTURES = Path(__file__).parent / "fixtures"


def plain(tree):
    """A form that compares with ==, and that tells lists from tuples and 1 from True."""
    if isinstance(tree, el.Tensor):
        return ("tensor", tree.dtype.name, tree.shape, tree.names, tree.numpy().tolist())
    if isinstance(tree, dict):
        return ("dict", [(repr(key), plain(child)) for key, child in tree.items()])
    return (type(tree), [plain(child) for child in tree]) if isinstance(tree, list | tuple) else repr(tree)


def version_1_tree():
    weight = el.tensor(np.arange(6).reshape(2, 3) / 4, names=("mlp", "embed"), dtype="bfloat16")
    return {
        "layers": [{"weight": weight, "bias": None}, {}],
        "state": (el.tensor(np.int64(7)), el.tensor(np.array([True, False])), el.tensor(np.zeros((0, 2), np.float16))),
        3: [1, 2.5, "größe", True],
    }


def test_a_tree_comes_back_as_it_was(tmp_path):
    el.save(tmp_path / "tree", version_1_tree())
    assert plain(el.load(tmp_path / "tree")) == plain(version_1_tree())


def test_a_version_1_file_opens():
    """Never write this fixture again: it stands for the files that users already have."""
    assert plain(el.load(FIXTURES / "tree-version-1.safetensors")) == plain(version_1_tree())


@pytest.mark.parametrize("make", [lambda: None, list, lambda: el.ones((2, 3), names=("a", "b")).transpose("b", "a")])
def test_a_bare_leaf_is_a_tree(tmp_path, make):
    el.save(str(tmp_path / "tree"), make())
    assert plain(el.load(str(tmp_path / "tree"))) == plain(make())


def test_other_tools_see_dotted_names(tmp_path):
    el.save(tmp_path / "tree", {"layers": [{"w": np.ones(2, np.float32)}]})
    assert {name: array.tolist() for name, array in load_file(tmp_path / "tree").items()} == {"layers.0.w": [1, 1]}


def test_keys_that_join_to_one_name_stay_apart(tmp_path):
    tree = {"a.b": el.ones((1,)), "a": {"b": el.zeros((1,))}, "__metadata__": el.ones((2,)), 0: el.ones((3,))}
    tree["0"] = el.ones((4,))
    el.save(tmp_path / "tree", tree)
    assert plain(el.load(tmp_path / "tree")) == plain(tree)


def test_named_tuples_and_dataclasses_come_back_as_dicts(tmp_path):
    class Moments(NamedTuple):
        mean: el.Tensor

    @dataclass
    class State:
        step: int
        moments: Moments

    el.save(tmp_path / "tree", State(3, Moments(el.ones((2,)))))
    assert plain(el.load(tmp_path / "tree")) == plain({"step": 3, "moments": {"mean": el.ones((2,))}})


def test_another_safetensors_file_is_a_flat_dict(tmp_path):
    save_file({"a.b": np.ones(2, np.float32)}, tmp_path / "other")
    assert plain(el.load(tmp_path / "other")) == plain({"a.b": el.ones((2,))})


def test_loaded_tensors_do_not_follow_the_file(tmp_path):
    el.save(tmp_path / "tree", el.ones((4,)))
    loaded = el.load(tmp_path / "tree")
    with (tmp_path / "tree").open("r+b") as file:
        file.seek(-16, 2)
        file.write(bytes(16))
    assert loaded.numpy().tolist() == [1, 1, 1, 1]


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(tmp_path):
    el.save(tmp_path / "tree", [1])
    loop = []
    loop.append(loop)
    for tree, message in [({"a": [print]}, r"tree\['a'\]\[0\]"), ({(1, 2): 3}, "key of type tuple"), (loop, "itself")]:
        with pytest.raises(el.Error, match=message):
            el.save(tmp_path / "tree", tree)
    assert el.load(tmp_path / "tree") == [1]


def test_bad_paths(tmp_path):
    with pytest.raises(el.CheckpointError, match=r"cannot read .*absent"):
        el.load(tmp_path / "absent")
    with pytest.raises(el.CheckpointError, match="cannot write"):
        el.save(tmp_path, [1])
    with pytest.raises(el.Error, match="must be a string or a path"):
        el.save({"w": 1}, tmp_path / "arguments swapped")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"version": 2, "tree": None}, "version 2.*upgrade"),
        ({"version": 1}, "damaged"),
        ({"version": 1, "tree": {"tensor": "absent", "names": None}}, "damaged"),
        ({"version": 1, "tree": {"tensor": "x", "names": ["a", "b"]}}, "axis names"),
        ({"version": 1, "tree": {"tensor": "x", "names": [["a"]]}}, "damaged"),
        ({"version": 1, "tree": {"list": [{"tensor": "x", "names": None}] * 2}}, "damaged"),
        ({"version": 1, "tree": {"dict": [[[], {"value": 1}]]}}, "damaged"),
        ({"version": 1, "tree": json.loads('{"list": [' * 150 + "]}" * 150)}, "damaged"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, description, message):
    save_file({"x": np.ones(2, np.float32)}, tmp_path / "tree", {"einloom": json.dumps(description)})
    with pytest.raises(el.CheckpointError, match=message):
        el.load(tmp_path / "tree")
