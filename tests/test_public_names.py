"""Programs depend on what public_names.txt lists. It only grows: a function that gains parameters gains a line.

`python -m tests.test_public_names` adds today's new lines.
"""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import click

import einloom as el
from einloom._cli.main import einloom
from einloom._engine.answer import Completion
from einloom._text.tokenizer import Tokenizer
from einloom.models._image_classifier import ImageClassifier
from einloom.models._language_model import LanguageModel
from einloom.models._text_encoder import TextEncoder
from tests.support.models import tiny_folder

PINNED = Path(__file__).with_name("public_names.txt")


def returned():
    """What users get from a call, and never import."""
    program = el.trace(el.exp, el.spec("float32", (2,)))
    layer, operations = el.parallel.column_parallel(el.ones((2, 2)), None, shards=2), []
    linear = el.linearize(program, wrt=(0,), rewrite=operations.append)
    return {
        "spec()": program.inputs[0],
        "Executable.bind()": el.compile(program).bind(el.ones(2)),
        "linearize()": linear,
        "rewrite's operation": operations[0],
        "custom_op()": el.custom_op("test.pinned", version=1, impl=abs, result=lambda x: x),
        "stats()": el.stats(),
        "memory_stats()": el.memory_stats("cpu"),
        "optimizer": el.optim.sgd(0.1),
        "parallel layer": layer,
        "its shard": layer.shards[0],
        "Plan.get()": el.parallel.Plan(2).add("a", "row").get("a"),
        "Plan.for_model()": el.parallel.Plan.for_model(tiny_folder(), 2),
        "language model": LanguageModel,
        "generate()": Completion,
        "tokenizer": Tokenizer,
        "text encoder": TextEncoder,
        "image model": ImageClassifier,
    }


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(label, owner):
    kind = owner if inspect.isclass(owner) else type(owner)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("einloom")]
    names = {name for base in ours for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    names |= set(getattr(owner, "__dict__", ())) if owner is not kind else set()
    for name in sorted(names):
        member = getattr(kind, name, None)
        is_operator = name.endswith("__") and inspect.isfunction(member) and name != "__init__"
        if not name.startswith("_") or name == "__call__" or (is_operator and kind is el.Tensor):
            yield f"{label}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def exports(label, module):
    assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)
    for name in sorted(module.__all__):
        value, dotted = getattr(module, name), f"{label}.{name}"
        if inspect.ismodule(value):
            yield from exports(dotted, value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{dotted}: {', '.join(base.__name__ for base in value.__bases__)}"
        elif inspect.isclass(value):
            is_only_given = value in (el.Tensor, el.Program, el.Executable, el.families.Module)
            yield dotted + ("" if is_only_given else signature(value))
            yield from members(dotted, value)
        else:
            yield dotted + (signature(value) if callable(value) else "")


def commands():
    for name, command in sorted(einloom.commands.items()):
        yield " ".join(["einloom", name, *(p.name.upper() for p in command.params if isinstance(p, click.Argument))])
        options = [p for p in command.params if isinstance(p, click.Option)]
        yield from sorted(
            f"einloom {name} {flag}" for option in options for flag in option.opts + option.secondary_opts
        )


def public_names():
    return [*exports("el", el), *(line for item in returned().items() for line in members(*item)), *commands()]


def still_holds(pinned, today):
    """It is one of today's lines, or the start of one whose further parameters have defaults."""
    start = pinned.removesuffix(")") + ("" if pinned.endswith("()") else ", ")
    added = [line.removeprefix(start).split(", ") for line in today if pinned.endswith(")") and line.startswith(start)]
    return pinned in today or any(all("=" in part or part == "*" for part in parts) for parts in added)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    today, pinned = public_names(), PINNED.read_text(encoding="utf-8").splitlines()
    assert [line for line in today if line not in pinned] == []
    assert [line for line in pinned if not still_holds(line, today)] == []


def test_only_parameters_with_defaults_may_be_appended():
    assert still_holds("f(x)", ["f(x, *, y=1)"]) and still_holds("f()", ["f(y=1)"])
    assert not any(still_holds("f(x=1)", [line]) for line in ("f(x=1, *, y)", "f(x=10)", "f(y=0, x=1)", "g(x=1)"))


def test_importing_loads_nothing_large():
    script = "import sys, einloom; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "einloom" in loaded and not {"numpy", "llvmlite", "tokenizers", "jinja2", "click", "einloom.models"} & set(
        loaded
    )


if __name__ == "__main__":
    lines = dict.fromkeys([*PINNED.read_text(encoding="utf-8").splitlines(), *public_names()])
    PINNED.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
