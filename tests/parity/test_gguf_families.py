"""Each family's GGUF files, both ways: llama.cpp's converter into einloom, and einloom into llama.cpp."""

import json
import shutil
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import einloom as el
from benchmarks.gguf_export import requantise
from benchmarks.llama_cpp_converter import Conversion, convert
from einloom._formats.gguf.file import read_gguf_file
from tests.support.adapters import tokenizer_with, write_files
from tests.support.checkpoints import VOCAB
from tests.support.families import CONTEXT, distance, inputs_of, peer_of, peer_output, write_family
from tests.support.gguf_families import VARIANTS, WIDE, write_variant
from tests.support.gguf_files import rewritten, tensor_in, tensors_of
from tests.support.llama_cpp_peer import peer_logits

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp does not apply the sliding_window")

IDS = inputs_of("llama")
# Its converter leaves these out, or spells them wrongly.
NOT_CONVERTED = ("llama with LongRoPE", "mistral with a window", "gemma3 with another pattern", "gemma4 without a cap")
NOT_CONVERTED += ("qwen3 with YaRN's own magnitude",)
CONVERTED = [name for name in VARIANTS if name not in NOT_CONVERTED]
FUSING = "--fuse-qkv", "--fuse-gate-up-exps"
FUSED = ["llama", "qwen2", "qwen3_5_moe", "gemma4"]
# It makes these up from the folder's name, or is told them.
OF_THE_CONVERTER = "general.name", "general.size_label", "general.version", "tokenizer.ggml.pre"
FLOAT32_CACHE = {"type_k": 0, "type_v": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each has the converter's theirs.gguf, unless that could not stand for the model."""
    root = tmp_path_factory.mktemp("families")
    made = {name: write_variant(root / str(number), name) for number, name in enumerate(VARIANTS)}
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"unk_token": "<unk>", "pad_token": "<unk>"}
    tokenizer = tokenizer_with("<last>", VOCAB - 1)  # it drops the rows of Gemma's embedding that have no token
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings, "chat_template.jinja": "{{ messages }}"}
    for folder in made.values():
        write_files(folder, files)
    conversions = [Conversion(made[name], made[name] / "theirs.gguf") for name in CONVERTED]
    convert(conversions + [Conversion(made[name], made[name] / "fused.gguf", options=FUSING) for name in FUSED])
    return made


def saved(source, path, **options):
    el.models.load(source, **options).save(path)
    return path


def types_of(path):
    return {name: tensor.dtype_code for name, tensor in read_gguf_file(path).tensors.items()}


@pytest.mark.parametrize("variant", CONVERTED)
def test_the_converters_file_is_the_checkpoint(folders, tmp_path, variant):
    model, source = el.models.load(folders[variant] / "theirs.gguf"), el.models.load(folders[variant])
    wanted = peer_output(peer_of(folders[variant]), IDS)
    assert_allclose(model.apply(model.params, IDS), wanted, atol=3e-4)
    assert model._params.keys() == source._params.keys()
    for name, weight in source._params.items():
        assert_allclose(model._params[name], weight, atol=2e-7, err_msg=name)
    model.save(tmp_path / "saved")
    assert_allclose(peer_output(peer_of(tmp_path / "saved"), IDS), wanted, atol=3e-4)


@pytest.mark.parametrize("variant", FUSED)
def test_fused_tensors_are_the_same_model(folders, variant):
    fused, plain = (el.models.load(folders[variant] / name) for name in ("fused.gguf", "theirs.gguf"))
    assert types_of(folders[variant] / "fused.gguf") != types_of(folders[variant] / "theirs.gguf")
    assert fused.config == plain.config and fused.params.keys() == plain.params.keys()
    assert all(np.array_equal(weight, plain.params[name]) for name, weight in fused.params.items())


@pytest.mark.parametrize("variant", CONVERTED)
def test_we_write_what_the_converter_does(folders, tmp_path, variant):
    ours, theirs = saved(folders[variant], tmp_path / "ours.gguf"), folders[variant] / "theirs.gguf"
    found, wanted = tensors_of(ours), tensors_of(theirs)
    assert tensors_of(saved(theirs, tmp_path / "again.gguf")) == wanted
    for name in [name for name in wanted if name.endswith(("rope_freqs.weight", "ssm_a"))]:  # which are computed
        assert_allclose(*(np.frombuffer(side.pop(name)[2], np.float32) for side in (found, wanted)), rtol=1e-6)
    assert found.keys() == wanted.keys() and [name for name in wanted if found[name] != wanted[name]] == []
    found, wanted = read_gguf_file(ours).metadata, read_gguf_file(theirs).metadata
    wanted = {key: value for key, value in wanted.items() if key not in OF_THE_CONVERTER}
    assert {key: found.get(key) for key in wanted} == wanted


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_gives_the_models_logits(folders, tmp_path, variant):
    model = el.models.load(folders[variant])
    model.save(path := tmp_path / "m.gguf")
    wanted = model.apply(model.params, IDS).numpy()
    reopened = el.models.load(path)
    assert_allclose(reopened.apply(reopened.params, IDS), wanted, atol=1e-4)
    length = 12 if variant.endswith("with a window") else CONTEXT  # which llama.cpp does not apply
    # It takes GELU from a table of float16.
    assert distance(peer_logits(path, IDS[0, :length].tolist(), **FLOAT32_CACHE), wanted[0, :length]) < 0.003


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """For each family, a folder that also has the model as whole.gguf, and llama.cpp's Q4_K_M.gguf of that."""
    made = {}

    def folder_of(name):
        if name not in made:
            family, changes = WIDE[name]
            made[name] = folder = write_family(tmp_path_factory.mktemp("wide"), family, **changes)
            requantise(saved(folder, folder / "whole.gguf"), folder / "Q4_K_M.gguf", "Q4_K_M")
        return made[name]

    return folder_of


@pytest.mark.parametrize("name", WIDE)
def test_each_tensor_has_the_type_that_llama_cpp_gives_it(wide, tmp_path, name):
    folder = wide(name)
    model = el.models.load(folder)
    for mix in ("Q4_K_M", "Q5_K_M", "Q8_0"):
        theirs = folder / f"{mix}.gguf"
        theirs = theirs if theirs.exists() else requantise(folder / "whole.gguf", theirs, mix)
        export = model._as_gguf(mix.lower())
        assert {tensor.name: tensor.dtype_code for tensor in export.tensors} == types_of(theirs), mix
        assert export.metadata["general.file_type"] == read_gguf_file(theirs).metadata["general.file_type"]


@pytest.mark.parametrize("name", WIDE)
def test_a_quantised_file_keeps_its_blocks(wide, tmp_path, name):
    theirs = wide(name) / "Q4_K_M.gguf"
    with warnings.catch_warnings(action="error"):
        model = el.models.load(theirs)
    exact = requantise(theirs, tmp_path / "exact.gguf", "F32", again=True)
    for key, weight in el.models.load(exact).params.items():
        assert np.array_equal(model.params[key].numpy().reshape(weight.shape), weight), key
    model.save(tmp_path / "m.gguf")
    found, wanted = ({n: (t[0], t[2]) for n, t in tensors_of(path).items()} for path in (tmp_path / "m.gguf", theirs))
    assert found.keys() == wanted.keys() and [name for name in wanted if found[name] != wanted[name]] == []


@pytest.mark.parametrize("shards", [1, 2])
def test_blocks_in_the_files_order_run_in_the_engine(wide, tmp_path, shards):
    """Qwen3.5's out_proj has them, and block 0's gates differ in type from its `up`."""
    folder, gates = wide("qwen3_5_moe"), "blk.0.ffn_gate_exps.weight"
    other = requantise(folder / "whole.gguf", tmp_path / "other.gguf", "Q5_K_M")
    path = rewritten(folder / "Q4_K_M.gguf", tmp_path / "m.gguf", tensors={gates: tensor_in(other, gates)})
    model, ids = el.models.load(path, shards=shards), IDS[0].tolist()
    assert model.params["model.layers.0.linear_attn.out_proj.weight"].ndim == 4
    floats = el.models.load(requantise(path, tmp_path / "floats.gguf", "F32", again=True))
    exact = floats.apply(floats.params, [ids])[0].numpy()
    # Both round their rows to 8 bits, which now and then gives a token other experts.
    ours, theirs = (
        np.median(np.linalg.norm(x - exact, axis=1)) for x in (model.logits([ids])[0].numpy(), peer_logits(path, ids))
    )
    assert ours < 1.2 * theirs
    if shards == 1:
        assert_allclose(peer_output(peer_of(saved(path, tmp_path / "saved")), [ids])[0], exact, atol=3e-4)


def test_gpt_oss_keeps_its_mxfp4(tmp_path):
    folder, rng = write_variant(tmp_path / "source", "gpt_oss"), np.random.default_rng(0)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        weights[f"{name}_scales"] = rng.integers(120, 123, (experts, outputs, inputs // 32), np.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    convert([Conversion(write_files(folder, {"config.json": config}), theirs := tmp_path / "theirs.gguf")])

    ours = saved(folder, tmp_path / "ours.gguf")
    assert tensors_of(ours) == tensors_of(theirs) and types_of(ours)["blk.1.ffn_up_exps.weight"] == "MXFP4"
    assert len({read_gguf_file(path).metadata["general.file_type"] for path in (ours, theirs)}) == 1
    again = load_file(saved(theirs, tmp_path / "saved") / "model.safetensors")
    assert again.keys() == weights.keys() and all(np.array_equal(again[name], weights[name]) for name in weights)


def test_a_block_that_predicts_a_further_token_is_left_out(folders, tmp_path):
    folder = shutil.copytree(folders["qwen3_5"], tmp_path / "source")
    weights, attention = load_file(folder / "model.safetensors"), "model.layers.1."
    weights |= {name.replace(attention, "mtp.layers.0."): x.copy() for name, x in weights.items() if attention in name}
    weights |= {f"mtp.{norm}.weight": np.ones(128, np.float32) for norm in ("pre_fc_norm_hidden", "norm")}
    save_file(weights | {"mtp.fc.weight": np.ones((128, 256), np.float32)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    convert([Conversion(write_files(folder, {"config.json": config}), path := tmp_path / "m.gguf")])
    assert "blk.3.nextn.eh_proj.weight" in types_of(path)
    assert tensors_of(saved(path, tmp_path / "again.gguf")) == tensors_of(folders["qwen3_5"] / "theirs.gguf")
