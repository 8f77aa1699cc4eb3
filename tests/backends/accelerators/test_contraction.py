"""A product that is fused into one sum and not into another differs from itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._backends.cuda.kernels.source import CudaSource

MASKED_ROWS = np.array([[-1e10], [-1e30], [np.finfo(np.float32).min]], np.float32)


def scaled_softmax(width, device):
    return el.jit(lambda x: el.nn.softmax(x * 0.3), device=device)(np.repeat(MASKED_ROWS, width, 1)).numpy()


@pytest.fixture
def driver():
    return pytest.importorskip("einloom._backends.cuda.runtime.driver")


def contract_as_by_default(driver, monkeypatch):
    monkeypatch.setattr(driver, "COMPILER_OPTIONS", tuple(o for o in driver.COMPILER_OPTIONS if "fmad" not in o))


@pytest.mark.parametrize("width", [5, 64])
def test_the_softmax_of_a_scaled_row_that_is_all_masked_is_uniform(device, width):
    assert_allclose(scaled_softmax(width, device), 1 / width, rtol=1e-6)


def test_the_emulator_contracts_when_nvrtc_would(emulator, driver, monkeypatch):
    contract_as_by_default(driver, monkeypatch)
    assert np.isnan(scaled_softmax(61, "cuda:0")).all()


def test_machine_code_is_cached_by_the_options_too(driver, monkeypatch, tmp_path):
    monkeypatch.setenv("EINLOOM_CACHE", str(tmp_path))
    source = CudaSource(general=False)
    source.line("float* x = (float*)w.at[0]; x[0] = x[1] * x[2] + x[3];")
    text, compiled = source.finish(32).text, el.stats().kernels_compiled
    assert driver.cubin(text, 80) == driver.cubin(text, 80)
    contract_as_by_default(driver, monkeypatch)
    driver.cubin(text, 80)
    assert el.stats().kernels_compiled == compiled + 2
