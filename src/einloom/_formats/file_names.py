"""Which files make up a checkpoint, in a folder or in a hub repository."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from einloom._errors import CheckpointError
from einloom._formats.files import parse_json, parse_object, read_document
from einloom._formats.gguf_names import candidates

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
WORD_PIECES = "vocab.txt"
CHAT_TEMPLATE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
TOOL_TEMPLATE = f"{TEMPLATE_FOLDER}/tool_use.jinja"
PREPROCESSOR = "preprocessor_config.json"
MODULES = "modules.json"
POOLING = "1_Pooling/config.json"
SENTENCE_ENCODER = "sentence_bert_config.json"
SENTENCE_MODEL = "config_sentence_transformers.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# A classifier's labels, for which PEFT has no place. Beside a config.json, Transformers would look for a whole model.
ADAPTER_LABELS = "adapter_labels.json"

SENTENCE_DOCUMENTS = (MODULES, POOLING, SENTENCE_ENCODER, SENTENCE_MODEL)
# What is read besides the weights and the `called_for` files. Only the config is required.
DOCUMENTS = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
    TOKENIZER,
    PREPROCESSOR,
    *SENTENCE_DOCUMENTS,
)
# A key of TOKENIZER_CONFIG: TOKENIZER is final, although Transformers would rebuild it for the model's family.
KEEPS_GGUF_IDS = "keeps_gguf_ids"
# Other forms of a tokenizer, which only other libraries read.
VOCABULARIES = (
    "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json",
    "vocab.json", "merges.txt", WORD_PIECES,
)  # fmt: skip

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_WORD_PIECE_TYPES = ("bert", "distilbert", "mpnet")
# The folder of a sentence-transformers module that has files of its own.
MODULE_FOLDER = re.compile(r"\d+_(Dense|LogitScore)\w{0,40}", re.ASCII)
MOST_MODULES = 16


def called_for(folder: Path) -> list[str]:
    """The further documents that those in the folder make necessary. What is wrong with those is reported on use."""
    names = []
    listed, config = _json_in(folder / MODULES), _json_in(folder / CONFIG)
    for module in listed[:MOST_MODULES] if isinstance(listed, list) else ():
        match module:
            case {"path": str(path)} if found := MODULE_FOLDER.fullmatch(path):
                names += [f"{path}/{CONFIG}", f"{path}/{WEIGHTS}"] if found[1] == "Dense" else [f"{path}/{CONFIG}"]
    has_word_pieces = isinstance(config, dict) and config.get("model_type") in _WORD_PIECE_TYPES
    return [*names, WORD_PIECES] if has_word_pieces and not (folder / TOKENIZER).is_file() else names


def _json_in(path: Path) -> object:
    try:
        return parse_json(read_document(path), path)
    except CheckpointError:
        return None


def has_weights(names: Collection[str]) -> bool:
    return WEIGHTS in names or WEIGHTS_INDEX in names


def require_checkpoint(source: object, names: Collection[str]) -> None:
    """Say what is wrong if a folder or repository with these file names is not a checkpoint that can be read."""
    if has_weights(names) and CONFIG in names:
        return
    if not has_weights(names) and (models := candidates(names)):
        raise CheckpointError(f"{source} holds GGUF files, such as {models[0].first}; give the path of one")
    if CONFIG not in names and ADAPTER_CONFIG in names:
        raise CheckpointError(f"{source} has no {CONFIG}: it is an adapter, not a model; give its base model")
    if CONFIG not in names:
        raise CheckpointError(f"{source} has no {CONFIG}; give a Hugging Face checkpoint, with {CONFIG} and {WEIGHTS}")
    pickles = sorted(name for name in names if name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin")
    if pickles:
        raise CheckpointError(
            f"{source} has its weights only as a pickle ({pickles[0]}), which could run code and is never opened; "
            "if you trust it, load it in Transformers and call save_pretrained() to write safetensors"
        )
    raise CheckpointError(f"{source} has no weights: it needs {WEIGHTS} or {WEIGHTS_INDEX}")


def read_index(path: Path) -> dict[str, str]:
    """Map each tensor's name to the file that holds it, relative to the index's folder."""
    weight_map = parse_object(read_document(path), path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f'{path} needs a "weight_map" from tensor names to file names; fetch it again')
    for name in set(weight_map.values()):
        # Windows paths know both separators and drives, so this one test serves every system.
        parts = PureWindowsPath(name)
        if parts.anchor or ".." in parts.parts or "\0" in name:
            raise CheckpointError(f"{path} names {name!r}, which is outside the checkpoint's folder")
        if not name.endswith(".safetensors"):
            raise CheckpointError(f"{path} names {name!r}, which is not a .safetensors file")
    return weight_map
