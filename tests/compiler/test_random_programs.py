"""Generated programs, compiled and interpreted. EINLOOM_TEST_PROGRAMS=1000 tries that many new ones of each kind."""

import os
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import einloom as el
from tests.support.compiled import FORMS, assert_close, borrowed
from tests.support.random_programs import RandomProgram

KINDS = {
    "static": {},
    "empty": {"empty": True},
    "long": {"long": True},
    "one dynamic axis": {"bounds": {"s": 37}},
    "two dynamic axes": {"bounds": {"s": 19, "t": 5}},
}
_HUNT = int(os.environ.get("EINLOOM_TEST_PROGRAMS", "0"))


def check_program(program):
    """At several extents, twice on the same tensors (which may get packed), and then on NumPy arrays."""
    random, function = program.random, program.function()
    rng = np.random.default_rng(random.getrandbits(32))
    share = random.choice((0, 0.7))
    donated = [i for i in range(len(program.inputs)) if random.random() < share]
    compiled = el.jit(function, donate_argnums=donated, dynamic=program.bounds)
    for pick in (lambda n: n, lambda n: 1, lambda n: random.randint(1, n))[: 3 if program.bounds else 1]:
        sizes = {name: pick(bound) for name, bound in program.bounds.items()}
        tensors = [x.draw(rng, sizes) for x in program.inputs]
        originals = [el.tensor(x) for x in tensors]
        wanted = el.trace(function, *originals, dynamic=program.bounds)(*originals)
        calls = [[el.tensor(x) if i in donated else x for i, x in enumerate(tensors)] for _ in range(2)]
        calls.append([el.tensor(x) if x.names else borrowed(x.numpy(), random.choice(FORMS)) for x in originals])
        # All calls come before any comparison, since a later one must not overwrite an earlier result.
        for results in [compiled(*arguments) for arguments in calls]:
            for node, result, reference in zip(program.outputs, results, wanted, strict=True):
                assert_close(result, reference, node.error, f"{node} at {sizes}, donating {donated}, in\n{program}")
        for tensor, original in zip(tensors, originals):
            assert_close(tensor, original, context=f"an argument changed in\n{program}")


@pytest.mark.parametrize("kind", KINDS)
@settings(
    max_examples=_HUNT or 25,
    derandomize=not _HUNT,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # a smaller seed is no simpler a program
    suppress_health_check=list(HealthCheck),
)
@given(seed=st.integers(0, 2**64), steps=st.sampled_from((8, 3, 5, 12)))
def test_compiled_programs_match_the_reference(kind, seed, steps):
    check_program(RandomProgram(Random(f"{kind}{seed}{steps}"), steps, **KINDS[kind]))
