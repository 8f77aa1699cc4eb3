"""What would change an adapter's meaning is refused by name."""

import pytest

import einloom as el
from tests.support.adapters import noise, write_lora
from tests.support.models import tiny_folder

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            ("init_lora_weights", name)
            for name in ["pissa", "pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga", "new"]
        ),
        *((key, {}) for key in ("arrow_config", "kasa_config", "monteclora_config", "use_bdlora")),
        *((key, True) for key in ("use_dora", "use_qalora", "lora_bias", "a_later_switch")),
        *((key, [1]) for key in ("alora_invocation_tokens", "trainable_token_indices")),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("megatron_config", {"tensor_model_parallel_size": 2}),
        ("bias", "some"),
        ("peft_type", "ADALORA"),
        ("task_type", "TOKEN_CLS"),
    ],
)
def test_an_option_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(el.CheckpointError, match=f"{key} = .* is not supported"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path, **{key: value}))


def test_an_adapter_for_classifying_needs_a_head(tmp_path):
    with pytest.raises(el.CheckpointError, match=r"makes no classifier .* has no 'score\.weight'"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path, task_type="SEQ_CLS"))


@pytest.mark.parametrize("end", ["lora_magnitude_vector", "lora_B.bias", "lora_diag", "lora_embedding_A"])
def test_a_tensor_is_refused_by_name(tmp_path, end):
    with pytest.raises(el.CheckpointError, match=f"q_proj.{end}'"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path, tensors={f"{QUERY}.{end}": noise(64)}))


def test_two_tensors_for_one_weight_are_refused(tmp_path):
    tensors = {f"{QUERY}.weight": noise(64, 64), f"{QUERY}.base_layer.weight": noise(64, 64, seed=1)}
    with pytest.raises(el.CheckpointError, match="for one weight"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path, tensors=tensors))


def test_modules_to_save_matches_whole_parts_of_a_name(tmp_path):
    final, inner = {"model.norm.weight": noise(64)}, {"model.layers.0.input_layernorm.weight": noise(64)}
    for tensors in (final, final | inner):  # the second as earlier versions of PEFT wrote it
        adapter = write_lora(tmp_path, tensors=tensors, modules_to_save=["norm", "proj_x", "_proj"])
        trained = el.models.load(tiny_folder(), adapter=adapter)._adapter.trained
        assert {name for name in trained if "lora" not in name} == set(tensors)
    with pytest.raises(el.CheckpointError, match=r"lacks 'base_model\.model\.model\.norm\.weight'"):
        el.models.load(tiny_folder(), adapter=write_lora(tmp_path, tensors=inner, modules_to_save=["norm"]))
