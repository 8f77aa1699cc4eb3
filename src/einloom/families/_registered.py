"""The families that users have added, by a call, from a file or by an installed package's entry point."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import cast

from einloom._errors import ArgumentError, CheckpointError
from einloom._formats.python_file import run_as_module
from einloom.families._family import DecoderFamily, EncoderFamily, Family, ImageFamily

ENTRY_POINTS = "einloom.families"

_registered: dict[str, type[Family]] = {}


def register(model_type: str, family: type[DecoderFamily | EncoderFamily | ImageFamily]) -> None:
    """From now on, a checkpoint whose config has this `model_type` loads as `family`, even if one is built in."""
    if not (isinstance(model_type, str) and model_type):
        raise ArgumentError(f"register takes a config's model_type first, as a string, not {model_type!r:.80}")
    _registered[model_type] = _checked(family, "register's family")


def register_from(path: Path) -> None:
    """Run a user's Python file as a module. Its own errors keep their traceback."""
    before = dict(_registered)
    run_as_module(path, f"einloom_family_{len(_registered)}")
    if _registered == before:
        raise ArgumentError(f"{path} registers no family; end it with el.families.register(model_type, TheClass)")


def registered_family(model_type: str) -> type[Family] | None:
    return _registered.get(model_type)


def installed_family(model_type: str) -> type[Family] | None:
    from importlib.metadata import entry_points  # slow to import, and most models are built in

    for entry in entry_points(group=ENTRY_POINTS, name=model_type):
        what = f"the installed family {entry.name} ({entry.value})"
        try:
            found = entry.load()
        except (ImportError, AttributeError) as error:
            raise CheckpointError(f"cannot import {what}: {error}") from error
        return _checked(found, what)
    return None


def _checked(family: object, what: str) -> type[Family]:
    if not (inspect.isclass(family) and issubclass(family, DecoderFamily | EncoderFamily | ImageFamily)):
        raise ArgumentError(
            f"{what} must be a subclass of DecoderFamily, EncoderFamily or ImageFamily, not {family!r:.80}"
        )
    if missing := sorted(family.__abstractmethods__):
        raise ArgumentError(f"{what}, {family.__name__}, must define {' and '.join(missing)}")
    return cast(type[Family], family)
