"""Running a Python file that the user names, such as a family's or a reward's."""

from __future__ import annotations

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_as_module(path: Path, name: str) -> ModuleType:
    """Whatever its suffix. Unlike `runpy`'s, the module stays in `sys.modules`, where pickle and typing look for it."""
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = loader.path
    loader.exec_module(module)
    return module
