"""GGUF files against the checkpoints that they were made from. test_llama_cpp compares them with llama.cpp."""

import struct

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from benchmarks.gguf_export import export
from tests.support.checkpoints import write_checkpoint
from tests.support.commands import succeed
from tests.support.families import copy_of, family_folder, inputs_of, peer_of, peer_output, transformers, write_family
from tests.support.models import tiny_folder
from tests.support.quantised import format_of
from tests.support.tokenizers import byte_level, sentence_piece

IDS = inputs_of("llama")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}  # for blocks of 256
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"attention_bias": True}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {})],
)
def test_float32_gives_the_logits_of_transformers(tmp_path, family, changes):
    model = el.models.load(export(write_family(tmp_path, family, **changes), tmp_path / "model.gguf"))
    assert_allclose(model.logits(IDS), peer_output(peer_of(tmp_path), IDS), atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "dtype", "quantize"),
    [("F16", "float16", None), ("BF16", "bfloat16", None), ("Q8_0", "float32", "q8_0"), ("Q4_0", "float32", "q4_0")],
)
def test_native_types_are_held_as_they_are_stored(tmp_path, kind, dtype, quantize):
    folder = family_folder("llama")
    model, source = el.models.load(export(folder, tmp_path / "no suffix", kind)), el.models.load(folder, quantize)
    for name in (UP, "model.layers.0.self_attn.k_proj.weight"):
        assert model.params[name].dtype == dtype
        assert np.array_equal(model.params[name], source.params[name].astype(dtype))
    model.generate([5], 2)
    assert format_of(model.params[UP]) == quantize
    assert el.parallel.Plan.for_model(tmp_path / "no suffix", 2).dtype == (quantize or dtype)


def test_quantize_narrows_a_file_but_never_widens_it(tmp_path):
    for kind, quantize in [("Q8_0", "q4_0"), ("Q4_0", "q8_0"), ("F16", "q4_0")]:
        model = el.models.load(export(family_folder("llama"), tmp_path / f"{kind}.gguf", kind), quantize)
        assert format_of(model.params[UP]) == "q4_0"


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(("kind", "byte"), [("Q8_0", 0), ("Q5_1", 2)])
def test_a_scale_that_is_not_finite_is_named_before_any_result(tmp_path, kind, byte, shards):
    path = export(family_folder("llama"), tmp_path / "m.gguf", kind)
    (damaged,) = [tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "blk.1.ffn_up.weight"]
    damaged.data[-1, byte : byte + 2] = np.float16([np.inf]).view(np.uint8)
    damaged.data.flush()
    model = el.models.load(path, shards=shards)
    for _ in range(2):
        with pytest.raises(el.CheckpointError, match=r"m\.gguf: 'blk\.1\.ffn_up\.weight' is damaged"):
            model.logits(IDS)


def test_another_type_is_converted_with_a_warning(tmp_path):
    folder, kind = write_family(tmp_path, "llama", **WIDE), gguf.GGMLQuantizationType.TQ2_0
    path = export(folder, tmp_path / "m.gguf", "TQ2_0")
    with pytest.warns(UserWarning, match="TQ2_0 tensors are converted to float32") as caught:
        model = el.models.load(path)
    assert caught[0].filename == __file__
    for name, weight in el.models.load(folder).params.items():
        wanted = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind) if weight.ndim == 2 else weight
        assert np.array_equal(model.params[name], wanted)


@pytest.mark.parametrize("kind", ["linear", "llama3"])
def test_rope_scaling_also_after_saving(tmp_path, kind):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 40}
    rope = {"rope_type": kind, "factor": 8.0, "rope_theta": 10_000.0} | (bands if kind == "llama3" else {})
    peer = peer_of(copy_of("llama", tmp_path, rope_parameters=rope))

    def finish(writer):
        if kind == "linear":
            return writer.add_rope_scaling_factor(8.0)
        divisors = peer_of(family_folder("llama")).model.rotary_emb.inv_freq / peer.model.rotary_emb.inv_freq
        return writer.add_tensor("rope_freqs.weight", divisors.numpy())

    model = el.models.load(export(tmp_path, tmp_path / "m.gguf", finish=finish))
    model.save(tmp_path / "saved")
    for got in (model.logits(IDS), peer_output(peer_of(tmp_path / "saved"), IDS)):
        assert_allclose(got, peer_output(peer, IDS), atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").encode("the") == model.tokenizer.encode("the")


@pytest.mark.parametrize("tokenizer", [byte_level, sentence_piece])
def test_the_file_s_tokenizer_and_chat_template(tmp_path, tokenizer):
    source = el.models.load(write_checkpoint(tmp_path, tokenizer=tokenizer))
    model = el.models.load(export(tmp_path, tmp_path / "m.gguf", "BF16", pre="gpt-2"))
    for text in ("", "the cat's  at the</s> hat\n", " ä 你"):
        ids = model.tokenizer.encode(text)
        assert ids == source.tokenizer.encode(text) and model.tokenizer.decode(ids) == source.tokenizer.decode(ids)
    chat = [{"role": "user", "content": "the cat"}]
    assert model.generate(chat, 40) == source.generate(chat, 40)


@pytest.mark.parametrize("options", [["--full"], []], ids=["full", "LoRA"])
def test_fine_tuning_a_quantised_file(tmp_path, options):
    path, data = export(tiny_folder(), tmp_path / "m.gguf", "Q8_0"), tmp_path / "data.txt"
    data.write_text("The weft goes over the warp. " * 2)
    succeed("finetune", path, "--data", data, "--out", tmp_path / "out", "--steps", 60, "--lr", 0.01, *options)
    model = el.models.load(tmp_path / "out") if options else el.models.load(path, adapter=tmp_path / "out")
    assert model.generate("The weft", max_tokens=12).text.startswith(" goes over")


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda w: w.add_string("general.architecture", "gemma"), 'general.architecture = "gemma"'),
        (lambda w: w.add_string("general.type", "adapter"), "general.type"),
        (lambda w: w.add_uint16("split.count", 2), "is one of 2 parts"),
        (lambda w: w.add_expert_count(8), "llama.expert_count = 8"),
        (lambda w: w.add_final_logit_softcapping(8.0), "llama.final_logit_softcapping = 8"),
        (lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "lacks 'rope_factors_long.weight'"),
        (lambda w: w.add_rope_dimension_count(8), "rope.dimension_count = 8"),
        (lambda w: w.add_tokenizer_pre("soprano"), 'tokenizer.ggml.pre = "soprano"'),
        (lambda w: w.add_token_merges(["no such"]), "not a valid tokenizer"),
        (lambda w: w.add_tensor("blk.0.ffn_gate_inp.weight", np.ones(4, np.float32)), "ffn_gate_inp"),
        (lambda w: w.tensors[0].pop("blk.1.ffn_up.weight"), f"lacks the tensor '{UP}'"),
        (lambda w: w.add_head_count_kv(1), r"attn_k.weight' has shape \[32, 64\]"),
    ],
)
def test_a_file_is_refused_by_name(tmp_path, finish, message):
    with pytest.raises(el.CheckpointError, match=message):
        el.models.load(export(tiny_folder(), tmp_path / "m.gguf", finish=finish))


def one_key(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (b"PK" * 20, "not a GGUF file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "more than 65,536"),
        (one_key(struct.pack("<IQ", 8, 2**62)), "header is longer"),
        (one_key(struct.pack("<IIQ", 9, 8, 2**62)), "over 4,000,000 values"),
        (one_key(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "nested"),
    ],
    ids=range(7),
)
def test_a_hostile_header_is_refused(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(el.CheckpointError, match=message):
        el.models.load(tmp_path / "m.gguf")


def test_an_mxfp4_file_is_saved_as_it_was_whatever_follows_its_one_byte_scales(tmp_path):
    source = export(family_folder("llama"), tmp_path / "m.gguf", "MXFP4")
    (up,) = [tensor for tensor in gguf.GGUFReader(source, "r+").tensors if tensor.name == "blk.1.ffn_up.weight"]
    up.data[0, 1] = 0x7C  # with the scale before them, these codes would spell a float16 NaN
    up.data.flush()
    el.models.load(source).save(tmp_path / "saved.gguf")
    before, after = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (source, tmp_path / "saved.gguf")
    )
    assert after == before
