"""A model on a device never changes, whatever is done with its weights there."""

from numpy.testing import assert_array_equal

import einloom as el
from tests.support.checkpoints import random_ids
from tests.support.models import tiny_folder


def test_donating_its_weights_leaves_a_model_as_it_was(device):
    def halved(params):
        return {name: weight.astype("float32") * 0.5 for name, weight in params.items()}

    base, ids = el.models.load(tiny_folder(), device=device), [random_ids(4)]
    given = el.jit(halved)(base.params)
    model = base.with_params(given)
    wanted = model.logits(ids).numpy()
    for donated in (given, model.params):
        el.jit(halved, donate_argnums=0)(donated)
        assert_array_equal(model.logits(ids), wanted)
