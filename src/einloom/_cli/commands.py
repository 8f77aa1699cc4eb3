"""The list of commands. Each is imported when it is asked for, so that the others do not delay its start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from importlib import import_module

import click

_NAMES = (
    *("generate", "chat", "serve", "embed", "rerank", "classify"),
    *("finetune", "eval", "merge", "convert"),
    *("plan", "inspect", "info", "cache", "selftest"),
)


class CommandsByName(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        if name not in _NAMES:
            raise KeyError(name)
        module = "evaluate" if name == "eval" else name  # which is also the name of its function
        command: click.Command = getattr(import_module(f"einloom._cli.{module}"), module)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)
