import json

import pytest

import einloom as el
from einloom.parallel import Plan
from tests.support.checkpoints import CONFIG, write_checkpoint, write_json
from tests.support.commands import refusal, succeed
from tests.support.engines import page_tensors


def test_a_plan_by_hand_keeps_its_order():
    plan = Plan(2).add("b", "row").add("a.ffn", "column")
    assert [(name, entry.mode, entry.shards) for name, entry in plan.items()] == [
        ("b", "row", 2),
        ("a.ffn", "column", 2),
    ]
    assert plan.get("c") is None and plan.weight_bytes(hidden=4, intermediate=6, dtype="bfloat16") == 16 + 24
    with pytest.raises(el.ShardingError, match="diagonal"):
        plan.add("c", "diagonal")


@pytest.mark.parametrize("shards", [2, 3])
def test_a_model_has_the_standard_plan_and_its_shards_hold_what_that_says(tmp_path, shards):
    folder = write_checkpoint(tmp_path, attention_bias=True, mlp_bias=True)
    plan, model = Plan.for_model(folder, shards), el.models.load(folder, shards=shards, cache_size=32 * 512)
    assert {name: entry for name, entry in plan.items() if "blk" in name} == dict(Plan.transformer(shards, layers=2))
    model.generate([5, 6, 7], 1)

    def held(tensors, shard):
        storages = [tensor._value.stored() for tensor in el.tree.flatten(tensors)[0]]
        return sum((storage.parts[1][shard] if storage.parts else storage).peek().nbytes for storage in storages)

    assert plan.weights == tuple(held(model.params, shard) for shard in range(shards))
    assert plan.kv_cache_per_token == tuple(held(page_tensors(model), shard) // 32 for shard in range(shards))


def test_the_command_needs_only_the_config(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    facts = json.loads(succeed("plan", tmp_path, "--shards", 3, "--json", "--context", 10).stdout)
    assert facts["layers"][1] == {
        "name": "blk.0.attn_q",
        "mode": "column",
        "shards": 3,
        "axis": "q_dim",
        "sizes": [0, 32, 32],
    }
    assert [shard["kv_cache_bytes"] for shard in facts["memory"]] == [0, *[10 * 2 * 2 * 16 * 4] * 2]
    rows = [line.split() for line in succeed("plan", tmp_path, "--shards", 3).stdout.splitlines()]
    assert rows.count(["blk.N.ffn_down", "row", "mlp", "3", "×", "32"]) == 1
    quantised = json.loads(succeed("plan", tmp_path, "--shards", 1, "--json", "--quantize", "q8_0").stdout)
    assert quantised["memory"][0]["kv_cache_bytes"] == quantised["context"] * 2 * 2 * 2 * 16 * 2
    assert "number of shards" in refusal("plan", tmp_path, "--shards", 0)


def test_windows_and_recurrent_states_do_not_grow_with_the_context(tmp_path):
    keys_and_values = 2 * 2 * 16 * 4
    write_json(tmp_path / "config.json", CONFIG | {"model_type": "mistral", "sliding_window": 8})
    plan = Plan.for_model(tmp_path, 2)
    assert plan.kv_cache_per_token == (0, 0)
    assert (plan.cache_bytes(5), plan.cache_bytes(100)) == ((5 * keys_and_values,) * 2, (8 * keys_and_values,) * 2)

    write_json(tmp_path / "config.json", CONFIG | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]})
    two_past_tokens = 2 * 64 * 4
    assert Plan.for_model(tmp_path, 1).cache_bytes(100) == (100 * keys_and_values + two_past_tokens,)
