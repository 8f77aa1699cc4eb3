"""Nested containers: taking them apart into leaves and putting them together again."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, TypeAlias

from einloom._errors import ArgumentError

# None for a leaf, else (type, detail, children). Plain tuples, since jit hashes one on each call. The detail of a
# dataclass is its static fields, and that of a dict (keys as filled, keys in the order of the children, factory).
TreeNode: TypeAlias = tuple[type, Any, tuple["TreeNode", ...]] | None

_NONE: TreeNode = type(None), None, ()


@cache
def _is_container(kind: Any) -> bool:
    if issubclass(kind, tuple):
        return kind is tuple or hasattr(kind, "_fields")
    if dataclasses.is_dataclass(kind):
        return kind.__module__ != "einloom._ir.types"  # a spec is a leaf
    return kind in (list, type(None)) or issubclass(kind, Mapping)


@lru_cache(maxsize=256)
def _leaf_order(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sorted, as in JAX, so that two dicts with the same keys line up."""
    try:
        return tuple(sorted(keys))
    except TypeError:
        return tuple(sorted(keys, key=repr))


def _fields(kind: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A dataclass's children, and its fields marked static."""
    static = tuple(f.name for f in dataclasses.fields(kind) if f.metadata.get("static"))
    return tuple(f.name for f in dataclasses.fields(kind) if f.name not in static), static


def flatten_into(tree: Any, leaves: list[Any], statics: list[Any]) -> TreeNode:
    """`statics` gets a tuple of each dict's keys and of each dataclass's static fields."""
    kind: type = type(tree)
    if not _is_container(kind):
        leaves.append(tree)
        return None
    if tree is None:
        return _NONE
    detail: Any = None
    if isinstance(tree, tuple | list):
        children: Any = tree
    elif isinstance(tree, Mapping):
        keys = tuple(tree)
        statics.append(keys)
        order = _leaf_order(keys)
        detail = keys, order, getattr(tree, "default_factory", None)
        kind = kind if kind in (OrderedDict, defaultdict) else dict
        children = [tree[key] for key in order]
    else:
        dynamic, static = _fields(kind)
        detail = tuple(getattr(tree, name) for name in static)
        statics.append(detail)
        children = [getattr(tree, name) for name in dynamic]
    if not any(map(_is_container, set(map(type, children)))):
        leaves.extend(children)
        return kind, detail, (None,) * len(children)
    return kind, detail, tuple([flatten_into(child, leaves, statics) for child in children])


def rebuild(node: TreeNode, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    kind: Any = node[0]
    children = [next(leaves) if child is None else rebuild(child, leaves) for child in node[2]]
    if kind is tuple or kind is list:
        return kind(children)
    if kind is type(None):
        return None
    if issubclass(kind, tuple):
        return kind(*children)
    if issubclass(kind, dict):
        keys, order, factory = node[1]
        by_key = dict(zip(order, children))
        items = [(key, by_key[key]) for key in keys]
        return defaultdict(factory, items) if kind is defaultdict else kind(items)
    # Not through __init__, which may check or convert values that are now gradients or specs.
    instance = object.__new__(kind)
    dynamic, static = _fields(kind)
    for name, value in zip(dynamic + static, [*children, *node[1]]):
        object.__setattr__(instance, name, value)
    return instance


def count_leaves(node: TreeNode) -> int:
    return 1 if node is None else sum(map(count_leaves, node[2]))


def _without_order(node: TreeNode) -> Hashable:
    if node is None:
        return None
    detail = node[1][1] if issubclass(node[0], dict) else node[1]
    return node[0], detail, tuple(map(_without_order, node[2]))


class _Placeholder:
    def __repr__(self) -> str:
        return "*"


class Structure:
    """A tree without its leaves. The order in which a dict was filled is kept, but does not affect equality."""

    __slots__ = ("_node",)

    def __init__(self, node: TreeNode) -> None:
        self._node = node

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure):
            return NotImplemented
        return self._node == other._node or _without_order(self._node) == _without_order(other._node)

    def __hash__(self) -> int:
        return hash(_without_order(self._node))

    def __repr__(self) -> str:
        text = repr(rebuild(self._node, iter(_Placeholder, None)))
        return text if len(text) <= 200 else text[:200] + "..."


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of a tree, dicts in the order of their sorted keys, and its structure."""
    leaves: list[Any] = []
    return leaves, Structure(flatten_into(tree, leaves, []))


def leaf_paths(structure: Structure) -> list[str]:
    """For each leaf, the subscripts that lead to it, such as `['layers'][0]`."""

    def below(node: TreeNode) -> list[str]:
        if node is None:
            return [""]
        kind, detail, children = node
        keys = detail[1] if issubclass(kind, Mapping) else range(len(children))
        return [f"[{key!r}]{path}" for key, child in zip(keys, children) for path in below(child)]

    return below(structure._node)


def unflatten(structure: Structure, leaves: Any) -> Any:
    """The tree with this structure and these leaves."""
    listed, expected = list(leaves), count_leaves(structure._node)
    if len(listed) != expected:
        raise ArgumentError(f"unflatten: the structure {structure} has {expected} leaves, but {len(listed)} were given")
    return rebuild(structure._node, iter(listed))


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    leaves, found = flatten(tree)
    if found != structure:
        raise ArgumentError(f"{what} must have the structure {structure}, but has {found}")
    return leaves


def map_trees(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `f` to the corresponding leaves of trees with one structure."""
    leaves, structure = flatten(tree)
    columns = [leaves_like(structure, other, f"tree.map: tree {i + 2}") for i, other in enumerate(others)]
    return unflatten(structure, [f(*row) for row in zip(leaves, *columns)])


def spread_prefix(prefix: Any, tree: Any, what: str) -> list[Any]:
    """One entry of `prefix` for each leaf of `tree`, where an entry (or None) may stand for a whole subtree."""
    kind: type = type(prefix)
    if prefix is None or not _is_container(kind):
        return [prefix] * len(flatten(tree)[0])
    pairs: Any = None
    if isinstance(prefix, Mapping):
        if isinstance(tree, Mapping) and set(prefix) == set(tree):
            pairs = [(prefix[key], tree[key]) for key in _leaf_order(tuple(tree))]
    elif isinstance(prefix, tuple | list):
        if isinstance(tree, tuple | list) and len(prefix) == len(tree):
            pairs = zip(prefix, tree)
    elif kind is type(tree):
        pairs = [(getattr(prefix, name), getattr(tree, name)) for name in _fields(tree)[0]]
    if pairs is None:
        raise ArgumentError(f"{what} {prefix!r} does not match the structure {flatten(tree)[1]}")
    return [entry for part, subtree in pairs for entry in spread_prefix(part, subtree, what)]
