"""A reader who has met a type's name should not meet it again with another meaning."""

import ast
from collections import defaultdict
from pathlib import Path

import einloom

SOURCE = Path(einloom.__file__).parent


def type_names(path):
    """The classes and aliases that a module defines."""
    for statement in ast.parse(path.read_text(encoding="utf-8")).body:
        match statement:
            case ast.ClassDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                bare = name.lstrip("_")
                if bare[:1].isupper() and not bare.isupper():
                    yield name


def test_a_type_that_modules_share_has_its_name_to_itself():
    homes, shared = defaultdict(list), set()
    for path in SOURCE.rglob("*.py"):
        for name in type_names(path):
            homes[name.lstrip("_")].append(str(path.relative_to(SOURCE)))
            if not name.startswith("_"):
                shared.add(name)
    assert {"Tensor", "Checkpoint", "Shape"} <= shared
    assert {name: homes[name] for name in shared if len(homes[name]) > 1} == {}
