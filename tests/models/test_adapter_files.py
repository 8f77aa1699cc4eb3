"""An adapter's own templates, tokenizer and added tokens are used, and kept in all that is written from it."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.adapters import EMBEDDING, HEAD, files_in, noise, tokenizer_with, write_files, write_lora
from tests.support.checkpoints import EOS, TEMPLATE, VOCAB, random_weights, write_checkpoint
from tests.support.commands import succeed
from tests.support.models import tiny_folder
from tests.support.tokenizers import byte_level

CHAT = [{"role": "user", "content": "hi"}]
PROMPT = "<s>user:hi</s><s>assistant:"
TOOLS = "additional_chat_templates/tool_use.jinja"
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
BUOY = VOCAB + 2
IDS = [[5, BUOY, 9]]
GROWN = {EMBEDDING: noise(BUOY + 1, 64, seed=1), HEAD: noise(BUOY + 1, 64, seed=2)}


def template_files(place, template):
    listed = [{"name": "default", "template": template}, {"name": "../escape", "template": "No."}]
    return {
        "file": {"chat_template.jinja": template},
        "config": {"tokenizer_config.json": NAMED | {"chat_template": template}},
        "list": {"tokenizer_config.json": NAMED | {"chat_template": listed}},
        "both": {"chat_template.jinja": template, "tokenizer_config.json": NAMED | {"chat_template": "Overridden."}},
    }[place]


def assert_prompt(model, text):
    answers = [model.generate(prompt, max_tokens=8, ignore_eos=True).tokens for prompt in (CHAT, text, PROMPT + "?")]
    assert answers[0] == answers[1] != answers[2]


def adapted_and_saved(tmp_path, base_files, adapter_files):
    base = write_files(write_checkpoint(tmp_path / "base"), base_files)
    model = el.models.load(base, adapter=write_lora(tmp_path / "adapter", adapter_files))
    model.save(tmp_path / "saved")
    return model, el.models.load(tmp_path / "saved")


@pytest.mark.parametrize("of_base", ["file", "config"])
@pytest.mark.parametrize("of_adapter", ["file", "config", "list", "both"])
def test_an_adapters_template_wins_wherever_each_is_kept(tmp_path, of_base, of_adapter):
    base_files = template_files(of_base, TEMPLATE) | ({TOOLS: "The base's."} if of_base == "file" else {})
    for model in adapted_and_saved(tmp_path, base_files, template_files(of_adapter, "Log. " + TEMPLATE)):
        assert_prompt(model, "Log. " + PROMPT)
    assert TOOLS not in files_in(tmp_path / "saved")


@pytest.mark.parametrize("of_base", ["file", "config", "list"])
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"pad_token": "<unk>"}},
        {"tokenizer_config.json": {"pad_token": "<unk>"}, "tokenizer.json": tokenizer_with("<buoy>", VOCAB - 1)},
        {TOOLS: "The adapter's."},
    ],
    ids=["settings", "tokenizer", "tools"],
)
def test_an_adapter_without_a_template_keeps_the_bases(tmp_path, of_base, files):
    for model in adapted_and_saved(tmp_path, template_files(of_base, "Base. " + TEMPLATE), files):
        assert_prompt(model, "Base. " + PROMPT)
    assert files_in(tmp_path / "saved") >= set(files)
    assert not list(tmp_path.rglob("escape*"))


@pytest.mark.parametrize("listed", [{}, {"added_tokens_decoder": {str(EOS): {"content": "</s>", "special": True}}}])
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<unk>"}},
        {"special_tokens_map.json": {"eos_token": {"content": "<unk>"}}},
        {"tokenizer_config.json": NAMED | {"eos_token": "<unk>"}, "tokenizer.json": tokenizer_with("<a>", VOCAB - 1)},
    ],
    ids=["config", "map", "tokenizer"],
)
def test_an_adapters_special_token_wins_wherever_each_is_named(tmp_path, listed, files):
    base_files = {
        "special_tokens_map.json": NAMED,
        "tokenizer_config.json": NAMED | listed | {"chat_template": TEMPLATE},
    }
    for model in adapted_and_saved(tmp_path, base_files, files):
        assert_prompt(model, PROMPT.replace("</s>", "<unk>"))


def test_an_adapters_generation_config_says_where_an_answer_ends(tmp_path):
    tokens = el.models.load(tiny_folder(), adapter=write_lora(tmp_path / "plain")).generate("Hi", 6).tokens
    early, late = ({"generation_config.json": {"eos_token_id": tokens[n]}} for n in (2, 4))
    for model in adapted_and_saved(tmp_path / "own", early, late):
        assert model.generate("Hi", 6).tokens == tokens[:4]
    for model in adapted_and_saved(tmp_path / "silent", early, {"generation_config.json": {"top_k": 3}}):
        assert model.generate("Hi", 6).tokens == tokens[:2]


def test_a_broken_file_is_named_in_the_adapters_folder(tmp_path):
    with pytest.raises(el.CheckpointError, match=r"tuned.tokenizer_config\.json is not valid JSON"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path / "tuned", {"tokenizer_config.json": "{"}))


def grown_adapter(folder, tensors=GROWN, **options):
    files = {"tokenizer.json": tokenizer_with("<buoy>", BUOY), "chat_template.jinja": "<buoy>" + TEMPLATE}
    return write_lora(folder, files, tensors, **options)


def logits_if_built_in(folder, tables, ids=IDS):
    """Of a base that has these tables from the start."""
    rows = len(tables[EMBEDDING])
    base = write_checkpoint(folder / "built", random_weights() | tables, vocab_size=rows)
    return el.models.load(base, adapter=write_lora(folder / "plain")).logits(ids).numpy()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saved", [[], ["embed_tokens", "lm_head"]], ids=["resized", "saved whole"])
def test_added_tokens_grow_the_vocabulary(tmp_path, tied, saved):
    base = write_checkpoint(tmp_path / "base", tie_word_embeddings=tied)
    if tied:
        write_checkpoint(base, {n: w for n, w in random_weights().items() if n != HEAD}, tie_word_embeddings=True)
    tables = dict.fromkeys(GROWN, GROWN[EMBEDDING]) if tied and not saved else GROWN
    adapter = grown_adapter(tmp_path / "adapter", tables, modules_to_save=saved)
    succeed("merge", base, adapter, "--out", tmp_path / "merged")
    wanted = logits_if_built_in(tmp_path, tables)
    sharded = el.models.load(base, adapter=adapter, shards=2)
    for model in (el.models.load(base, adapter=adapter), sharded, el.models.load(tmp_path / "merged")):
        assert model.tokenizer.encode("<buoy>") == [BUOY] and model.config.vocab_size == BUOY + 1
        assert_allclose(model.logits(IDS), wanted, atol=1e-4)
        assert_prompt(model, "<buoy>" + PROMPT)
        assert (HEAD in model.params) == (tables is GROWN)


@pytest.mark.parametrize("listed", [{}, {"added_tokens_decoder": {str(EOS): {"content": "</s>", "special": True}}}])
@pytest.mark.parametrize("place", ["added_tokens.json", "tokenizer_config.json"])
def test_tokens_may_be_added_without_a_whole_tokenizer(tmp_path, listed, place):
    number = byte_level().get_vocab_size()
    added = {
        "added_tokens.json": {"<buoy>": number},
        "tokenizer_config.json": {"added_tokens_decoder": {str(number): {"content": "<buoy>", "special": True}}},
    }
    base_files = {"tokenizer_config.json": NAMED | listed | {"chat_template": TEMPLATE}}
    for model in adapted_and_saved(tmp_path, base_files, {place: added[place]}):
        assert model.tokenizer.encode("<buoy></s>") == [number, EOS]
        assert_prompt(model, PROMPT)


def test_added_tokens_on_a_quantised_base(tmp_path):
    model = el.models.load(tiny_folder(), adapter=grown_adapter(tmp_path / "adapter"), quantize="q8_0")
    wanted = logits_if_built_in(tmp_path, GROWN)
    assert 0 < np.linalg.norm(model.logits(IDS).numpy() - wanted) < 0.05 * np.linalg.norm(wanted)


def test_a_table_that_the_adapter_left_out_can_shrink_but_not_grow(tmp_path):
    table, ids = GROWN[EMBEDDING][: VOCAB - 4], [[5, 9]]
    model = el.models.load(tiny_folder(), adapter=write_lora(tmp_path / "fewer", tensors={EMBEDDING: table}))
    wanted = logits_if_built_in(tmp_path, {EMBEDDING: table, HEAD: random_weights()[HEAD][: VOCAB - 4]}, ids)
    assert_allclose(model.logits(ids), wanted, atol=1e-4)
    with pytest.raises(el.CheckpointError, match=rf"vocab={BUOY + 1}, but lacks 'lm_head.weight'.*modules_to_save"):
        el.models.load(tiny_folder(), adapter=grown_adapter(tmp_path / "more", {EMBEDDING: GROWN[EMBEDDING]}))


def test_a_new_vocabulary_that_cannot_be_read_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"has only tokenizer\.model"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path, {"tokenizer.model": "pieces"}, GROWN))


def test_tables_that_are_not_trained_are_written_unrounded(tmp_path):
    data = write_files(tmp_path, {"data.txt": "The weft goes over the warp."}) / "data.txt"
    options = ["--adapter", grown_adapter(tmp_path / "adapter"), "--precision", "bfloat16", "--steps", 1]
    succeed("finetune", tiny_folder(), "--data", data, "--out", tmp_path / "out", *options)
    assert_array_equal(el.models.load(tiny_folder(), adapter=tmp_path / "out").params[HEAD], GROWN[HEAD])


@pytest.mark.parametrize("full", [False, True])
def test_training_on_keeps_the_adapters_files(tmp_path, full):
    adapter, out = grown_adapter(tmp_path / "adapter", modules_to_save=["lm_head"]), tmp_path / "out"
    write_files(adapter, {"additional_chat_templates/rag.jinja": "Documents.", "generation_config.json": {}})
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "Ahead:", "completion": "<buoy>"}))
    command = ["finetune", tiny_folder(), "--adapter", adapter, "--data", data, "--out", out, "--lr", 0.05]
    succeed(*command, "--steps", 10, *(["--full"] if full else []))
    succeed(*command, "--steps", 20, "--resume")
    model = el.models.load(out) if full else el.models.load(tiny_folder(), adapter=out)
    assert model.generate("Ahead:", max_tokens=1).tokens == [BUOY]
    for name in files_in(adapter) - {"adapter_config.json", "adapter_model.safetensors"}:
        assert (out / name).read_bytes() == (adapter / name).read_bytes()
