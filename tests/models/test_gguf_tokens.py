"""The tokenizer, special tokens and chat templates in the GGUF files that we write."""

import json

import gguf
import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

import einloom as el
from benchmarks.gguf_export import export
from einloom._formats.gguf.pretokenizers import PRE_TOKENIZERS
from einloom._formats.gguf.vocabulary_writing import VocabularyDescriber
from tests.support.adapters import EMBEDDING, HEAD, noise, tokenizer_with, write_files, write_lora
from tests.support.checkpoints import TEMPLATE, VOCAB, random_ids, write_checkpoint
from tests.support.gguf_files import metadata_of, typed_metadata_of
from tests.support.models import tiny_folder
from tests.support.tokenizers import BOS, EOS, byte_level, sentence_piece, word_piece

pytestmark = pytest.mark.filterwarnings("error")

Type = gguf.TokenType
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# As in the models' own tokenizer.json.
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}*{_SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}+{_SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(*patterns):
    return pre_tokenizers.Sequence([*(pre_tokenizers.Split(Regex(p), "isolated") for p in patterns), AS_BYTES])


def changed(make=byte_level, tokens=(), model=None, **stages):
    def tokenizer():
        definition = json.loads(make().to_str())
        definition["model"] |= model or {}
        built = Tokenizer.from_str(json.dumps(definition))
        built.add_tokens(list(tokens))
        for name, stage in stages.items():
            setattr(built, name, stage)
        return built

    return tokenizer


def unreachable_token():
    definition = json.loads(byte_level().to_str())
    definition["model"]["vocab"]["cat"] = len(definition["model"]["vocab"])
    return Tokenizer.from_str(json.dumps(definition))


def saved(tmp_path, files=None, **options):
    model = el.models.load(write_files(write_checkpoint(tmp_path, **options), files or {}))
    model.save(tmp_path / "m.gguf")
    metadata = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata_of(tmp_path / "m.gguf").items()}
    return model, el.models.load(tmp_path / "m.gguf"), metadata


@pytest.mark.parametrize(
    ("tokenizer", "kind", "adds_bos"), [(byte_level, "gpt2", False), (sentence_piece, "llama", True)]
)
def test_ids_texts_and_answers_are_the_same_after_reopening(tmp_path, tokenizer, kind, adds_bos):
    model, reopened, metadata = saved(tmp_path, tokenizer=tokenizer)
    assert (metadata["model"], metadata["add_bos_token"], metadata["add_eos_token"]) == (kind, adds_bos, False)
    assert (metadata["bos_token_id"], metadata["eos_token_id"]) == (BOS, EOS)
    assert metadata["tokenizer.chat_template"] == TEMPLATE
    for text in ("", "the cat's  at the</s> hat\n", " ä 你"):
        ids = reopened.tokenizer.encode(text)
        assert ids == model.tokenizer.encode(text) and reopened.tokenizer.decode(ids) == model.tokenizer.decode(ids)
    chat = [{"role": "user", "content": "the cat"}]
    assert reopened.generate(chat, 20).tokens == model.generate(chat, 20).tokens


@pytest.mark.parametrize(
    ("splitter", "ignore_merges", "name"),
    [
        (pre_tokenizers.ByteLevel(add_prefix_space=False), False, "gpt-2"),
        (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]), False, "smollm"),
        (split_by(QWEN2), False, "qwen2"),
        (split_by(QWEN2), True, "qwen2"),  # merges reach every token, so the flag changes nothing
        (split_by(LLAMA3), True, "llama-bpe"),
        (split_by(LLAMA3), False, "dbrx"),
        (split_by(TEKKEN), True, "tekken"),
    ],
)
def test_the_pre_tokenizer_is_known_by_what_it_does(tmp_path, splitter, ignore_merges, name):
    tokenizer = changed(pre_tokenizer=splitter, model={"ignore_merges": ignore_merges})
    assert saved(tmp_path, tokenizer=tokenizer)[2]["pre"] == name


def test_the_samples_tell_all_of_llama_cpps_pre_tokenizers_apart():
    for entry in {entry for entry in PRE_TOKENIZERS.values() if entry.is_byte_level}:
        backend = changed(pre_tokenizer=split_by(*entry.patterns), model={"ignore_merges": entry.ignores_merges})()
        found = PRE_TOKENIZERS[VocabularyDescriber(backend, VOCAB, "").metadata()["tokenizer.ggml.pre"]]
        assert (found.patterns, found.ignores_merges) == (entry.patterns, entry.ignores_merges)


def test_added_tokens_and_padding(tmp_path):
    _, reopened, metadata = saved(tmp_path, tokenizer=changed(tokens=["<think>", "[PAD270]"]))
    assert metadata["tokens"][264:267] == ["<think>", "[PAD270]", "[PAD266]"] and len(set(metadata["tokens"])) == VOCAB
    types = [Type.CONTROL] * 3 + [Type.NORMAL] * 261 + [Type.USER_DEFINED] * 2 + [Type.UNUSED] * 6
    assert metadata["token_type"] == types and reopened.tokenizer.encode("<think></s>") == [264, EOS]


def test_an_added_token_without_a_row_is_left_out(tmp_path):
    assert len(saved(tmp_path, tokenizer=changed(tokens=["<late>"]), vocab_size=264)[2]["tokens"]) == 264


def test_sentence_piece_has_bytes_an_unknown_token_and_plain_spaces_in_added_ones(tmp_path):
    with pytest.warns(UserWarning, match="splits some text"):
        _, _, metadata = saved(tmp_path, tokenizer=changed(sentence_piece, tokens=["<x▁y>"]), vocab_size=VOCAB + 1)
    assert metadata["token_type"][:259] == [Type.UNKNOWN, Type.CONTROL, Type.CONTROL] + [Type.BYTE] * 256
    assert metadata["tokens"][-1] == "<x y>"


def test_sentence_piece_without_a_space_at_the_start(tmp_path):
    tokenizer = changed(sentence_piece, normalizer=normalizers.Replace(" ", "▁"))
    assert saved(tmp_path, tokenizer=tokenizer)[2]["add_space_prefix"] is False


def test_what_llama_cpp_only_comes_close_to_gets_a_warning(tmp_path):
    marking = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    with pytest.warns(UserWarning, match="llama.cpp splits some text, such as 'a<unk>b', into other tokens"):
        saved(tmp_path, tokenizer=changed(sentence_piece, normalizer=normalizers.Sequence([]), pre_tokenizer=marking))


def framed(template):
    return processors.TemplateProcessing(single=template, special_tokens=[("<s>", BOS), ("</s>", EOS)])


def test_both_ends_of_a_text(tmp_path):
    _, reopened, _ = saved(tmp_path, tokenizer=changed(post_processor=framed("<s> $A </s>")))
    assert reopened.tokenizer.encode("") == [BOS, EOS]


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (word_piece, "its model is WordPiece"),
        (changed(model={"end_of_word_suffix": "</w>"}), "end_of_word_suffix '</w>'"),
        (changed(sentence_piece, model={"byte_fallback": False}), "neither byte-level nor has byte_fallback"),
        (changed(pre_tokenizer=split_by(r"\p{L}{1,2}")), r"none of llama.cpp's pre-tokenizers splits .*\{1,2\}"),
        (changed(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)), '"add_prefix_space": true'),
        (changed(normalizer=normalizers.Lowercase()), "other ids for .*Lowercase"),
        (changed(unreachable_token, model={"ignore_merges": True}), "ignore_merges = true, which changes .* 'cat'"),
        (changed(post_processor=framed("<s> <s> $A")), r"adds the ids \[1, 1\] to each text"),
        (changed(post_processor=framed("$A <s>")), "can add only the eos token"),
    ],
)
def test_a_tokenizer_without_an_equal_is_refused(tmp_path, tokenizer, message):
    with pytest.raises(el.CheckpointError, match=f"tokenizer.json cannot be written for llama.cpp: .*{message}"):
        saved(tmp_path, tokenizer=tokenizer)
    assert not (tmp_path / "m.gguf").exists()


def test_a_tokenizer_that_is_too_large_is_refused(tmp_path):
    with pytest.raises(el.CheckpointError, match="has ids up to 263, but the model has only 200 tokens"):
        saved(tmp_path, vocab_size=200)


def test_a_model_without_a_tokenizer(tmp_path):
    with pytest.warns(UserWarning, match="will work on token ids only"):
        model, reopened, _ = saved(tmp_path, tokenizer=None, eos_token_id=None)
    assert reopened.tokenizer is None and reopened.generate(random_ids(5), 5) == model.generate(random_ids(5), 5)


def test_every_ending_of_an_answer_is_named(tmp_path):
    _, reopened, metadata = saved(tmp_path, {"generation_config.json": {"eos_token_id": [40, 30]}})
    assert (
        [metadata[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == metadata["eos_token_ids"] == [EOS, 30, 40]
    )
    assert reopened._checkpoint.settings("generation_config.json").token_ids("eos_token_id") == [EOS, 30, 40]
    with pytest.warns(UserWarning, match=r"will not stop at \['P'\]"):
        saved(tmp_path, {"generation_config.json": {"eos_token_id": [30, 40, 50]}})


def test_a_template_for_tools(tmp_path):
    listed = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools"}]
    metadata = saved(tmp_path, template=listed)[2]
    assert (metadata["tokenizer.chat_template.tool_use"], metadata["tokenizer.chat_templates"]) == (
        "tools",
        ["tool_use"],
    )


@pytest.fixture
def source(tmp_path):
    def finish(writer):
        writer.add_license("MIT")
        writer.add_uint8("tokenizer.other.number", 7)
        writer.add_key_value("tokenizer.other.list", [b"\xff"], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING)
        writer.add_string("tokenizer.chat_template.rag", "documents")

    return export(tiny_folder(), tmp_path / "source.gguf", "F16", pre="refact", finish=finish)


def test_a_gguf_files_own_metadata_is_kept_byte_for_byte(tmp_path, source):
    el.models.load(source, adapter=write_lora(tmp_path / "adapter")).save(tmp_path / "m.gguf")
    for prefix in ("tokenizer.", "general.license"):
        assert typed_metadata_of(tmp_path / "m.gguf", prefix) == typed_metadata_of(source, prefix) != {}


def test_an_adapters_template_and_eos_override_the_files(tmp_path, source):
    files = {"chat_template.jinja": "{{ messages }}", "tokenizer_config.json": {"eos_token": "<s>"}}
    el.models.load(source, adapter=write_lora(tmp_path / "adapter", files)).save(tmp_path / "m.gguf")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    keys = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id", "tokenizer.ggml.pre"
    assert [fields[key].contents() for key in keys] == ["{{ messages }}", BOS, "refact"]
    assert "tokenizer.chat_template.rag" not in fields


def test_an_adapters_larger_vocabulary_overrides_the_files(tmp_path, source):
    tables = {EMBEDDING: noise(VOCAB + 2, 64), HEAD: noise(VOCAB + 2, 64, seed=1)}
    files = {"tokenizer.json": tokenizer_with("<new>", VOCAB + 1)}
    adapter = write_lora(tmp_path / "adapter", files, tables, modules_to_save=["embed_tokens", "lm_head"])
    el.models.load(source, adapter=adapter).save(tmp_path / "m.gguf")
    reopened = el.models.load(tmp_path / "m.gguf")
    assert (reopened.config.vocab_size, reopened.tokenizer.encode("<new>")) == (VOCAB + 2, [VOCAB + 1])
