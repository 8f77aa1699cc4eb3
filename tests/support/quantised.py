"""Quantised tensors, and activations that rounding leaves as they are."""

import numpy as np

import einloom as el
from einloom._selftest.samples.blocks import in_blocks, random_rows
from einloom._storage.block_table import FORMATS
from tests.support.checkpoints import write_checkpoint


def random_blocks(rng, format_, outputs, depth, outputs_first=True):
    return in_blocks(random_rows(rng, format_, outputs, depth), format_, outputs_first)


def lossless(rng, rows, depth):
    """Whole numbers, with ±127 in every run. The first run makes the most that a 16-bit partial sum must hold."""
    x = rng.integers(-9, 10, (rows, depth)).astype(np.float32)
    x[:, 7::32] = rng.choice([-127, 127], (rows, depth // 32))
    x[0, :32] = -127
    return el.tensor(x, ("m", "k"))


def format_of(tensor):
    encoding = tensor._value.type._encoding
    return encoding and encoding.format.name


def product(x, w):
    return el.contract(x, w, "k")


class CheckedProduct:
    """The compiled product, compared with the reference to what two orders of adding in float32 may differ by."""

    def __init__(self, most_rows):
        self._compiled = el.jit(product, dynamic={"m": most_rows})

    def __call__(self, x, weight):
        return self.compare(self._compiled(x, weight), x, weight)

    @staticmethod
    def compare(got, x, weight):
        wanted = product(x, weight).numpy()
        matrix = weight.transpose("k", "n").numpy()
        # A weight may be the small difference of a scaled code and a minimum, which the kernel multiplies separately.
        largest = np.abs(matrix).reshape(-1, 16, matrix.shape[1]).max(1).repeat(16, 0)
        allowed = 16 * np.finfo(np.float32).eps * (np.nan_to_num(np.abs(x.numpy()), posinf=0) @ largest)
        assert np.array_equal(np.isnan(got), np.isnan(wanted))
        assert not (np.abs(got.numpy() - wanted) > allowed).any()
        return got


def write_model_in_blocks(folder, format_, **sizes):
    """A GGUF file of the tiny Llama whose matrices are random blocks, also of a format that einloom cannot make."""
    model, rng = el.models.load(write_checkpoint(folder, **sizes), "q8_0"), np.random.default_rng(0)
    matrices = {}
    for name, weight in model.params.items():
        if weight.ndim == 2:
            rows = random_rows(rng, format_, *weight.shape)
            spread = in_blocks(rows, format_).numpy().std() * weight.shape[1] ** 0.5
            _halve_scales(rows, FORMATS[format_], times=int(np.log2(spread)))
            matrices[name] = in_blocks(rows, format_).rename(**dict(zip("nk", weight.names)))
    model.with_params(model.params | matrices).save(folder / "model.gguf")
    return folder / "model.gguf"


def _halve_scales(rows, format_, times):
    if format_.scale_is_exponent:
        rows[..., format_.scale] -= times
        return
    for start in {format_.scale, format_.minimum} - {None}:
        scales = rows[..., start : start + 2].copy().view(np.float16)
        rows[..., start : start + 2] = (scales * np.float16(0.5**times)).view(np.uint8)
