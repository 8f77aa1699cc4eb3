"""`einloom finetune`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from einloom._cli.data_options import data_options
from einloom._cli.options import (
    ModelLoader,
    chat_template_option,
    context_option,
    debug_option,
    replicated_model_options,
)

_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path)


@click.command()
@data_options
@click.option("--preview", is_flag=True, help="Show the first examples and what is learnt of them, and stop.")
@click.option("--out", type=_PATH, metavar="DIR", help="Where the result, log and checkpoint go.  [required]")
@click.option("--resume", is_flag=True, help="Go on with the run in --out, with the options that it had.")
@click.option("--method", metavar="sft|dpo|grpo", help="Learn from examples, preferences or rewards.  [default: sft]")
@click.option("--beta", type=float, metavar="X", help="The pull to the first model.  [default: dpo 0.1, grpo 0]")
@click.option("--reward", metavar="FILE.py:FUNCTION", help="For grpo: gives a number for a completion and its record.")
@click.option("--group", type=int, metavar="N", help="For grpo: answers to each prompt.  [default: 8]")
@click.option("--max-tokens", type=int, metavar="N", help="For grpo: most tokens in an answer.  [default: 64]")
@click.option("--temperature", type=float, metavar="T", help="For grpo: of the answers.  [default: 1]")
@click.option("--full", is_flag=True, default=None, help="Train every weight instead of a LoRA adapter.")
@click.option("--lora-rank", type=click.IntRange(1, 4096), metavar="R", help="The adapter's rank.  [default: 8]")
@click.option("--lora-alpha", type=float, metavar="A", help="Updates are scaled by A / R.  [default: 2R]")
@click.option(
    "--lora-targets",
    multiple=True,
    callback=lambda _, __, given: given if any(text.strip(", ") for text in given) else None,
    metavar="NAMES",
    help="Layers to adapt, such as q_proj,v_proj.  [default: all-linear]",
)
@click.option("--lora-dropout", type=float, metavar="P", help="Drop this share of its inputs.  [default: 0]")
@click.option("--steps", type=_COUNT, metavar="N", help="Updates to make.")
@click.option("--epochs", type=_COUNT, metavar="N", help="Passes over the data.  [default: 1]")
@click.option("--lr", type=float, metavar="X", help="Peak learning rate.  [default: 2e-4, with --full 2e-5]")
@click.option("--schedule", metavar="cosine|linear|constant", help="Of the rate after warming up.  [default: cosine]")
@click.option("--warmup", type=float, metavar="X", help="A number of steps, or a share of them.  [default: 0.05]")
@click.option("--weight-decay", type=float, metavar="X", help="Of matrices, as in AdamW.  [default: 0]")
@click.option("--batch-size", type=click.IntRange(1, 4096), metavar="N", help="Examples at once.  [default: 4]")
@click.option("--grad-accum", type=_COUNT, metavar="N", help="Batches in each update.  [default: 1]")
@click.option("--recompute", is_flag=True, default=None, help="Compute activations twice, for less memory.")
@click.option("--eval-data", type=_PATH, metavar="PATH", help="Held-out data, scored at each checkpoint.")
@click.option("--eval-split", type=float, metavar="SHARE", help="Hold out this share of --data instead, such as 0.1.")
@click.option("--keep-best", is_flag=True, default=None, help="Give the checkpoint that did best on held-out data.")
@click.option("--save-every", type=_COUNT, metavar="N", help="Steps between checkpoints.  [default: 100]")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="For all that is random.  [default: 0]")
@replicated_model_options
@context_option
@chat_template_option
@debug_option
def finetune(load_model: ModelLoader, data: Path, out: Path | None, **options: Any) -> None:
    """Train a LoRA adapter, or with --full all weights.

    MODEL is a Hugging Face id, a folder or a GGUF file. The data is JSON, CSV, TSV, Parquet or plain text. A language
    model learns from "messages", "prompt" and "completion", "text", ShareGPT or Alpaca records; with dpo from "prompt",
    "chosen" and "rejected"; with grpo from "prompt". An encoder learns from "text" and "label", or "anchor" and
    "positive". Ctrl-C saves and stops.
    """
    from einloom._training.arguments import LOADING_OPTIONS
    from einloom._training.finetune import finetune as train

    if out is None and not options["preview"]:
        raise click.MissingParameter(param_hint="'--out'", param_type="option")
    train(load_model.source, data, out, **{name: getattr(load_model, name) for name in LOADING_OPTIONS}, **options)
