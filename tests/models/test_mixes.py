"""Which block format each matrix gets. tests/parity/test_gguf_writing.py holds the mixes to llama.cpp's."""

from collections import Counter
from types import SimpleNamespace

import pytest

import einloom as el
from einloom._formats.config import Settings
from einloom.models._quantising import choose_formats, quantised_as
from einloom.models._registry import read_architecture
from tests.support.checkpoints import CONFIG, write_json

WIDE = CONFIG | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP, DOWN = "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.down_proj.weight"


def architecture_of(config):
    return read_architecture(Settings(config, "config.json"))


def formats_of(config, quantize, stored=None):
    tensors = {name: SimpleNamespace(block_format=format_) for name, format_ in (stored or {}).items()}
    return {name: how.format for name, how in choose_formats(architecture_of(config), quantize, tensors).items()}


@pytest.mark.parametrize(
    ("quantize", "embedding", "head", "counts"),
    [
        ("q8_0", "q8_0", "q8_0", {"q8_0": 58}),
        ("q4_0", "q8_0", "q8_0", {"q8_0": 2, "q4_0": 56}),
        ("q4_k_m", "q4_k", "q6_k", {"q6_k": 9, "q4_k": 49}),
        ("q5_k_m", "q5_k", "q6_k", {"q6_k": 9, "q5_k": 49}),
        ("q6_k", "q6_k", "q6_k", {"q6_k": 58}),
    ],
)
def test_each_mix(quantize, embedding, head, counts):
    formats = formats_of(WIDE, quantize)
    assert (formats[EMBEDDING], formats[HEAD], Counter(formats.values())) == (embedding, head, counts)
    tied = formats_of(WIDE | {"tie_word_embeddings": True}, quantize)
    assert tied[EMBEDDING] == head and HEAD not in tied


def test_rows_that_fit_no_long_block_get_short_ones_or_stay_floats():
    formats = formats_of(WIDE | {"hidden_size": 96, "intermediate_size": 40}, "q4_k_m")
    assert (formats[UP], formats[HEAD], DOWN in formats) == ("q5_0", "q8_0", False)


@pytest.mark.parametrize(
    ("config", "counts"),
    [
        ({"model_type": "gpt2", "n_embd": 256, "n_layer": 8, "n_head": 4}, {"q6_k": 9, "q4_k": 24}),
        (WIDE | {"model_type": "gpt_neox", "architectures": [], "rope_theta": 1e4}, {"q6_k": 9, "q4_k": 25}),
        (WIDE | {"model_type": "bert", "architectures": []}, {"q6_k": 9, "q4_k": 40}),
        (WIDE | {"model_type": "vit", "architectures": ["ViTForImageClassification"]}, {"q6_k": 9, "q4_k": 40}),
    ],
    ids=["gpt2", "gpt_neox", "bert", "vit"],
)
def test_every_family_has_the_mix(config, counts):
    assert Counter(formats_of({"vocab_size": 300} | config, "q4_k_m").values()) == counts


@pytest.mark.parametrize(
    ("stored", "quantize", "held"),
    [
        ("q8_0", "q4_k_m", "q4_k"),
        ("q2_k", "q4_k_m", "q2_k"),
        ("q4_k", "q8_0", "q4_k"),
        ("q4_0", "q4_k_m", "q4_0"),
        ("q4_k", "q4_0", "q4_k"),
        ("iq4_xs", None, "iq4_xs"),
    ],
)
def test_a_stored_format_is_only_ever_narrowed(stored, quantize, held):
    assert formats_of(WIDE, quantize, {UP: stored})[UP] == held


@pytest.mark.parametrize(("quantize", "step"), [(None, 1), ("q4_0", 32), ("q6_k", 256)])
def test_shards_are_cut_between_blocks(quantize, step):
    architecture = architecture_of(WIDE)
    assert quantised_as(architecture, choose_formats(architecture, quantize, {})).split_axes["mlp"] == step


def test_the_plan_counts_the_bytes_of_the_mix(tmp_path):
    write_json(tmp_path / "config.json", WIDE | {"intermediate_size": 768, "num_hidden_layers": 1})
    plan = el.parallel.Plan.for_model(tmp_path, 2, "q4_k_m")
    assert (plan.dtype, sorted(plan.parts["blk.0.ffn_down"][1])) == ("q4_k and q6_k", [256, 512])
    q4_k_blocks, q6_k_blocks = 272 + 256 + 128 + 256 + 2 * 768, 272 + 128 + 768
    norms = 3 * 256 * 2
    assert el.parallel.Plan.for_model(tmp_path, 1, "q4_k_m").weights == (144 * q4_k_blocks + 210 * q6_k_blocks + norms,)
