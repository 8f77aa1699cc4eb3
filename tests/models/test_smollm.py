"""A published checkpoint. The expected values come from Transformers 5.27 on PyTorch 2.13 in float32."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.checkpoints import SMOL
from tests.support.models import smol_model

IDS = [49, 25316, 6497, 253, 1578, 618, 3746, 2909, 30, 378, 808, 1833, 314]
TOP_IDS = [288, 28202, 260, 38891, 2385, 11077, 2733, 25436]
TOP_LOGITS = [25.45964, 23.42056, 22.38688, 22.08309, 21.67122, 21.42223, 21.31152, 21.11203]
COLOURS = (
    " the primary colours, which are the three primary colors of the color wheel. The primary colors are red, blue, and"
)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_logits():
    assert_allclose(smol_model().logits([IDS]).numpy()[0, -1, TOP_IDS], TOP_LOGITS, atol=2e-3)


def test_a_text_and_a_chat_in_one_batch():
    outs = smol_model().generate(["The three primary colours are", QUESTION], max_tokens=24)
    assert [out.text for out in outs] == [COLOURS, "The capital of France is Paris."]
    assert [out.finish_reason for out in outs] == ["length", "stop"]


def test_streaming_never_splits_a_character():
    pieces = list(smol_model().stream("🙂 🚀 你好 🙂 🚀 你好 🙂 🚀 你好", max_tokens=23))
    assert len(pieces) > 1 and "".join(pieces) == " 🙂 🚀 你好 🙂 🚀 你好 🙂 🚀 "


def test_a_stop_string_that_spans_tokens():
    pieces = smol_model().stream("The three primary colours are", stop=["ich are the th"])
    assert "".join(pieces) == " the primary colours, wh"


def test_loss():
    ids = np.array(
        [
            [504, 31936, 3711, 260, 28899, 418, 4962, 971, 5738, 284, 9732],
            [260, 5432, 1092, 260, 14402, 1440, 28, 6365, 260, 2251, 314],
            [2068, 4440, 253, 1398, 281, 5905, 28, 946, 260, 13156, 1517],
            [28, 527, 6765, 253, 725, 1398, 284, 3711, 260, 2798, 582],
        ]
    ).reshape(2, 22)
    assert smol_model().loss(smol_model().params, ids).item() == pytest.approx(3.511069, rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident set from /proc")
def test_a_short_chat_needs_little_memory_beyond_the_weights_and_no_hub_client():
    script = f"""
import sys, einloom as el
assert el.models.load({SMOL!r}).generate({QUESTION!r}).finish_reason == "stop"
assert "huggingface_hub.file_download" not in sys.modules
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    checkpoint_bytes = (smol_model()._checkpoint.folder / "model.safetensors").stat().st_size
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) * 1024 < checkpoint_bytes + 300_000_000
