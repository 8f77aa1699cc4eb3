import numpy as np
import pytest

import einloom as el
from tests.support.checkpoints import VOCAB, random_weights, write_checkpoint
from tests.support.models import tiny_folder, tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2**31 - 1}, "at most 1,024"),
        ({"model_type": "mamba"}, 'model_type = "mamba" is not supported; einloom implements "llama"'),
        ({"model_type": None}, "lacks model_type"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures = "),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config = "),
        ({"is_causal": False}, "is_causal = false"),
        ({"sliding_window": 16}, "sliding_window = 16"),
        ({"rope_interleaved": True}, "rope_interleaved = true"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor = 0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters.full_attention = "),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 0}}, "rope_parameters.factor must be a positive"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, 'rope_scaling.type = "dynamic"'),
        ({"rope_scaling": {"type": "linear"}}, "lacks rope_scaling.factor"),
        ({"rope_scaling": LLAMA3}, "high_freq_factor must be above"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "64"}, 'hidden_size must be a positive 32-bit integer, not "64"'),
        ({"hidden_size": 66}, "hidden_size must be an even multiple"),
        ({"head_dim": 15}, "head_dim must be even"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        ({"mlp_bias": "no"}, "mlp_bias must be true or false"),
        ({"num_hidden_layers": 1024}, "lacks the tensor 'model.layers.2.input_layernorm.weight'"),
        ({"attention_bias": True}, "lacks the tensor 'model.layers.0.self_attn.q_proj.bias'"),
        ({"intermediate_size": 100}, r"gate_proj.weight' has shape \[96, 64\].*\[mlp=100, embed=64\]"),
    ],
)
def test_a_config_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(el.CheckpointError, match=message):
        el.models.load(write_checkpoint(tmp_path, random_weights(), **changes))


def test_broken_files_are_named(tmp_path):
    write_checkpoint(tmp_path, random_weights() | {UP: np.zeros((96, 64), np.int32)})
    with pytest.raises(el.CheckpointError, match=f"{UP}' is int32"):
        el.models.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(el.CheckpointError, match=r"model\.safetensors is truncated"):
        el.models.load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(el.CheckpointError, match=r"config\.json is not valid JSON"):
        el.models.load(tmp_path)


def test_an_unknown_precision_is_refused():
    with pytest.raises(el.Error, match="precision must be float32 or bfloat16, not 'float16'"):
        el.models.load(tiny_folder(), precision="float16")


@pytest.mark.parametrize("stored_as", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_is_one_parameter_however_it_is_stored(tmp_path, stored_as):
    weights = random_weights()
    matrix, _ = weights.pop(EMBEDDING), weights.pop(HEAD)
    write_checkpoint(tmp_path, weights | dict.fromkeys(stored_as, matrix), tie_word_embeddings=True)
    params = el.models.load(tmp_path).params
    assert HEAD not in params and params[EMBEDDING].numpy().tobytes() == matrix.tobytes()


@pytest.mark.filterwarnings("error")
def test_unused_tensors_get_a_warning_unless_they_are_known_leftovers(tmp_path):
    leftover = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    assert el.models.load(write_checkpoint(tmp_path / "a", random_weights() | leftover)).params.keys() == {
        *random_weights()
    }
    with pytest.warns(UserWarning, match="no use for 9 stored tensors") as caught:
        el.models.load(write_checkpoint(tmp_path / "b", random_weights(), num_hidden_layers=1))
    assert caught[0].filename == __file__


def test_a_checkpoint_without_a_tokenizer_works_on_ids(tmp_path):
    model = el.models.load(str(write_checkpoint(tmp_path, tokenizer=None)))
    out = model.generate([5], max_tokens=4)
    assert (model.tokenizer, out.text, out.tokens) == (None, "", tiny_model().generate([5], max_tokens=4).tokens)
    for call in (lambda: model.generate("a"), lambda: model.stream([5]), lambda: model.generate([5], stop="a")):
        with pytest.raises(el.CheckpointError, match=r"no tokenizer\.json"):
            call()


def test_config_reads_by_key_or_attribute_and_cannot_be_changed():
    config = tiny_model().config
    assert config["vocab_size"] == config.vocab_size == VOCAB and not hasattr(config, "absent")
    config["architectures"].clear()
    with pytest.raises(AttributeError):
        config.vocab_size = 3
    assert dict(config)["architectures"] == ["LlamaForCausalLM"]
