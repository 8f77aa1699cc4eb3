"""Tiny random encoders, classifiers and sentence-transformers pipelines, written by their own libraries."""

import copy
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import processors

from tests.support.checkpoints import VOCAB, write_json
from tests.support.families import CONTEXT, FAMILIES, torch, transformers
from tests.support.tokenizers import EOS, byte_level

PAD = 1  # "<s>", as MPNet insists on this id
_IDS = {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "pad_token_id": PAD}
_SIZES = _IDS | {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_NO_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
# The start of its classes' names, and its config.
ENCODERS = {
    "bert": ("Bert", _SIZES),
    "roberta": ("Roberta", _SIZES),
    "xlm-roberta": ("XLMRoberta", _SIZES | {"type_vocab_size": 1}),
    "distilbert": ("DistilBert", _IDS | {"dim": 128, "hidden_dim": 96, "n_layers": 2, "n_heads": 4}),
    "mpnet": ("MPNet", _SIZES),
    "modernbert": ("ModernBert", _SIZES | _NO_IDS | {"global_attn_every_n_layers": 2, "local_attention": 12}),
}
TEXTS = ["the loom.", "A Cab", "a b c d " * 5, " ü ", "weft " * 300, "the<s>e", "the </s>"]


def write_model(folder, family, ending="Model", **changes):
    """`family` is one of ENCODERS or a decoder, and `ending` that of the class, such as "ForMaskedLM"."""
    if family in ENCODERS:
        stem, config = ENCODERS[family]
    else:
        stem, config = FAMILIES[family][0].removesuffix("ForCausalLM").removesuffix("LMHeadModel"), FAMILIES[family][1]
    kind = getattr(transformers, stem + ending)
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(config | changes))).requires_grad_(False)
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.uniform_(0.5, 1.5) if is_scale else weight.normal_(0, 0.1)
    model.save_pretrained(folder)

    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<unk> $A </s>", pair="<unk> $A </s> $B:1 </s>:1", special_tokens=[("<unk>", 0), ("</s>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    settings = {"tokenizer_class": "TokenizersBackend", "pad_token": "<s>", "model_max_length": CONTEXT - 2}
    write_json(folder / "tokenizer_config.json", settings | {"model_input_names": names})
    return folder


def write_classifier(folder, family="bert", labels=1, **changes):
    return write_model(
        folder, family, "ForSequenceClassification", **{"pad_token_id": PAD, **changes}, num_labels=labels
    )


def write_modules(folder, *modules, encoder=None, **whole):
    """Each module is its kind and its config. `whole` goes into config_sentence_transformers.json."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    rng = np.random.default_rng(0)
    for number, (kind, config) in enumerate(modules, 1):
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        path = f"{number}_{kind}"
        listed.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.{package}.{kind}"}
        )
        (folder / path).mkdir(exist_ok=True)
        if kind != "Normalize":
            write_json(folder / path / "config.json", config)
        if kind == "Dense":
            shape = config["out_features"], config["in_features"]
            shapes = {"linear.weight": shape, "linear.bias": shape[:1] if config.get("bias", True) else None}
            shapes["residual.weight"] = shape if config.get("use_residual") and shape[0] != shape[1] else None
            weights = {name: rng.standard_normal(each, np.float32) / 10 for name, each in shapes.items() if each}
            save_file(weights, folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", whole)
    if encoder:
        write_json(folder / "sentence_bert_config.json", encoder)
    return folder


def pooling(mode, **more):
    return "Pooling", {"embedding_dimension": 128, "pooling_mode": mode, **more}


def dense(inputs, outputs, activation="torch.nn.modules.activation.Tanh", **more):
    return "Dense", {"in_features": inputs, "out_features": outputs, "activation_function": activation, **more}


NORMALIZE = "Normalize", None
PROMPTS = {"query": "Ask: ", "title": "the title is "}


def write_decoder_embedder(folder, ending="ForCausalLM", **changes):
    """In Qwen3-Embedding's form."""
    write_model(folder, "qwen3", ending, **{"tie_word_embeddings": True, **changes})
    (folder / "chat_template.jinja").write_text("Unused: {{ messages[0].content }}")
    return write_modules(folder, pooling("lasttoken"), NORMALIZE, prompts=PROMPTS)


def write_decoder_reranker(folder, false_token=11):
    """In Qwen3-Reranker's form."""
    write_model(folder, "qwen3", "ForCausalLM")
    template = "{% for m in messages %}<unk>{{ m.role[0] }}:{{ m.content }}{% endfor %}</s> the end?"
    (folder / "chat_template.jinja").write_text(template)
    logits = {"method": "forward", "method_output_name": "logits"}
    encoder = {
        "transformer_task": "text-generation",
        "modality_config": {"text": logits, "message": logits | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    score = "LogitScore", {"true_token_id": 7, "false_token_id": false_token}
    whole = {"model_type": "CrossEncoder", "prompts": PROMPTS, "default_prompt_name": "query"}
    return write_modules(folder, score, encoder=encoder, activation_fn="torch.nn.modules.linear.Identity", **whole)


def change_json(path, **changes):
    """A change to ... removes the key. Gives the file's folder."""
    values = json.loads(path.read_text()) | changes
    write_json(path, {key: value for key, value in values.items() if value is not ...})
    return path.parent
