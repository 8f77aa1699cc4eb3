"""Converting holds one tensor at a time."""

import sys

import pytest

from benchmarks.harness import peak_memory
from tests.support.checkpoints import write_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")

SIZES = {"hidden_size": 512, "intermediate_size": 2048}  # 7.9 MB in each block


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=n, **SIZES) for n in (2, 16)]


@pytest.mark.parametrize("quantize", [None, "q4_k_m"])
@pytest.mark.parametrize("adapted", [False, True])
def test_memory_does_not_grow_with_the_blocks(tmp_path, folders, quantize, adapted):
    def peak(folder):
        return peak_memory(f"""
import pathlib, einloom as el
model = el.models.load({str(folder)!r})
model = model._with_new_adapter(2, 2, ["all-linear"], 0) if {adapted} else model
model._as_gguf({quantize!r}).write(pathlib.Path({str(tmp_path / "m.gguf")!r}))
""")

    small, large = map(peak, folders)
    assert large - small < 20e6  # the further blocks are 110 MB as floats, and 33 MB quantised
