from collections import namedtuple
from dataclasses import dataclass

import pytest

import einloom as el

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Box:
    corner: Point
    extras: dict


TREE = [Box(Point(1, 2), {"z": (4, None), "a": 3}), (), 5]


def test_a_tree_comes_back_as_it_went():
    leaves, structure = el.tree.flatten(TREE)
    rebuilt = el.tree.unflatten(structure, leaves)
    assert leaves == [1, 2, 3, 4, 5] and rebuilt == TREE and list(rebuilt[0].extras) == ["z", "a"]


def test_map_pairs_dict_entries_by_key():
    assert el.tree.map(lambda a, b: a - b, {"p": 5, "q": [7]}, {"q": [1], "p": 2}) == {"p": 3, "q": [6]}


def test_other_structures_are_refused():
    with pytest.raises(el.Error, match="structure"):
        el.tree.map(max, {"p": 1}, {"q": 1})
    with pytest.raises(el.Error, match="5 leaves"):
        el.tree.unflatten(el.tree.flatten(TREE)[1], [1])
