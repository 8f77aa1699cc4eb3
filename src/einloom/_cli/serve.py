"""`einloom serve`."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from einloom._cli.options import ModelLoader, debug_option, engine_options, running_options, sampling_options
from einloom._errors import ArgumentError, warn
from einloom._terminal.text import note

if TYPE_CHECKING:
    from einloom.models._language_model import LanguageModel
    from einloom.models._model import Model

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_KEY = re.compile(r"[!-~]+")
_WITHOUT_ENGINE_OPTIONS: dict[str, Any] = {
    "speculate": True,
    "cache_size": None,
    "context": None,
    "chat_template": None,
}


def _adapters(_: click.Context, __: click.Parameter, given: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [pair.partition("=")[::2] for pair in given]
    for text, pair in zip(given, pairs):
        if not all(pair):
            raise click.BadParameter(f"{text!r} is not NAME=DIR, as in tides=./adapter")
    return pairs


def _origins(_: click.Context, __: click.Parameter, given: Sequence[str]) -> list[str]:
    """As a browser writes them."""
    origins = [origin.lower().rstrip("/") for origin in given]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise click.BadParameter(f"{origin!r} is not an origin, such as http://localhost:3000, or * for any")
    return origins


def _key(_: click.Context, __: click.Parameter, key: str | None) -> str | None:
    if key is None and "EINLOOM_API_KEY" in os.environ:
        warn("EINLOOM_API_KEY is empty, so no key is needed")
    if key is not None and not _KEY.fullmatch(key):
        raise click.BadParameter("it must be printable ASCII without spaces, and not empty, to fit in a header")
    return key


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--alias", "aliases", multiple=True, metavar="NAME", help="What requests call each MODEL, in order.")
@click.option("--lora", "adapters", multiple=True, callback=_adapters, metavar="NAME=DIR", help="Serve an adapter too.")
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="0 is any.  [default: 8000]")
@click.option("--api-key", envvar="EINLOOM_API_KEY", callback=_key, metavar="KEY", help="Or set EINLOOM_API_KEY.")
@click.option("--cors", multiple=True, callback=_origins, metavar="ORIGIN", help="Let that site's pages call.")
@click.option(
    "--queue", type=click.IntRange(min=1), default=256, show_default=True, metavar="N", help="Most requests in hand."
)
@click.option(
    "--grace",
    type=click.IntRange(min=0),
    default=25,
    show_default=True,
    metavar="SECONDS",
    help="For running answers to finish after SIGTERM.",
)
@running_options
@engine_options
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="Longest answer, unless a request says.")
@sampling_options
@debug_option
def serve(
    models: Sequence[str],
    aliases: Sequence[str],
    adapters: Sequence[tuple[str, str]],
    host: str,
    port: int,
    api_key: str | None,
    cors: Sequence[str],
    queue: int,
    grace: int,
    loader_of: Callable[[str], ModelLoader],
    max_tokens: int | None,
    sampling: dict[str, Any],
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page.

    Each MODEL is a Hugging Face id, a folder or a GGUF file. The sampling options are for requests that omit them.
    """
    from einloom._distributed.job import job
    from einloom._engine.options import Options
    from einloom._server import listening, sockets
    from einloom._server.catalogue import Catalogue
    from einloom._server.guard import AccessRules

    defaults = sampling if max_tokens is None else sampling | {"max_tokens": max_tokens}
    Options(**defaults)  # which checks them
    names, processes = _names(models, aliases, [name for name, _ in adapters]), job()
    with ExitStack() as stack:
        bound = stack.enter_context(sockets.bind(host, port)) if processes.leads else None
        if bound and api_key is None and not sockets.is_loopback(bound):
            warn(f"anyone who can reach {host} can use these models, since there is no key; give one with --api-key")
        loaded = _load([loader_of(source) for source in models])
        loaded += [_base_of(folder, loaded).with_adapter(folder) for _, folder in adapters]
        catalogue = Catalogue(list(zip(names, loaded)), defaults)
        catalogue.try_out()
        if bound is None:
            return listening.follow(catalogue, processes)
        rules = AccessRules(host, sockets.is_loopback(bound), api_key, cors)
        server = listening.HttpServer(catalogue, processes, rules, queue, grace)
        server.serve_until_signalled(bound, lambda: note(f"Serving {', '.join(names)} at {sockets.url_of(bound)}"))


def _names(sources: Sequence[str], aliases: Sequence[str], of_adapters: Sequence[str]) -> list[str]:
    if len(aliases) > len(sources):
        raise ArgumentError(f"there are {len(aliases)} aliases, but each of the {len(sources)} models takes only one")
    if not all(aliases):
        raise ArgumentError("an alias cannot be empty")
    names = [*aliases, *sources[len(aliases) :], *of_adapters]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ArgumentError(f"{count} models would be called {name}; give each a name of its own, with --alias")
    return names


def _load(loaders: Sequence[ModelLoader]) -> list[Model[Any]]:
    """Among several models, the engine's options are for the language models."""
    from einloom.models._load import is_language_model

    if len(loaders) > 1 and (loaders[0].adapter or loaders[0].revision):
        raise ArgumentError("--adapter and --revision are for a single model; give adapters with --lora NAME=DIR")
    loaded: list[Model[Any]] = []
    for loader in loaders:
        plain = replace(loader, **_WITHOUT_ENGINE_OPTIONS)
        is_left_plain = len(loaders) > 1 and plain != loader and not is_language_model(loader.source)
        loaded.append((plain if is_left_plain else loader).any_model())
    return loaded


def _base_of(folder: str, loaded: Sequence[Model[Any]]) -> LanguageModel:
    """The model that the adapter names, or else the first language model."""
    from einloom._formats.peft import open_adapter
    from einloom.models._language_model import LanguageModel

    candidates = [model for model in loaded if isinstance(model, LanguageModel)]
    if not candidates:
        raise ArgumentError("--lora is for a language model, and there is none; an encoder takes --adapter")
    base = open_adapter(folder).settings.values.get("base_model_name_or_path")
    named = [model for model in candidates if model._checkpoint.source == base]
    if not named and len(candidates) > 1:
        warn(f"{folder} names none of these models as its base, so it adapts {candidates[0]._checkpoint.source}")
    return (named or candidates)[0]
