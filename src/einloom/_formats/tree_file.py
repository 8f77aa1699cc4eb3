"""`el.save` and `el.load`: a tree of tensors in one safetensors file.

The metadata entry "einloom" holds `{"version": 1, "tree": node}`, where a node is one of

    {"tensor": name in the file, "names": axis names or null}
    {"dict": [[key, node], ...]}    {"list": [node, ...]}    {"tuple": [node, ...]}
    {"value": null, a boolean, a number or a string}
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from einloom._errors import ArgumentError, CheckpointError, DTypeError, ShapeError
from einloom._formats.deferred import Deferred, deferred
from einloom._formats.files import as_path, parse_object
from einloom._formats.safetensors import StoredTensor, read_tensor_file, write_tensor_file
from einloom._tensor.creation import tensor
from einloom._tensor.tensor import Tensor

_METADATA_KEY = "einloom"
_VERSION = 1
_MAX_DEPTH = 100


def save(path: str | os.PathLike[str], tree: object) -> None:
    """Write a tree of tensors, with its nesting and axis names, replacing the file in one step.

    Leaves may also be NumPy arrays, None, booleans, numbers and strings. Named tuples and dataclasses are stored as
    dicts of their fields, because loading never imports or calls a class.
    """
    target = as_path(path, "save's path")
    arrays: dict[str, Deferred] = {}
    description = {"version": _VERSION, "tree": _describe(tree, (), arrays)}
    write_tensor_file(target, arrays, {_METADATA_KEY: json.dumps(description)})


def load(path: str | os.PathLike[str]) -> Any:
    """Read a tree that `save` wrote. Any other safetensors file gives a flat dict of unnamed tensors."""
    source = as_path(path, "load's path")
    file = read_tensor_file(source)
    if _METADATA_KEY not in file.metadata:
        return {name: _copy(stored, None) for name, stored in file.tensors.items()}
    text = file.metadata[_METADATA_KEY].encode(errors="replace")
    description = parse_object(text, f"the metadata of {source}", max_nesting=3 * (_MAX_DEPTH + 1))
    if description.get("version") != _VERSION:
        raise CheckpointError(
            f"{source} has format version {description.get('version')!r}, and this einloom reads version {_VERSION}; "
            "upgrade einloom"
        )
    return _rebuild(description.get("tree"), dict(file.tensors), source, 0)


def _describe(node: object, keys: tuple[object, ...], arrays: dict[str, Deferred]) -> dict[str, Any]:
    """The JSON form of `node`, which `keys` lead to. Its tensors are added to `arrays`."""
    if len(keys) > _MAX_DEPTH:
        raise ArgumentError(f"save: the tree is nested over {_MAX_DEPTH} deep, or contains itself")
    if isinstance(node, np.ndarray | np.generic):
        node = tensor(node)
    if isinstance(node, Tensor):
        name = _unused_name(keys, arrays)
        arrays[name] = deferred(node)
        return {"tensor": name, "names": node.names}
    if _is_plain(node):
        return {"value": node}

    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        node = dict(zip(node._fields, node))
    if isinstance(node, list | tuple):
        kind = "list" if isinstance(node, list) else "tuple"
        return {kind: [_describe(child, (*keys, index), arrays) for index, child in enumerate(node)]}

    place = "tree" + "".join(f"[{key!r}]" for key in keys)
    if not isinstance(node, Mapping):
        raise DTypeError(f"save: {place} is of type {type(node).__name__}; store tensors, numbers, strings or None")
    for key in node:
        if not _is_plain(key):
            raise DTypeError(f"save: {place} has a key of type {type(key).__name__}; use strings or integers")
    return {"dict": [[key, _describe(child, (*keys, key), arrays)] for key, child in node.items()]}


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _unused_name(keys: tuple[object, ...], arrays: Mapping[str, object]) -> str:
    """The keys joined with dots, as other tools expect. {"a.b": x} and {"a": {"b": y}} would collide."""
    name = ".".join(map(str, keys)).encode(errors="replace").decode() or "tensor"
    while name in arrays or name == "__metadata__":
        name += "_"
    return name


def _rebuild(node: object, unread: dict[str, StoredTensor], source: Path, depth: int) -> Any:
    if depth <= _MAX_DEPTH:
        match node:
            case {"tensor": str(name), "names": None | list() as names} if name in unread:
                return _copy(unread.pop(name), names)
            case {"value": value} if _is_plain(value):
                return value
            case {"list": list(children)}:
                return [_rebuild(child, unread, source, depth + 1) for child in children]
            case {"tuple": list(children)}:
                return tuple(_rebuild(child, unread, source, depth + 1) for child in children)
            case {"dict": list(items)} if all(isinstance(i, list) and len(i) == 2 and _is_plain(i[0]) for i in items):
                return {key: _rebuild(child, unread, source, depth + 1) for key, child in items}
    raise CheckpointError(f"{source} is damaged: its metadata does not describe a tree of its tensors; save it again")


def _copy(stored: StoredTensor, names: list[str] | None) -> Tensor:
    """A copy, so that the tensor stays as it is whatever later happens to the file."""
    try:
        copied = tensor(stored.array(), names=None if names is None else tuple(names))
    except (ShapeError, DTypeError, ArgumentError) as error:
        raise CheckpointError(f"{stored.path} is damaged: {names} are not axis names for {stored.name!r}") from error
    stored.release()
    return copied
