"""The weights in the GGUF files that `save` and `einloom convert` write. tests/parity runs them in llama.cpp."""

import subprocess
import sys
import warnings

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from benchmarks.gguf_export import export
from einloom._formats.sampling import recommended_sampling
from einloom._quantisers.rows import quantise
from einloom._storage.block_table import FORMATS
from tests.support import ranks
from tests.support.adapters import EMBEDDING, noise, write_lora
from tests.support.checkpoints import CONFIG, VOCAB, random_ids, random_weights, write_checkpoint, write_json
from tests.support.commands import refusal, succeed
from tests.support.gguf_files import metadata_of, tensors_of, types_of
from tests.support.models import tiny_folder, tiny_model
from tests.support.slow import slow_but

IDS = [random_ids(20)]
WIDE = {"hidden_size": 256, "intermediate_size": 512}
UP, Q = "model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
Kind, FileType = gguf.GGMLQuantizationType, gguf.LlamaFileType


def converted(source, path, *options):
    succeed("convert", source, "--out", path, *options)
    return path


def params_of(path):
    with warnings.catch_warnings(action="ignore"):  # of the types that are converted to floats
        return {name: weight.numpy() for name, weight in el.models.load(path).params.items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "kind"), [("float32", "F32"), ("float16", "F16"), ("bfloat16", "BF16")])
def test_floats_keep_their_dtype_and_the_model_its_logits(tmp_path, dtype, kind):
    biases = {"attention_bias": True, "mlp_bias": True}
    model = el.models.load(write_checkpoint(tmp_path, random_weights(CONFIG | biases, dtype), **biases))
    model.save(path := tmp_path / "new folder" / "m.GGuf")
    for name, (type_, shape, _) in tensors_of(path).items():
        assert type_ == (kind if len(shape) == 2 else "F32"), name
    reopened = el.models.load(path)
    assert all(np.array_equal(reopened.params[name], weight) for name, weight in model.params.items())
    assert np.array_equal(reopened.logits(IDS), model.logits(IDS))
    metadata = metadata_of(path)
    assert FileType(metadata["general.file_type"]).name.endswith(f"_{kind}")
    assert (metadata["general.quantization_version"], metadata["general.name"]) == (2, tmp_path.name)


@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 4}, LLAMA3], ids=["linear", "llama3"])
def test_rope_scaling_survives_two_rounds(tmp_path, rope):
    model = el.models.load(write_checkpoint(tmp_path, rope_scaling=rope | {"original_max_position_embeddings": 40}))
    model.save(tmp_path / "first.gguf")
    el.models.load(tmp_path / "first.gguf").save(tmp_path / "second.gguf")
    assert_allclose(el.models.load(tmp_path / "second.gguf").logits(IDS), model.logits(IDS), atol=1e-4)
    assert (tmp_path / "first.gguf").read_bytes() == (tmp_path / "second.gguf").read_bytes()


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k"])
def test_converting_labels_the_mix_and_is_repeatable(tmp_path, quantize):
    path = converted(write_checkpoint(tmp_path, **WIDE), tmp_path / "m.gguf", "--quantize", quantize)
    assert metadata_of(path)["general.file_type"] == FileType[f"MOSTLY_{quantize.upper()}"]
    for options in ([], ["--quantize", quantize], ["--quantize", "q8_0"]):  # none of which may widen or round again
        assert converted(path, tmp_path / "again.gguf", *options).read_bytes() == path.read_bytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("quantize", slow_but(["q4_0", "q4_k_m", "q5_k_m"], "q4_k_m"))
def test_loading_quantises_as_converting_does_and_saving_keeps_the_blocks(tmp_path, quantize):
    folder = write_checkpoint(tmp_path, **WIDE | {"intermediate_size": 96})
    wanted = converted(folder, tmp_path / "converted.gguf", "--quantize", quantize).read_bytes()
    model = el.models.load(folder, quantize)
    model.save(tmp_path / "fresh.gguf")
    logits = model.logits(IDS)  # which rearranges the blocks for the kernels
    model.save(tmp_path / "used.gguf")
    assert (tmp_path / "fresh.gguf").read_bytes() == (tmp_path / "used.gguf").read_bytes() == wanted
    assert np.array_equal(el.models.load(tmp_path / "used.gguf").logits(IDS), logits)


def test_a_users_own_blocks_are_kept_if_they_run_along_the_rows(tmp_path):
    model = tiny_model()
    own = {UP: el.quantize(model.params[UP], "q5_1", "embed"), Q: el.quantize(model.params[Q], "q4_0", "q_dim")}
    model.with_params(model.params | own).save(path := tmp_path / "m.gguf")
    assert [types_of(path)[f"blk.{name}.weight"] for name in ("1.ffn_up", "0.attn_q")] == ["Q5_1", "F32"]
    assert all(np.array_equal(params_of(path)[name], weight) for name, weight in own.items())


def test_blocks_that_loading_could_not_fill_are_not_saved(tmp_path):
    weights = random_weights()
    weights[UP][7, 35] = 1e12
    with pytest.raises(el.CheckpointError, match=f"'{UP}' has weights in row 7 that .* were too large for q8_0"):
        el.models.load(write_checkpoint(tmp_path, weights), "q8_0").save(tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_converting_narrows_a_quantised_file(tmp_path):
    wide = converted(write_checkpoint(tmp_path, **WIDE), tmp_path / "wide.gguf", "--quantize", "q8_0")
    narrow = converted(wide, tmp_path / "narrow.gguf", "--quantize", "q4_k_m")
    assert tensors_of(narrow)["blk.1.ffn_up.weight"][2] == quantise(params_of(wide)[UP], FORMATS["q4_k"]).tobytes()
    assert metadata_of(narrow)["general.file_type"] == FileType.MOSTLY_Q4_K_M


@pytest.mark.parametrize("kind", ["Q4_1", "MXFP4", "TQ2_0"])
def test_types_that_we_cannot_make_are_copied(tmp_path, kind):
    source = export(write_checkpoint(tmp_path, **WIDE), tmp_path / "source.gguf", kind)
    with warnings.catch_warnings(action="ignore"):
        model = el.models.load(source)
        model.save(tmp_path / "m.gguf")
        assert tensors_of(tmp_path / "m.gguf") == tensors_of(source)
        model.with_params(model.params | {UP: model.params[UP] + 1}).save(tmp_path / "m.gguf")
    assert np.array_equal(params_of(tmp_path / "m.gguf")[UP], params_of(source)[UP] + 1)


def test_an_adapter_is_merged_before_quantising(tmp_path):
    adapter = write_lora(tmp_path / "adapter")
    model = el.models.load(tiny_folder(), adapter=adapter)
    model.save(tmp_path / "floats.gguf")
    assert_allclose(el.models.load(tmp_path / "floats.gguf").logits(IDS), model.logits(IDS), atol=1e-3)
    succeed("merge", tiny_folder(), adapter, "--out", tmp_path / "merged")
    direct = converted(tiny_folder(), tmp_path / "direct.gguf", "--adapter", adapter, "--quantize", "q4_0")
    assert tensors_of(direct) == tensors_of(converted(tmp_path / "merged", tmp_path / "m.gguf", "--quantize", "q4_0"))


@pytest.mark.parametrize(
    ("kind", "afterwards"), [("Q4_0", "Q4_0"), ("Q5_1", "Q5_1"), ("Q4_1", "Q5_1"), ("MXFP4", "Q5_0")]
)
def test_only_the_blocks_that_an_adapter_changes_are_made_again(tmp_path, kind, afterwards):
    source, adapter = export(tiny_folder(), tmp_path / "source.gguf", kind), write_lora(tmp_path / "adapter")
    with warnings.catch_warnings(action="ignore"):
        el.models.load(source, adapter=adapter).save(tmp_path / "m.gguf")
    before, after = tensors_of(source), tensors_of(tmp_path / "m.gguf")
    assert {name for name in before if before[name] != after[name]} == {"blk.0.attn_q.weight", "blk.1.attn_q.weight"}
    merged = params_of(source)[Q] + noise(64, 2) @ noise(2, 64)
    wanted = gguf.dequantize(gguf.quantize(merged, Kind[afterwards]), Kind[afterwards])
    assert after["blk.0.attn_q.weight"][0] == afterwards
    assert_allclose(params_of(tmp_path / "m.gguf")[Q], wanted, atol=1e-3)


def test_a_tied_head_is_written_once_unless_an_adapter_unties_it(tmp_path):
    folder = write_checkpoint(tmp_path / "base", tie_word_embeddings=True)
    source = converted(folder, tmp_path / "tied.gguf", "--quantize", "q8_0")
    assert "output.weight" not in types_of(source)
    factors = {"lm_head.lora_A.weight": noise(2, 64), "lm_head.lora_B.weight": noise(VOCAB, 2)}
    adapter = write_lora(tmp_path / "adapter", tensors=factors, target_modules=["q_proj", "lm_head"])
    written = tensors_of(converted(source, tmp_path / "m.gguf", "--adapter", adapter))
    assert written["token_embd.weight"] == tensors_of(source)["token_embd.weight"]
    assert written["output.weight"][0] == "Q8_0"
    wanted = params_of(source)[EMBEDDING] + noise(VOCAB, 2) @ noise(2, 64)
    assert_allclose(params_of(tmp_path / "m.gguf")["lm_head.weight"], wanted, atol=0.01)


def test_a_model_is_saved_over_its_own_file_and_goes_on_working(tmp_path):
    tiny_model().save(path := tmp_path / "m.gguf")
    model = el.models.load(path)
    doubled = model.with_params(model.params | {UP: model.params[UP] * 2})
    doubled.save(path)
    assert np.array_equal(el.models.load(path).logits(IDS), doubled.logits(IDS))
    path.unlink()
    model.save(path)
    assert np.array_equal(el.models.load(converted(path, path)).logits(IDS), tiny_model().logits(IDS))


def test_a_folder_with_the_suffix_stays_a_folder(tmp_path):
    (tmp_path / "m.gguf").mkdir()
    tiny_model().save(tmp_path / "m.gguf")
    assert (tmp_path / "m.gguf" / "model.safetensors").is_file()


def test_shards_write_the_blocks_of_the_whole(tmp_path):
    folder = write_checkpoint(tmp_path, **WIDE)
    model = el.models.load(folder, "q4_k_m", shards=2)
    model.generate([5], 2)
    model.save(tmp_path / "m.gguf")
    assert tensors_of(tmp_path / "m.gguf") == tensors_of(converted(folder, tmp_path / "w.gguf", "--quantize", "q4_k_m"))


def test_shards_and_ranks_write_the_same_file(tmp_path):
    tiny_model().save(tmp_path / "whole.gguf")
    model = el.models.load(tiny_folder(), shards=2)
    model.generate([5], 2)
    model.save(tmp_path / "threads.gguf")
    program = ranks.script(f"""
        model = el.models.load({str(tiny_folder())!r}, shards=2)
        model.generate([5], 2)
        split = el.jit(lambda weight: weight * 1, shard={{"mlp": 2}})(model.params[{UP!r}])
        model.with_params(model.params | {{{UP!r}: split}}).save({str(tmp_path / "ranks.gguf")!r})
    """)
    ranks.succeed(program, program)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1 and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("value", "quantize", "changes", "message"),
    [
        (np.nan, "q4_k_m", WIDE, "has the weight nan in row 7, which q4_k cannot hold; the weights are damaged"),
        (-np.inf, "q8_0", {}, "has the weight -inf in row 7, which q8_0 cannot hold"),
        (1e9, "q6_k", WIDE, "has the weight 1e+09 in row 7, which q6_k cannot hold; write the model without"),
        (1e5, "q4_0", {"hidden_size": 40}, "has the weight 100000 in row 7, which float16 cannot hold"),
    ],
)
def test_a_weight_that_cannot_be_held_is_named_and_the_old_file_stays(tmp_path, value, quantize, changes, message):
    weights = random_weights(CONFIG | changes, np.float32)
    weights[UP][7, 35] = value
    folder, path = write_checkpoint(tmp_path / "in", weights, **changes), tmp_path / "m.gguf"
    path.write_text("precious")
    assert f"'{UP}' {message}" in refusal("convert", folder, "--out", path, "--quantize", quantize)
    assert path.read_text() == "precious" and sorted(tmp_path.iterdir()) == [folder, path]


def test_a_failed_write_gives_its_cause_and_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m.gguf").write_text("precious")
    limited = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); import einloom._cli.main as m"
    )
    arguments = ["convert", tiny_folder(), "--out", path]
    done = subprocess.run([sys.executable, "-c", f"{limited}; m.main()", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, f"einloom: cannot write {path}: File too large\n")
    assert path.read_text() == "precious" and list(tmp_path.iterdir()) == [path]


def test_the_command_reports_on_stderr(tmp_path):
    done = succeed("convert", tiny_folder(), "--out", tmp_path / "m.gguf")
    assert done.stdout == "" and "tensor 21/21" in done.stderr and f"Wrote {tmp_path / 'm.gguf'}" in done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gpt_neox", "rope_theta": 1e4},
            "it is a gpt_neox model, and einloom writes llama, qwen2, qwen3",
        ),
        ({"model_type": "bert"}, "it is a bert model"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias, which llama.cpp cannot load for qwen3"),
        ({"model_type": "qwen2", "head_dim": 32}, "head_dim times its num_attention_heads"),
        ({"model_type": "qwen2", "rope_scaling": LLAMA3}, "rope_type scales each frequency"),
    ],
)
def test_an_architecture_is_refused_from_its_config_alone(tmp_path, changes, message):
    write_json(tmp_path / "config.json", CONFIG | {"architectures": []} | changes)
    assert message in refusal("convert", tmp_path, "--out", tmp_path / "m.gguf")


def test_bad_options_are_refused(tmp_path):
    (tmp_path / "folder.gguf").mkdir()
    command = "convert", tiny_folder(), "--out"
    assert "must name a .gguf file" in refusal(*command, tmp_path / "model.safetensors")
    assert "is a folder" in refusal(*command, tmp_path / "folder.gguf")
    assert "quantize must be q8_0, q4_0, q4_k_m" in refusal(*command, tmp_path / "m.gguf", "--quantize", "q2_k")
    assert list(tmp_path.iterdir()) == [tmp_path / "folder.gguf"]


@pytest.mark.parametrize(
    ("config", "stored"),
    [
        ({"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": "none"}, {"temp": 0.6, "top_k": 20, "top_p": 1.0}),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}, {"temp": 0.0, "penalty_repeat": 1.1}),
    ],
)
def test_a_file_keeps_the_models_defaults_for_sampling(tmp_path, config, stored):
    write_json(write_checkpoint(tmp_path) / "generation_config.json", config)
    fields = gguf.GGUFReader(path := converted(tmp_path, tmp_path / "m.gguf")).fields
    written = {key.rpartition(".")[2]: field.contents() for key, field in fields.items() if ".sampling." in key}
    assert written == pytest.approx(stored) and list(map(type, written.values())) == list(map(type, stored.values()))
    read = recommended_sampling(el.models.load(path)._checkpoint.settings("generation_config.json").values)
    assert read == recommended_sampling(config | {"min_p": None})
