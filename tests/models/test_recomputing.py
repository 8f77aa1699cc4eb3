"""Computing each block's activations again in the backward pass: the same gradients, in less memory."""

import pytest

import einloom as el
from tests.support.checkpoints import CONFIG, write_checkpoint
from tests.support.models import tiny_folder
from tests.support.recomputing import arena_bytes, assert_same_gradients

TOKENS = 1024
BOUNDARY = TOKENS * CONFIG["hidden_size"] * 4


def adapted(folder, **options):
    return el.models.load(folder, **options)._with_new_adapter(8, 16, ("all-linear",), seed=0)


def with_blocks(folder, count):
    return write_checkpoint(folder / str(count), num_hidden_layers=count)


def test_the_gradients_of_all_weights_are_the_same():
    assert_same_gradients(el.models.load(tiny_folder()))


@pytest.mark.slow
def test_an_adapters_gradients_are_the_same_with_shards_blocks_and_dropout():
    assert_same_gradients(adapted(tiny_folder(), quantize="q8_0", shards=2), dropout=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_further_block_costs_only_its_input(tmp_path, quantize, dropout):
    shallow, deep = (adapted(with_blocks(tmp_path, count), quantize=quantize) for count in (6, 10))
    few, many = (arena_bytes(model, TOKENS, True, dropout) for model in (shallow, deep))
    assert many - few <= 4 * BOUNDARY * 1.05
    assert many < arena_bytes(deep, TOKENS, False, dropout) / 2
