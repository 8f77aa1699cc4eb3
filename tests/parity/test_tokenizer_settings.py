"""Ids, decoded text and named tokens against AutoTokenizer, where tokenizer_config.json and tokenizer.json differ."""

import json
import os
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text.tokenizer_files import read_special_tokens, read_tokenizer
from tests.text.tokenizer_kinds import KINDS, checkpoint_of

transformers = pytest.importorskip("transformers")

TEXTS = [
    "",
    " ",
    "the cat",
    "  The  CAT sat's 1234, isn't it ? it ' s  ",
    "<s>the</s> the<unk>a <s> a",
    "[CLS] a [MASK]a [mask] <mask> <pad>[PAD]",
    "Naïve cafe\u0301 ΟΔΟΣ İ ﬁ 你好!\n\n\tthe\x00\u200b🙂",
    "a <new> a<new>a <NEW> <other> <other>a  <third>  the hen then",
    "<|endoftext|> a<|padding|>▁<EOT> <bos>",
    "a" * 120,
]
CLASSES = {
    "byte_level": [
        ("gpt2", None),
        ("gpt_neox", None),
        ("qwen2", None),
        ("qwen3", None),
        ("llama", None),
        ("llama", "GPT2Tokenizer"),
        ("llama", "LlamaTokenizerFast"),
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "Qwen2TokenizerFast"),
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen2", "TokenizersBackend"),
        ("qwen3", "PreTrainedTokenizerFast"),
        ("gpt2", "GPTNeoXTokenizerFast"),
        ("gpt2", "BloomTokenizerFast"),
        ("gpt_neox", "NoSuchTokenizer"),
        ("bert", "RobertaTokenizer"),
    ],
    "sentence_piece": [
        ("llama", None),
        ("llama", "LlamaTokenizer"),
        ("llama", "LlamaTokenizerFast"),
        ("llama", "CodeLlamaTokenizer"),
        ("llama", "GemmaTokenizer"),
        ("gpt2", "LlamaTokenizer"),
    ],
    "word_piece": [
        ("bert", None),
        ("bert", "BertTokenizer"),
        ("bert", "DistilBertTokenizerFast"),
        ("bert", "ElectraTokenizer"),
        ("bert", "MPNetTokenizer"),
        ("bert", "PreTrainedTokenizerFast"),
        ("gpt2", "BertTokenizer"),
    ],
    "unigram": [("bert", "XLMRobertaTokenizer"), ("bert", "PreTrainedTokenizerFast")],
}
SWITCHES = [
    "legacy",
    "add_prefix_space",
    "add_bos_token",
    "add_eos_token",
    "split_special_tokens",
    "do_lower_case",
    "strip_accents",
    "tokenize_chinese_chars",
    "clean_up_tokenization_spaces",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
]
CONTENTS = ["<s>", "</s>", "<unk>", "<new>", "<other>", "<third>", "he", "[MASK]"]
TRIALS = int(os.environ.get("EINLOOM_TEST_TOKENIZERS", "12"))


def check_against_peer(checkpoint, texts=TEXTS):
    ours, peer = read_tokenizer(checkpoint), transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    assert read_special_tokens(checkpoint) == peer.special_tokens_map
    for text in texts:
        assert ours.encode(text, add_special_tokens=False) == peer.encode(text, add_special_tokens=False), text
        assert (ids := ours.encode(text)) == peer.encode(text), text
        for skips in (False, True):
            assert ours.decode(ids, skips) == peer.decode(ids, skips), text


def random_files(rng, kind):
    def some(choices, share):
        return [choice for choice in choices if rng.random() < share]

    def flagged(content, *more):
        flags = some(["lstrip", "rstrip", "single_word", "normalized", *more], 0.7)
        return {"content": content} | {flag: rng.random() < 0.4 for flag in flags}

    def token(**marks):
        content = rng.choice(CONTENTS)
        return content if rng.random() < 0.6 else flagged(content) | marks

    def roles(**marks):
        named = {role: token(**marks) for role in some(["bos_token", "eos_token", "pad_token", "own_token"], 0.35)}
        named |= dict.fromkeys(some(["pad_token", "mask_token"], 0.1))
        named |= {role: rng.choice(CONTENTS) for role in some(["cls_token", "sep_token"], 0.15)}
        named |= {key: some(CONTENTS, 0.2) for key in some(["additional_special_tokens"], 0.3)}
        table = {role: rng.choice(CONTENTS) for role in some(["own_token", "image_token", "marker"], 0.5)}
        return named | {key: rng.choice([table, some(CONTENTS, 0.2)]) for key in some(["extra_special_tokens"], 0.3)}

    settings = {switch: rng.random() < 0.5 for switch in some(SWITCHES, 0.4)} | roles(__type="AddedToken")
    stored = KINDS[kind]()
    added = list(enumerate(some(CONTENTS[3:], 0.4), stored.get_vocab_size()))
    if rng.random() < 0.5:
        kept = some([(number, token.content) for number, token in stored.get_added_tokens_decoder().items()], 0.8)
        settings["added_tokens_decoder"] = {str(number): flagged(text, "special") for number, text in kept + added}
    files = {file_names.TOKENIZER_CONFIG: settings}
    older = {file_names.SPECIAL_TOKENS: roles(), file_names.ADDED_TOKENS: {text: number for number, text in added}}
    return files | {name: older[name] for name in some(older, 0.5)}


@pytest.mark.parametrize(("kind", "family", "name"), [(kind, *each) for kind in CLASSES for each in CLASSES[kind]])
def test_each_class_with_random_settings(tmp_path, kind, family, name):
    rng = random.Random(f"{kind} {family} {name}")
    for trial in range(TRIALS):
        files = random_files(rng, kind) if trial else {file_names.TOKENIZER_CONFIG: {}}
        files[file_names.TOKENIZER_CONFIG] |= {"tokenizer_class": name} if name else {}
        print(files)
        check_against_peer(checkpoint_of(tmp_path / str(trial), kind, family, files))


@pytest.mark.parametrize(
    ("kind", "family", "files"),
    [
        ("sentence_piece", "llama", {"config.json": {"model_type": "llama", "tokenizer_class": "LlamaTokenizer"}}),
        ("word_piece", "bert", {}),
        ("byte_level", "llama", {"tokenizer_config.json": {"model_specific_special_tokens": {"eot_token": "<new>"}}}),
        (
            "byte_level",
            "qwen2",
            {
                "tokenizer_config.json": {
                    "tokenizer_class": "GPT2Tokenizer",
                    "auto_map": {"AutoTokenizer": ["a.B", None]},
                }
            },
        ),
    ],
)
def test_rarer_places_for_a_setting(tmp_path, kind, family, files):
    check_against_peer(checkpoint_of(tmp_path, kind, family, files))


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"add_prefix_space": True}),
        ("distilbert/distilgpt2", {"pad_token": "<pad>"}),
        ("EleutherAI/pythia-70m", {"add_bos_token": True, "split_special_tokens": True}),
        ("sentence-transformers/all-MiniLM-L6-v2", {"do_lower_case": False}),
        ("google-bert/bert-base-cased", {"do_lower_case": True, "strip_accents": False}),
        ("google-bert/bert-base-uncased", {"tokenize_chinese_chars": False}),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", {"eot_token": "<new>"}),
    ],
)
def test_real_tokenizers_as_they_are_and_with_a_setting_changed(tmp_path, source, changes):
    names = [file_names.CONFIG, file_names.TOKENIZER, file_names.TOKENIZER_CONFIG]
    names += [file_names.SPECIAL_TOKENS, file_names.ADDED_TOKENS]
    folder = Path(snapshot_download(source, allow_patterns=names))
    documents = {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
    # Granite is not one of our families, but Llama checkpoints have its tokenizer.
    if "granite" in source:
        documents[file_names.CONFIG] = b'{"model_type": "llama"}'
    settings = json.loads(documents[file_names.TOKENIZER_CONFIG])
    for changed in (settings, settings | changes):
        documents[file_names.TOKENIZER_CONFIG] = json.dumps(changed).encode()
        for name, content in documents.items():
            (tmp_path / name).write_bytes(content)
        texts = [*TEXTS, "<|im_start|>user\n 12345<|im_end|><|start_of_role|>", Path(__file__).read_text("utf-8")]
        check_against_peer(Checkpoint(source, tmp_path, documents), texts)
