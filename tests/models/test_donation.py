"""A model never changes, whatever is done with the tensors that it was given or that it gave out."""

import pytest
from numpy.testing import assert_array_equal

import einloom as el
from tests.support.adapters import write_lora
from tests.support.checkpoints import random_ids
from tests.support.models import tiny_folder, tiny_model

IDS = [random_ids(6)]

fresh = el.jit(lambda params: {name: weight.astype("float32") + 0.0 for name, weight in params.items()})
spoil = el.jit(lambda params: {name: weight * -0.5 for name, weight in params.items()}, donate_argnums=0)
pass_on = el.jit(lambda params: params, donate_argnums=0)

ROUTES = {
    "given": lambda model, given: given,
    "taken": lambda model, given: model.params,
    "passed through a donation": lambda model, given: pass_on(model.params),
    "of a second model": lambda model, given: model.with_params(model.params).params,
    "unnamed": lambda model, given: {name: weight.unnamed() for name, weight in given.items()},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shards", [1, 2])
def test_donating_weights_changes_neither_a_model_nor_its_open_stream(route, shards):
    base = el.models.load(tiny_folder(), shards=shards)
    options = {"max_tokens": 20, "ignore_eos": True}
    wanted = base.with_params(fresh(base.params)).generate("Hi", **options).text
    given = fresh(base.params)
    model = base.with_params(given)
    stream = model.stream("Hi", **options)
    text = next(stream) + next(stream) + next(stream)
    spoil(ROUTES[route](model, given))
    assert text + "".join(stream) == wanted == model.generate("Hi", **options).text


@pytest.mark.parametrize("options", [{}, {"quantize": "q8_0"}, {"precision": "bfloat16"}, {"shards": 2}], ids=str)
def test_a_loaded_model_outlives_the_donation_of_its_params(tmp_path, options):
    model = el.models.load(tiny_folder(), adapter=write_lora(tmp_path), **options)
    wanted = model.logits(IDS).numpy()
    taken = model.params
    spoil(taken)
    assert_array_equal(model.logits(IDS), wanted)
    with pytest.raises(el.Error, match="donated"):
        model.with_params(taken)


def test_weights_that_stay_split_are_safe_too():
    model = el.models.load(tiny_folder(), shards=2)
    split = model._jit(lambda params: {name: weight * 2 for name, weight in params.items()}, donated=(0,))
    given = split(fresh(model.params))
    doubled = model.with_params(given)
    wanted = doubled.logits(IDS).numpy()
    split(given)
    split(doubled.params)
    assert_array_equal(doubled.logits(IDS), wanted)


def test_a_model_keeps_what_a_bound_executable_later_overwrites():
    name = "model.norm.weight"
    norm = tiny_model().params[name].astype("float32")
    scale = el.compile(el.trace(lambda x: x * 2, norm)).bind(norm)
    model = tiny_model().with_params(tiny_model().params | {name: scale.outputs[0]})
    before = model.params[name].numpy().copy()
    scale.run()
    assert_array_equal(model.params[name], before)
    assert_array_equal(scale.outputs[0], norm * 2)
