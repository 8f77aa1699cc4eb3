import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.checkpoints import random_ids, write_checkpoint
from tests.support.commands import succeed
from tests.support.models import tiny_folder, tiny_model
from tests.support.sharding import collectives, partitioned
from tests.support.slow import slow_but

IDS = np.array([random_ids(9), random_ids(9, seed=1)])
AXES = ["kv_heads", "mlp", "vocab"]


@pytest.mark.parametrize("shards", [2, 3, 5])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_two_all_reduces_a_block_each_way_and_nothing_gathered(tmp_path, shards, kv_heads):
    options = {"num_key_value_heads": kv_heads, "num_hidden_layers": 3, "attention_bias": True, "mlp_bias": True}
    model, hidden = el.models.load(write_checkpoint(tmp_path, **options)), ("all_reduce", (2, 9, 64))
    forward = partitioned(lambda p: model.apply(p, IDS), [model.params], AXES, shards)
    assert collectives(forward.graph) == {hidden: 2 * 3 + 1}  # and one for the embedding
    assert sum(cut is not None for cut in forward.inputs) == 3 * (7 + 5) + 2
    params = {name: weight.astype("float32") for name, weight in model.params.items()}
    both = partitioned(el.grad(lambda p: model.apply(p, IDS).sum()), [params], AXES, shards)
    assert collectives(both.graph) == {hidden: 2 * (2 * 3 + 1)} and both.outputs[: len(params)] == both.inputs


@pytest.mark.parametrize("shards", slow_but([2, 3, 4, 5], 3))
def test_logits_and_gradients(shards):
    model = el.models.load(tiny_folder(), shards=shards)
    assert_allclose(model.logits(IDS), tiny_model().logits(IDS), atol=1e-4)
    params, f = {name: weight.astype("float64") for name, weight in model.params.items()}, el.value_and_grad(model.loss)
    got = el.jit(f, shard=dict.fromkeys(AXES, shards))(params, IDS)
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), got, f(params, IDS))


def test_batches_that_grow_their_cache_and_sample():
    prompts, sharded = (
        [random_ids(3), random_ids(1100, seed=1), random_ids(20, seed=2)],
        el.models.load(tiny_folder(), shards=3),
    )
    for options in (
        {"max_tokens": 140, "ignore_eos": True},
        {"max_tokens": 9, "temperature": 0.7, "top_k": 5, "seed": 1},
    ):
        assert sharded.generate(prompts, **options) == tiny_model().generate(prompts, **options)


@pytest.mark.parametrize("kind", [("--lora-targets", "all-linear,lm_head"), ("--full", "--grad-accum", 2)])
def test_a_run_goes_on_with_any_number_of_shards(tmp_path, kind):
    (tmp_path / "data.txt").write_text("The weft goes over the warp. " * 9)

    def train(out, steps, shards):
        options = "--data", tmp_path / "data.txt", "--max-length", 20, "--lr", 1e-3, "--resume", *kind
        succeed("finetune", tiny_folder(), *options, "--out", tmp_path / out, "--steps", steps, "--shards", shards)
        return el.load(tmp_path / out / "checkpoint" / "state.safetensors")

    for steps, shards in ((2, 3), (3, 2), (4, 1)):
        got, wanted = train("split", steps, shards), train("whole", steps, 1)
        el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), got["optimizer"], wanted["optimizer"])
