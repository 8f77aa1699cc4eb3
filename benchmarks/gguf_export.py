"""A Hugging Face checkpoint as the GGUF file that llama.cpp's converter would write, made without einloom."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file

Kind = gguf.GGMLQuantizationType


def export(
    folder: Path,
    path: Path,
    kind: str = "F32",
    pre: str = "smollm",
    finish: Callable[[gguf.GGUFWriter], object] = lambda writer: None,
) -> Path:
    """`kind` is the type of every matrix, and `pre` names the pre-tokenizer. `finish` may add or replace entries."""
    config = json.loads((folder / "config.json").read_text())
    family, heads, kv_heads = config["model_type"], config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if dim := config.get("head_dim"):
        writer.add_key_length(dim)
        writer.add_value_length(dim)
    _add_vocabulary(writer, folder, config, pre)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        values = weight.astype(np.float32)
        if family == "llama" and (count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2])):
            values = np.stack(np.split(values.reshape(count, len(values) // count, -1), 2, 1), 2).reshape(values.shape)
        stored_as = Kind[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored_as), None, stored_as)
    finish(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def requantise(source: Path, path: Path, kind: str, again: bool = False) -> Path:
    """With llama.cpp's own quantiser, which gives the embedding and the head a wider type than `kind`."""
    import ctypes

    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, "LLAMA_FTYPE_ALL_F32" if kind == "F32" else f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.allow_requantize = again
    llama_cpp._logger.set_verbose(False)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantise {source} as {kind}")
    return path


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict, pre: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model, special = tokenizer["model"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    if model.get("byte_fallback"):
        types = [gguf.TokenType.BYTE if token.startswith("<0x") else type_ for token, type_ in zip(tokens, types)]
        ranks = {"".join(pair): rank for rank, pair in enumerate(model["merges"])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(ranks))) for token in tokens])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]])
    padding = range(len(tokens), config["vocab_size"])
    writer.add_token_list([*tokens, *(f"[PAD{number}]" for number in padding)])
    writer.add_token_types([*types, *[gguf.TokenType.UNUSED] * len(padding)])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    if template := json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template"):
        writer.add_chat_template(template)
