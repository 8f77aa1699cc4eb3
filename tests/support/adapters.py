"""Adapters for the tiny Llama, written without einloom or PEFT."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.tokenizers import byte_level

PREFIX = "base_model.model."
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RELEASED = Path(__file__).parents[1] / "models" / "fixtures"  # adapters from the first release, by family


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, shape).astype(np.float32)


def write_files(folder, files):
    """Each is a string, or a value for JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def write_lora(folder, files=None, tensors=None, **options):
    """It updates each q_proj. `tensors` are further ones, by their names in the base model."""
    stored = dict(tensors or {})
    for block in range(2):
        stored[f"model.layers.{block}.self_attn.q_proj.lora_A.weight"] = noise(2, 64, seed=block)
        stored[f"model.layers.{block}.self_attn.q_proj.lora_B.weight"] = noise(64, 2, seed=block)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"], **options}
    write_files(folder, {"adapter_config.json": config, **(files or {})})
    save_file({PREFIX + name: tensor for name, tensor in stored.items()}, folder / "adapter_model.safetensors")
    return folder


def tokenizer_with(token, number):
    """The text of a tokenizer.json in which `token` has this id."""
    tokenizer = byte_level()
    tokenizer.add_special_tokens([*(f"<spare {n}>" for n in range(tokenizer.get_vocab_size(), number)), token])
    return tokenizer.to_str()


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
