"""`einloom plan`."""

from __future__ import annotations

import json
import re
from itertools import groupby
from typing import TYPE_CHECKING

import click

from einloom._cli.options import debug_option, family_option, quantize_option, revision_option
from einloom._terminal.text import aligned

if TYPE_CHECKING:
    from einloom.parallel._plan import ModelPlan


@click.command()
@click.argument("model")
@click.option("--shards", type=int, required=True, metavar="N", help="Parts to split the model into.")
@click.option("--context", type=click.IntRange(min=1), metavar="N", help="Tokens in the KV cache.  [default: all]")
@click.option("--json", "as_json", is_flag=True, help="Print every layer, as JSON.")
@quantize_option
@revision_option
@family_option
@debug_option
def plan(
    model: str, shards: int, context: int | None, as_json: bool, quantize: str | None, revision: str | None
) -> None:
    """Show how a model is split, and each shard's memory.

    MODEL is a Hugging Face id, a folder or a GGUF file. No weights are read, but a GGUF file is downloaded whole.
    """
    from einloom.parallel import Plan

    found = Plan.for_model(model, shards, quantize, revision=revision)
    click.echo((_json if as_json else _tables)(found, context or found.context_length))


def _json(plan: ModelPlan, context: int) -> str:
    layers = [vars(entry) | dict(zip(("axis", "sizes"), plan.parts[name])) for name, entry in plan.items()]
    memory = [
        {"shard": shard, "weight_bytes": weights, "kv_cache_bytes": cache}
        for shard, (weights, cache) in enumerate(zip(plan.weights, plan.cache_bytes(context)))
    ]
    facts = {"shards": plan.shards, "dtype": plan.dtype, "context": context, "layers": layers, "memory": memory}
    return json.dumps(facts, indent=2)


def _tables(plan: ModelPlan, context: int) -> str:
    layers = [("layer", "mode", "axis", "extent in each shard")]
    for name, entry in plan.items():
        axis, sizes = plan.parts[name]
        runs = [(size, len(list(run))) for size, run in groupby(sizes)]
        extents = ", ".join(f"{count} × {size}" if count > 1 else str(size) for size, count in runs)
        layers.append((re.sub(r"\.\d+\.", ".N.", name), entry.mode, axis, extents))
    memory = [("shard", f"weights ({plan.dtype})", f"KV cache ({context:,} tokens)")]
    for shard, (weights, cache) in enumerate(zip(plan.weights, plan.cache_bytes(context))):
        memory.append((str(shard), f"{weights / 1e6:,.1f} MB", f"{cache / 1e6:,.1f} MB"))
    return f"{aligned(list(dict.fromkeys(layers)))}\n\n{aligned(memory)}"
