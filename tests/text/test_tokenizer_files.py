"""Settings beside tokenizer.json. tests/parity/test_tokenizer_settings.py compares the same rules with Transformers."""

import pytest

import einloom as el
from einloom._formats.config import Settings
from einloom._formats.gguf.tokenizer import tokenizer_documents
from einloom._text.tokenizer_files import read_special_tokens, read_tokenizer
from tests.text.tokenizer_kinds import KINDS, checkpoint_of

SETTINGS, OLDER = "tokenizer_config.json", "special_tokens_map.json"
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
NEW = {"added_tokens_decoder": {"265": {"content": "<new>", "rstrip": True, "special": True}}}


def pieces(checkpoint, text):
    tokenizer = read_tokenizer(checkpoint)
    return " ".join(map(tokenizer._backend.id_to_token, tokenizer.encode(text)))


@pytest.mark.parametrize(
    ("kind", "family", "settings", "text", "wanted"),
    [
        ("sentence_piece", "llama", LLAMA | {"legacy": False}, "a</s>a", "<s> ▁a </s> a"),
        ("sentence_piece", "llama", LLAMA | {"legacy": True}, "a</s>a", "<s> ▁a </s> ▁a"),
        ("sentence_piece", "llama", LLAMA | {"add_prefix_space": False}, "a a", "<s> a ▁a"),
        ("sentence_piece", "llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}, "a", "<s> ▁a"),
        ("sentence_piece", "llama", {"legacy": False}, "a</s>a", "<s> ▁a </s> ▁a"),
        ("byte_level", "llama", NEW, "<new>  a", "<new> a </s>"),
        ("byte_level", "llama", {"eot_token": "<new>"}, "<new>", "<new> </s>"),
        ("byte_level", "llama", {"split_special_tokens": True}, "<s>", "< s > </s>"),
        ("byte_level", "llama", LLAMA, "a the", "a Ġthe </s>"),
        ("byte_level", "gpt2", {"add_prefix_space": True}, "the", "Ġthe </s>"),
        ("byte_level", "gpt_neox", {}, "the", "t he"),
        ("word_piece", "bert", {}, "The Cät", "[CLS] the cat [SEP]"),
        ("word_piece", "bert", {"do_lower_case": False}, "The é", "[CLS] The é [SEP]"),
        ("word_piece", "bert", {"do_lower_case": False, "strip_accents": True}, "The é", "[CLS] The e [SEP]"),
        ("word_piece", "bert", {"tokenize_chinese_chars": False}, "你好", "[CLS] 你 ##好 [SEP]"),
    ],
)
def test_ids_follow_the_settings(tmp_path, kind, family, settings, text, wanted):
    assert pieces(checkpoint_of(tmp_path, kind, family, {SETTINGS: settings}), text) == wanted


def test_added_tokens_json_adds_tokens_in_the_order_of_their_ids(tmp_path):
    files = {"added_tokens.json": {"<b>": 266, "<a>": 265}, OLDER: {"eos_token": "<b>"}}
    tokenizer = read_tokenizer(checkpoint_of(tmp_path, "byte_level", "llama", files))
    assert tokenizer.encode("<a><b>") == [265, 266, 2]
    assert tokenizer.decode([265, 266], skip_special_tokens=True) == "<a>"


@pytest.mark.parametrize(("kind", "family"), [("sentence_piece", "qwen2"), ("unigram", "bert"), ("word_piece", "gpt2")])
def test_a_class_for_another_kind_of_vocabulary_is_not_forced_on_it(tmp_path, kind, family):
    checkpoint = checkpoint_of(tmp_path, kind, family, {})
    assert read_tokenizer(checkpoint).encode("The cat 你") == KINDS[kind]().encode("The cat 你").ids
    assert "eos_token" not in read_special_tokens(checkpoint)


def test_the_older_file_names_tokens_unless_the_newer_one_lists_them(tmp_path):
    settings = {"eos_token": "</s>", "eot_token": "<s>", "extra_special_tokens": {"image_token": "<i>"}}
    older = {"eos_token": {"content": "<unk>"}, "eot_token": "<unk>", "bos_token": "<s>"}
    own = {"eot_token": "<s>", "image_token": "<i>"}
    for more, wanted in [({}, {"bos_token": "<s>", "eos_token": "<unk>"}), (NEW, {"eos_token": "</s>"})]:
        checkpoint = checkpoint_of(tmp_path, "byte_level", "llama", {SETTINGS: settings | more, OLDER: older})
        assert read_special_tokens(checkpoint) == wanted | own


def test_a_gguf_vocabulary_is_not_rebuilt_for_its_family(tmp_path):
    tokens = ["e", "Ì", "ģ", "Ã", "©", "ee"]
    metadata = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": [], "padding_token_id": 5}
    files = tokenizer_documents(Settings({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}, "a file"))
    checkpoint = checkpoint_of(tmp_path, "byte_level", "qwen2", files)
    assert pieces(checkpoint, "ee\u0301") == "e e Ì ģ"
    assert read_special_tokens(checkpoint) == {"pad_token": "ee"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (SETTINGS, {"do_lower_case": "yes"}),
        (SETTINGS, {"tokenizer_class": 3}),
        (SETTINGS, {"added_tokens_decoder": {"first": {"content": "a"}}}),
        (SETTINGS, {"added_tokens_decoder": {"1": {"content": "a", "lstrip": 1}}}),
        (SETTINGS, {"added_tokens_decoder": {"1": None}}),
        (SETTINGS, {"extra_special_tokens": [1]}),
        (OLDER, {"eos_token": {"text": "a"}}),
        ("added_tokens.json", {"token": "7"}),
    ],
)
def test_a_bad_setting_is_named(tmp_path, name, content):
    with pytest.raises(el.CheckpointError, match=f"{name}.*{next(iter(content))}"):
        read_tokenizer(checkpoint_of(tmp_path, "word_piece", "bert", {name: content}))
