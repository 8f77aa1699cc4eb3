"""Checks of a tiny Llama with random weights, decoded by the engine, against its eager logits on the host."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import einloom as el
from einloom import nn
from einloom._formats import file_names
from einloom._formats.deferred import deferred
from einloom._formats.safetensors import write_tensor_file
from einloom._selftest.checking import Compared, MachineCheck, normal
from einloom._storage.dtypes import Array

_VOCAB, _EMBED, _MLP, _LAYERS, _DIM = 96, 128, 160, 2, 64
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _VOCAB,
    "hidden_size": _EMBED,
    "intermediate_size": _MLP,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _EMBED // _DIM,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
_NEW_TOKENS = 8  # enough for a GPU to record a step and replay it, and to go on to another page


def decoding_checks() -> Iterator[MachineCheck]:
    yield MachineCheck("decoding one prompt", partial(_decode, [28]))
    yield MachineCheck("decoding a batch", partial(_decode, [12, 3, 45]))


def _decode(lengths: Sequence[int], device: str, rng: np.random.Generator) -> list[Compared]:
    # Windows cannot delete weights that are still mapped.
    with TemporaryDirectory(prefix="einloom-", ignore_cleanup_errors=True) as folder:
        _write_checkpoint(Path(folder), rng)
        reference: Any = el.models.load(folder)
        model: Any = el.models.load(folder, device=device, speculate=False)
        prompts = [rng.integers(_VOCAB, size=length).tolist() for length in lengths]
        pairs = []
        # Without logprobs a device may choose the tokens itself.
        for logprobs in (None, 0):
            answers = model.generate(prompts, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=logprobs)
            for prompt, answer in zip(prompts, answers, strict=True):
                wanted = _eager_logprobs(reference, prompt, answer.tokens)
                of_chosen = wanted[np.arange(len(wanted)), answer.tokens]
                pairs.append(Compared(np.array(len(answer.tokens)), np.array(_NEW_TOKENS)))
                # A token is right if it is as likely as the best, so a near tie may go either way.
                pairs.append(Compared(of_chosen, wanted.max(axis=1)))
                if logprobs is not None:
                    pairs.append(Compared(answer.logprobs, of_chosen))
        return pairs


def _eager_logprobs(model: Any, prompt: list[int], tokens: list[int]) -> Array:
    """A row for each of the `tokens`."""
    logits = model.apply(model.params, np.array([prompt + tokens[:-1]]))
    return nn.log_softmax(logits, "vocab").numpy()[0, len(prompt) - 1 :]


def _write_checkpoint(folder: Path, rng: np.random.Generator) -> None:
    of_layer = {
        "self_attn.q_proj": (_EMBED, _EMBED),
        "self_attn.k_proj": (_DIM, _EMBED),
        "self_attn.v_proj": (_DIM, _EMBED),
        "self_attn.o_proj": (_EMBED, _EMBED),
        "mlp.gate_proj": (_MLP, _EMBED),
        "mlp.up_proj": (_MLP, _EMBED),
        "mlp.down_proj": (_EMBED, _MLP),
        "input_layernorm": (_EMBED,),
        "post_attention_layernorm": (_EMBED,),
    }
    shapes = {"model.embed_tokens": (_VOCAB, _EMBED), "model.norm": (_EMBED,), "lm_head": (_VOCAB, _EMBED)}
    for layer in range(_LAYERS):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in of_layer.items()}
    weights = {}
    for name, shape in shapes.items():
        noise = normal(rng, *shape) * shape[-1] ** -0.5
        weights[f"{name}.weight"] = deferred(noise if len(shape) == 2 else 1 + noise)
    (folder / file_names.CONFIG).write_text(json.dumps(_CONFIG), encoding="utf-8")
    write_tensor_file(folder / file_names.WEIGHTS, weights, {})
