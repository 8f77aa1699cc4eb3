"""Options that several commands share. Each group reaches its command as one argument."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from einloom._backends.compiling_progress import displaying
from einloom._collector import collector_paused
from einloom._formats.text_file import read_text
from einloom._launcher import world_size
from einloom._records import record
from einloom._terminal.progress import compiling_bar

if TYPE_CHECKING:
    from einloom.models._image_classifier import ImageClassifier
    from einloom.models._language_model import LanguageModel
    from einloom.models._load import AnyModel
    from einloom.models._text_encoder import TextEncoder

Command = Callable[..., None]

_DEBUG = "einloom.debug"
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?")


def _remember_debug(ctx: click.Context, _: click.Parameter, given: bool) -> None:
    if given:
        ctx.meta[_DEBUG] = True


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_remember_debug, help="Show the traceback of an error."
)
quantize_option = click.option(
    "--quantize",
    type=str.lower,  # files and llama.cpp spell them in capitals
    metavar="FORMAT",
    help="Quantise the weights to q8_0, q4_0, q4_k_m, q5_k_m or q6_k.",
)
revision_option = click.option("--revision", metavar="REV", help="The branch, tag or commit of a model on the hub.")


def _run_family_files(_: click.Context, __: click.Parameter, paths: tuple[Path, ...]) -> None:
    if paths:
        from einloom.families._registered import register_from

        for path in paths:
            register_from(path)


family_option = click.option(
    "--family",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    expose_value=False,
    callback=_run_family_files,
    metavar="FILE.py",
    help="Run this file first, to register a family of your own.",
)


def _template_text(_: click.Context, __: click.Parameter, path: Path | None) -> str | None:
    return None if path is None else read_text(path.expanduser())


def _bytes(_: click.Context, __: click.Parameter, size: str | None) -> int | None:
    if size is None:
        return None
    if not (found := _SIZE.fullmatch(size.strip().upper())):
        raise click.BadParameter(f"{size!r} is not a number of bytes, such as 500MB or 2GiB")
    number, prefix, is_binary = found.groups()
    power = " KMGT".index(prefix or " ")
    return round(float(number) * float(1024 if is_binary else 1000) ** power)


def _drafts(_: click.Context, __: click.Parameter, source: str | None) -> bool | str:
    return True if source is None else False if source.lower() == "off" else source


chat_template_option = click.option(
    "--chat-template",
    type=click.Path(path_type=Path),
    callback=_template_text,
    metavar="FILE",
    help="A Jinja template, in place of the model's.",
)
context_option = click.option(
    "--context", type=click.IntRange(min=1), metavar="N", help="Most tokens in a text.  [default: the model's]"
)


def engine_options(command: Command) -> Command:
    """For a command that generates. They go to the `load_model` of `model_options`."""
    return decorate(
        command,
        context_option,
        click.option("--cache-size", callback=_bytes, metavar="BYTES", help="Of the KV cache, such as 2GB."),
        click.option(
            "--draft",
            "speculate",
            callback=_drafts,
            metavar="MODEL|off",
            help="A smaller model that drafts tokens.  [default: drafts from the text so far]",
        ),
        chat_template_option,
    )


def debugging(ctx: click.Context) -> bool:
    """Whether --debug was given, before or after the command's name."""
    return _DEBUG in ctx.meta


@record
class ModelLoader:
    source: str
    adapter: str | None
    quantize: str | None
    precision: str
    device: str
    shards: int
    revision: str | None
    speculate: bool | str = True
    cache_size: int | None = None
    context: int | None = None
    chat_template: str | None = None

    def language_model(self) -> LanguageModel:
        return self._able_to("generate")

    def text_encoder(self) -> TextEncoder:
        return self._able_to("embed")

    def reranker(self) -> TextEncoder:
        return self._able_to("rerank")

    def classifier(self) -> ImageClassifier | TextEncoder:
        return self._able_to("classify")

    def any_model(self) -> AnyModel:
        with collector_paused():
            from einloom.models import load

        return load(**vars(self))

    def _able_to(self, task: str) -> AnyModel:
        model = self.any_model()
        getattr(model, task)  # another kind of model raises an error that says what it can do
        return model


def model_options(command: Command, has_replicas: bool = False) -> Command:
    """Add MODEL and the options that say how to run it. The command gets `load_model`, to call when it is ready."""

    @functools.wraps(command)
    def with_loader(model: str, loader_of: Callable[[str], ModelLoader], **arguments: Any) -> None:
        command(load_model=loader_of(model), **arguments)

    return decorate(with_loader, click.argument("model"), lambda inner: running_options(inner, has_replicas))


def replicated_model_options(command: Command) -> Command:
    """`model_options` for a command whose work is shared by several copies of the model, if there are more ranks."""
    return model_options(command, has_replicas=True)


def running_options(command: Command, has_replicas: bool = False) -> Command:
    """Add the options that say how to run a model. The command gets `loader_of`, which takes a source."""

    @functools.wraps(command)
    def with_loaders(threads: int | None, **arguments: Any) -> None:
        settings = {field.name: arguments.pop(field.name) for field in fields(ModelLoader) if field.name in arguments}
        if threads is not None:
            from einloom._backends.cpu.device import CPU

            click.get_current_context().with_resource(CPU.using_threads(threads))
        if world_size() > 1 and not has_replicas:
            from einloom._distributed.job import require_one_replica

            require_one_replica(settings["shards"])
        with displaying(compiling_bar):
            command(loader_of=functools.partial(ModelLoader, **settings), **arguments)

    under_mpi = "the ranks of each replica" if has_replicas else "the ranks"
    return decorate(
        with_loaders,
        click.option(
            "--threads", type=click.IntRange(min=1), metavar="N", help="Worker threads; by default all cores."
        ),
        click.option("--adapter", metavar="DIR", help="A LoRA adapter in PEFT's format."),
        quantize_option,
        click.option("--precision", default="float32", metavar="DTYPE", help="Multiply in float32 or bfloat16."),
        click.option("--device", default="cpu", metavar="NAME", help="Where to run: cpu, cuda, cuda:N or mlx."),
        click.option(
            "--shards", default=1, metavar="N", help=f"Parts to split the model into; under mpiexec, {under_mpi}."
        ),
        revision_option,
        family_option,
    )


_SAMPLING_FLAGS = {
    "temperature": (float, "T", "Sample at T; 0 takes the likeliest token."),
    "top_k": (int, "K", "Sample among the K likeliest tokens."),
    "top_p": (float, "P", "Sample among the likeliest that add up to P."),
    "min_p": (float, "P", "Sample among those at least P times as likely as the likeliest."),
    "repetition_penalty": (float, "X", "Above 1, discourage the tokens of the prompt and the answer."),
    "presence_penalty": (float, "X", "Taken off the logit of each token that the answer has."),
    "frequency_penalty": (float, "X", "The same, for each time that it has it."),
    "seed": (int, "N", "Make sampling repeatable."),
}


def sampling_options(command: Command) -> Command:
    """Add the options that say how to choose a token. The command gets those that were given, as `sampling`."""

    @functools.wraps(command)
    def with_sampling(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in _SAMPLING_FLAGS}
        command(sampling={name: value for name, value in values.items() if value is not None}, **arguments)

    flags = [
        click.option("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=text)
        for name, (kind, metavar, text) in _SAMPLING_FLAGS.items()
    ]
    return decorate(with_sampling, *flags)


def decorate(command: Command, *decorators: Callable[[Command], Command]) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
