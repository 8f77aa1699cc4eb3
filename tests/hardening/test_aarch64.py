"""The NEON kernels and the scheduler under qemu-user, against the reference interpreter."""

from random import Random

import numpy as np
import pytest

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.backends.cpu.kernels.test_attention import *  # noqa: F403
from tests.backends.cpu.kernels.test_functions import *  # noqa: F403
from tests.backends.cpu.kernels.test_paged import *  # noqa: F403
from tests.backends.cpu.kernels.test_products import *  # noqa: F403
from tests.backends.cpu.kernels.test_recurrences import *  # noqa: F403
from tests.compiler.test_random_programs import KINDS, check_program
from tests.support.aarch64 import MISSING, Emulated, emulated_system
from tests.support.arm_systems import detect
from tests.support.checkpoints import random_ids
from tests.support.compiled import assert_same_bits
from tests.support.experts import check_blocks_of_experts, check_floats
from tests.support.integers import check_integer_operations
from tests.support.models import tiny_folder
from tests.support.quantised import CheckedProduct, product, random_blocks
from tests.support.random_kernels import check_blocks, check_convolution, check_product, check_transposing
from tests.support.random_programs import RandomProgram
from tests.support.special_values import check_special_values

pytestmark = pytest.mark.skipif(
    bool(MISSING), reason=f"needs {' and '.join(MISSING)}, from Debian's qemu-user and gcc-aarch64-linux-gnu"
)


@pytest.fixture(autouse=True)
def cpu(request, monkeypatch, tmp_path):
    name = getattr(request, "param", "neoverse-v1")
    Emulated(name, tmp_path).take_over(monkeypatch)
    return name


@pytest.mark.parametrize(
    ("cpu", "wanted"),
    [
        ("cortex-a53", "neon"),
        ("cortex-a72", "neon"),
        ("neoverse-n1", "neon lse dotprod"),
        ("neoverse-v1", "neon lse dotprod i8mm bf16"),
    ],
    indirect=["cpu"],
)
def test_the_features_that_the_emulated_machine_reports_are_found(cpu, wanted):
    assert " ".join(detect(emulated_system(cpu), "generic").present) == wanted


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_a_generated_program(kind, seed):
    check_program(RandomProgram(Random(f"aarch64 {kind} {seed}"), 8, **KINDS[kind]))


def test_elementwise_functions_and_unsigned_integers():
    check_special_values("float32", el.jit)
    check_integer_operations("uint8", el.jit)


def test_products_of_seeded_sizes():
    for seed in range(15):
        check_product(np.random.default_rng(seed))


@pytest.mark.parametrize("check", [check_convolution, check_transposing])
@pytest.mark.parametrize("seed", range(2))
def test_windows_and_tiles(check, seed):
    check(np.random.default_rng(seed))


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"], indirect=True)
def test_block_formats_with_the_dot_instruction_and_without(cpu, format_):
    check_blocks(np.random.default_rng(FORMATS[format_].ggml_type), format_)


@pytest.mark.parametrize("format_", FORMATS)
def test_the_matrix_instruction_gives_the_bits_of_the_dot_instruction(format_):
    """Up to six rows take sdot, and more smmla. The depth is two pieces, so tiles also go on from stored sums."""
    rng = np.random.default_rng(0)
    weight, x = random_blocks(rng, format_, 21, 2304), rng.standard_normal((15, 2304), np.float32)
    x[2, 40], x[5] = np.nan, x[5] * 1e30  # neither may reach the other row of its quads
    whole = CheckedProduct(15)(el.tensor(x, ("m", "k")), weight).numpy()
    compiled = el.jit(product, dynamic={"m": 15})
    for start, stop in [(0, 1), (1, 7), (7, 11), (11, 15), (1, 8), (2, 15)]:
        assert_same_bits(compiled(el.tensor(x[start:stop], ("m", "k")), weight), whole[start:stop])


@pytest.mark.parametrize("seed", range(3))
def test_grouped_products(seed):
    check_floats(np.random.default_rng(seed))
    check_blocks_of_experts(np.random.default_rng(seed), ["q4_k", "q6_k", "mxfp4"][seed])


def test_a_model_decodes_and_an_index_error_comes_back():
    model, ids = el.models.load(tiny_folder()), random_ids(40)
    tokens = model.generate(ids, max_tokens=5, ignore_eos=True).tokens
    assert model.apply(model.params, [ids + tokens]).numpy()[0, 39:-1].argmax(-1).tolist() == tokens
    with pytest.raises(IndexError, match="7"):
        el.jit(el.take)(np.ones(3), np.array([7]))
