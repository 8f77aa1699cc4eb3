"""The GGUF files that we write: run in llama.cpp, and beside those of its quantiser."""

import random
import warnings

import pytest
from transformers.convert_slow_tokenizer import generate_merges

import einloom as el
from benchmarks.gguf_export import requantise
from einloom._formats.config import Settings
from einloom._formats.gguf.file import read_gguf_file
from einloom._formats.gguf.tokenizer import tokenizer_documents
from tests.support.adapters import write_files, write_lora
from tests.support.checkpoints import SMOL, random_ids, write_checkpoint
from tests.support.commands import succeed
from tests.support.families import distance, transformers, write_family
from tests.support.gguf_files import metadata_of, tensors_of, types_of
from tests.support.llama_cpp_peer import llama_cpp, peer_logits, peer_of
from tests.support.llama_cpp_source import unpack_vocabularies
from tests.support.models import smol_model, tiny_folder

PARTS = ["the", " ", "  ", "\n", "\r\n", "\t", "I'LL", "'s", "don't", "12345", "3.14", "é", "你好", "🧵", "...", "$<+"]
PARTS += [" a", "Cat", "\u00a0", "_", "²", " weaving", "привет"]


def converted(source, path, *options):
    succeed("convert", source, "--out", path, *options)
    return path


def random_texts(parts):
    rng = random.Random(1)
    return ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(500)]


def test_llama_cpp_runs_a_merged_adapter(tmp_path):
    adapter, ids = write_lora(tmp_path / "adapter"), random_ids(30)
    tuned, base = (el.models.load(tiny_folder(), adapter=folder).logits([ids])[0] for folder in (adapter, None))
    theirs = peer_logits(converted(tiny_folder(), tmp_path / "m.gguf", "--adapter", adapter, "--quantize", "q8_0"), ids)
    assert distance(theirs, tuned) < distance(base, tuned) / 10


def test_llama_cpp_opens_a_file_without_a_tokenizer(tmp_path):
    with pytest.warns(UserWarning, match="token ids only"):
        el.models.load(write_checkpoint(tmp_path, tokenizer=None)).save(tmp_path / "m.gguf")
    model = llama_cpp._internals.LlamaModel(
        path_model=str(tmp_path / "m.gguf"), params=llama_cpp.llama_model_default_params(), verbose=False
    )
    assert model.n_vocab() == 272


@pytest.mark.parametrize("quantize", ["q4_k_m", "q5_k_m", "q6_k", "q8_0"])
@pytest.mark.parametrize(
    ("family", "layers", "hidden", "mlp", "changes"),
    [
        ("llama", 19, 256, 256, {}),
        ("llama", 9, 96, 256, {"tie_word_embeddings": True}),
        ("qwen2", 3, 256, 40, {"tie_word_embeddings": True}),
        ("qwen3", 2, 96, 96, {}),
        ("llama", 80, 32, 32, {}),
        ("llama", 80, 32, 32, {"num_key_value_heads": 4}),
        ("qwen2", 80, 32, 32, {"num_key_value_heads": 4}),
        ("qwen3", 80, 32, 32, {}),
    ],
    ids=["untied", "short rows", "odd rows", "no long rows", "70B", "65B", "72B", "80 blocks of Qwen3"],
)
def test_each_tensor_has_the_type_that_llama_cpp_gives_it(tmp_path, family, layers, hidden, mlp, changes, quantize):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp}
    folder = write_family(tmp_path, family, **sizes | changes)
    ours = converted(folder, tmp_path / "ours.gguf", "--quantize", quantize)
    theirs = requantise(converted(folder, tmp_path / "whole.gguf"), tmp_path / "theirs.gguf", quantize.upper())
    (found, wanted) = (read_gguf_file(path) for path in (ours, theirs))
    assert {n: t.dtype_code for n, t in found.tensors.items()} == {n: t.dtype_code for n, t in wanted.tensors.items()}
    assert found.metadata["general.file_type"] == wanted.metadata["general.file_type"]


@pytest.mark.parametrize("quantize", ["q4_k_m", "q5_k_m", "q6_k"])
def test_a_quantised_file_is_as_good_in_llama_cpp_as_its_own(tmp_path, quantize):
    folder = write_checkpoint(tmp_path, hidden_size=256, intermediate_size=512)
    whole, ids = converted(folder, tmp_path / "whole.gguf"), random_ids(80)
    ours = converted(folder, tmp_path / "ours.gguf", "--quantize", quantize)
    theirs = requantise(whole, tmp_path / "theirs.gguf", quantize.upper())
    assert types_of(ours) == types_of(theirs)
    exact = peer_logits(whole, ids)
    assert distance(peer_logits(ours, ids), exact) < 1.05 * distance(peer_logits(theirs, ids), exact)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_S", "IQ4_XS", "IQ3_S"])
def test_llama_cpps_own_file_is_saved_as_it_was_and_takes_an_adapter(tmp_path, kind):
    whole = converted(write_checkpoint(tmp_path, hidden_size=256, intermediate_size=512), tmp_path / "whole.gguf")
    theirs, ours, ids = requantise(whole, tmp_path / "theirs.gguf", kind), tmp_path / "ours.gguf", random_ids(30)
    with warnings.catch_warnings(action="ignore"):  # no kernel reads IQ3_S
        model = el.models.load(theirs)
    model.logits([ids])
    model.save(ours)
    assert tensors_of(ours) == tensors_of(theirs) and metadata_of(ours) == metadata_of(theirs)

    model._with_new_adapter(2, 2, ["up_proj"], 0).save(ours)  # which changes nothing yet
    assert types_of(ours) == types_of(theirs) | {"blk.0.ffn_up.weight": "Q4_K", "blk.1.ffn_up.weight": "Q4_K"}
    assert distance(peer_logits(ours, ids), peer_logits(theirs, ids)) < 0.1


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return unpack_vocabularies(tmp_path_factory.mktemp("vocabularies"))


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        *[("llama-spm", "default"), ("llama-bpe", "llama-bpe"), ("qwen2", "qwen2"), ("starcoder", "smollm")],
        *[("qwen35", "qwen35"), ("gemma-4", "gemma4"), ("phi-3", "default")],
    ],
)
def test_a_real_vocabulary_comes_back_from_its_tokenizer_json(tmp_path, vocabularies, name, pre):
    original = vocabularies / f"ggml-vocab-{name}.gguf"
    metadata = read_gguf_file(original).metadata
    sizes = {"vocab_size": len(metadata["tokenizer.ggml.tokens"]), "tie_word_embeddings": True}
    gemma4 = sizes | {"hidden_size": 32, "hidden_size_per_layer_input": 0}
    folder = write_family(tmp_path, "gemma4", **gemma4) if name == "gemma-4" else write_checkpoint(tmp_path, **sizes)
    documents = tokenizer_documents(Settings(metadata, original))
    model = el.models.load(write_files(folder, {name: documents[name] for name in documents if "tokenizer" in name}))
    with warnings.catch_warnings(action="error"):
        model.save(tmp_path / "m.gguf")
    assert read_gguf_file(tmp_path / "m.gguf").metadata["tokenizer.ggml.pre"] == pre
    ours, theirs = peer_of(tmp_path / "m.gguf", vocab_only=True), peer_of(original, vocab_only=True)
    for text in random_texts([*PARTS, model.tokenizer.decode([theirs.token_eos()])]):
        ids = theirs.tokenize(text.encode(), special=True)
        assert ours.tokenize(text.encode(), special=True) == ids, repr(text)
        assert ours.detokenize(ids) == theirs.detokenize(ids)


def test_llama_2s_tokenizer_as_transformers_saves_it(tmp_path, vocabularies):
    metadata = read_gguf_file(vocabularies / "ggml-vocab-llama-spm.gguf").metadata
    pieces = list(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"]))
    ids = {piece: number for number, (piece, _) in enumerate(pieces)}
    write_checkpoint(tmp_path, tokenizer=None, vocab_size=len(ids), tie_word_embeddings=True)
    transformers.LlamaTokenizer(ids, generate_merges(ids, pieces), add_bos_token=True).save_pretrained(tmp_path)
    model = el.models.load(tmp_path)
    with pytest.warns(UserWarning, match="such as 'a<unk>b'"):  # llama.cpp puts a space after the token
        model.save(tmp_path / "m.gguf")
    peer = peer_of(tmp_path / "m.gguf", vocab_only=True)
    for text in random_texts([*PARTS, " " * 7, " " * 20]):
        assert peer.tokenize(f"a{text}".encode()) == model.tokenizer.encode(f"a{text}"), repr(text)


def test_a_real_model_has_its_ids_and_its_answer(tmp_path):
    peer = peer_of(converted(SMOL, tmp_path / "m.gguf", "--quantize", "q4_k_m"))
    for text in random_texts([*PARTS, "<|im_end|>"]):
        assert peer.tokenize(text.encode(), special=True) == smol_model().tokenizer.encode(text), repr(text)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    answer = peer.create_chat_completion(chat, temperature=0, max_tokens=30)
    assert answer["usage"]["prompt_tokens"] == len(smol_model().encode_prompt(chat))
    assert "Paris" in answer["choices"][0]["message"]["content"]
