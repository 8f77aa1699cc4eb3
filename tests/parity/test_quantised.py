"""Models whose weights are quantised on load."""

import json

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.commands import refusal, succeed
from tests.support.families import (
    FAMILIES,
    compiled_output,
    distance,
    family_folder,
    inputs_of,
    peer_of,
    peer_output,
    smooth_folder,
    torch,
    write_family,
)
from tests.support.slow import in_turn

RECURRENT = ("qwen3_5", "qwen3_5_moe", "lfm2")
FORMATS = ("q8_0", "q4_0")
each_format = pytest.mark.parametrize("format_", FORMATS)


def rounded(matrix, format_):
    kind = gguf.GGMLQuantizationType[format_.upper()]
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(matrix), kind), kind)


@each_format
def test_weights_read_back_as_ggml_rounds_them(tmp_path, format_):
    folder = write_family(tmp_path, "gpt2", n_inner=40)
    plain, model = el.models.load(folder).params, el.models.load(folder, quantize=format_)
    model.logits([[1, 2]])
    for name, weight in model.params.items():
        wanted = plain[name].numpy()
        if name.endswith("wte.weight"):
            wanted = rounded(wanted, "q8_0")
        elif name.endswith(("c_attn.weight", "attn.c_proj.weight", "c_fc.weight")):  # 40 inputs fill no block
            wanted = rounded(wanted.T, format_).T
        assert weight.dtype == np.float32 and np.array_equal(weight, wanted), name


@pytest.mark.parametrize(("family", "format_"), in_turn([name for name in FAMILIES if name not in RECURRENT], FORMATS))
def test_outputs_differ_from_the_dequantised_model_s_only_by_the_rounding_of_activations(family, format_):
    model, inputs = el.models.load(smooth_folder(family), quantize=format_), inputs_of(family)
    exact = model.apply({name: el.tensor(weight) for name, weight in model.params.items()}, inputs)
    # Each product rounds its input to 1/254 of a block's largest, about 0.5% of a typical value.
    assert 0 < (rounding := distance(compiled_output(model, inputs), exact)) < 0.03
    # The reference rounds too, and differs only where a last bit sends a value to the next step.
    assert distance(compiled_output(model, inputs), model.apply(model.params, inputs)) < rounding / 2
    sharded = el.models.load(smooth_folder(family), quantize=format_, shards=2)
    assert distance(compiled_output(sharded, inputs), exact) < 0.03


@each_format
@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_magnify_that_rounding_as_they_do_in_transformers(tmp_path, family, format_):
    """They multiply three projections together, so the peer is made to round too. Its experts take no hook."""

    def round_rows(_, arguments):
        runs = arguments[0].unflatten(-1, (-1, 32))
        step = runs.abs().amax(-1, keepdim=True) / 127
        return ((runs / step).round() * step).flatten(-2)

    model, inputs = el.models.load(smooth_folder(family), quantize=format_), inputs_of(family)
    model.save(tmp_path)
    exact = peer_output(peer := peer_of(tmp_path), inputs)
    for name, module in peer.named_modules():
        if isinstance(module, torch.nn.Linear) and not name.endswith("shared_expert_gate"):
            module.register_forward_pre_hook(round_rows)
    rounding = distance(peer_output(peer, inputs), exact)
    sharded = el.models.load(smooth_folder(family), quantize=format_, shards=2)
    for own in (model, sharded):
        assert distance(compiled_output(own, inputs), exact) == pytest.approx(rounding, rel=0.2)
    assert distance(compiled_output(model, inputs), model.apply(model.params, inputs)) < rounding / 2


@each_format
def test_shards_hold_the_blocks_that_the_plan_says(format_):
    model = el.models.load(family_folder("llama"), quantize=format_, shards=2)
    model.generate([5], max_tokens=2)
    plan = json.loads(succeed("plan", family_folder("llama"), "--shards", 2, "--quantize", format_, "--json").stdout)
    assert next(layer["sizes"] for layer in plan["layers"] if layer["name"] == "blk.0.ffn_down") == [32, 64]
    held = np.zeros(2)
    for weight in model.params.values():
        if weight.ndim == 1:
            held += weight.size * 4
        else:
            layouts = [part.host_bytes().layout for part in weight._value.stored().parts[1]]
            held += [x.outputs * x.depth // 32 * {"q8_0": 34, "q4_0": 18}[x.encoding.format.name] for x in layouts]
    assert held.tolist() == [shard["weight_bytes"] for shard in plan["memory"]]


@each_format
def test_lora_gradients_on_a_quantised_base(format_):
    model = el.models.load(family_folder("qwen2"), quantize=format_)._with_new_adapter(4, 8, ["all-linear"], 0)
    factors = {name: weight + 0.01 for name, weight in model.params.items() if "lora" in name}
    gradient = el.grad(lambda factors, rest: model.loss(rest | factors, inputs_of("qwen2")))
    got, wanted = el.jit(gradient)(factors, model.params), gradient(factors, model.params)
    assert distance(*(np.concatenate([x[name].numpy().ravel() for name in factors]) for x in (got, wanted))) < 0.05


def test_fine_tuning_learns_and_resumes_only_in_its_format(tmp_path):
    (tmp_path / "data.txt").write_text("The weft goes over the warp. " * 2)
    run = "finetune", family_folder("llama"), "--data", tmp_path / "data.txt", "--out", tmp_path / "out", "--resume"
    succeed(*run, "--quantize", "q4_0", "--steps", 40, "--lr", 0.01)
    losses = [json.loads(line)["loss"] for line in (tmp_path / "out" / "log.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 10
    model = el.models.load(family_folder("llama"), quantize="q4_0", adapter=tmp_path / "out")
    assert model.generate("The weft", max_tokens=12).text.startswith(" goes over")
    assert "the model is not the one" in refusal(*run, "--steps", 50)
    assert "--quantize does not apply" in refusal(*run, "--full", "--quantize", "q8_0")


def test_saving_writes_the_rounded_weights(tmp_path):
    model = el.models.load(family_folder("llama"), quantize="q4_0")
    model.save(tmp_path)
    el.tree.map(assert_allclose, el.models.load(tmp_path).params, model.params)


@pytest.mark.parametrize("format_", ["q4_k", "", True, ["q8_0"]])
def test_another_format_is_refused(format_):
    with pytest.raises(el.Error, match="quantize must be q8_0, q4_0, q4_k_m, q5_k_m or q6_k"):
        el.models.load(family_folder("llama"), quantize=format_)
