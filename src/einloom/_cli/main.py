"""The entry point: how a command starts, and how its failures end."""

from __future__ import annotations

import io
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from einloom import _launcher
from einloom._cli.commands import CommandsByName
from einloom._cli.options import debug_option, debugging
from einloom._errors import Error
from einloom._terminal.text import harmless, note

_FAILED = 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_TYPED = "einloom.typed"
_EXAMPLES = """\b
For example:
  einloom chat HuggingFaceTB/SmolLM2-135M-Instruct
  einloom generate model.gguf "What is a loom?"
  einloom serve owner/name:Q4_K_M
"""


@contextmanager
def _advising(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        from einloom._cli.advice import with_advice

        raise with_advice(error, ctx.meta[_TYPED]) from None


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta.setdefault(_TYPED, tuple(args))
        with _advising(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _advising(ctx):
                return super().invoke(ctx)
        except BrokenPipeError:
            _discard_output()
            _launcher.end_job("", _PIPE_CLOSED)
        except KeyboardInterrupt:
            _launcher.end_job(traceback.format_exc().rstrip() if debugging(ctx) else "", _INTERRUPTED)
        except (Error, OSError) as error:
            if isinstance(error, OSError):
                _discard_output()
            cause = traceback.format_exc().rstrip() if debugging(ctx) else f"einloom: {error}"
            _launcher.end_job(harmless(cause), _FAILED)


@click.group(
    cls=_Commands, commands=CommandsByName(), epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="einloom", message="einloom %(version)s")
@debug_option
def einloom() -> None:
    """Run, serve and fine-tune transformers, from GGUF files and Hugging Face checkpoints."""


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, whatever the locale can encode.
        sys.stdout.reconfigure(errors="replace")
    if _launcher.rank():
        _discard_output()
    warnings.showwarning = lambda message, *_, **__: note(f"einloom: warning: {message}")
    einloom.main(prog_name="einloom")


def _discard_output() -> None:
    """After a failure too: Python flushes stdout once more at exit, which would fail again, and loudly."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
