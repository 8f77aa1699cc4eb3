import subprocess
import sys

import numpy as np
import pytest

import einloom as el
from einloom import nn
from einloom._backends.cpu.kernels.generators import kernel_text
from einloom._backends.cpu.kernels.scheduler import scheduler_text
from einloom._backends.cpu.runtime.native import compile_object
from einloom._backends.cpu.target import describe_cpu
from einloom._compiler import pipeline
from tests.support.quantised import product, random_blocks


def test_every_kind_of_kernel_compiles_for_aarch64():
    def loss(x, w):
        y = el.tanh(x @ w)
        return el.top_k(nn.attention(y, y, y, causal=True).cumsum(0), 2)[0].sum()

    target = describe_cpu("aarch64-unknown-linux-gnu", "neoverse-n1", ())
    graph = el.trace(el.grad(loss), el.spec("float32", (40, 20)), el.spec("float16", (20, 30)))._graph
    fused = pipeline.fuse(pipeline.optimise(graph), target.panel_width)
    kernels = {step.work for step in pipeline.plan(fused, [None] * len(fused.inputs), ()).steps}
    for text in [scheduler_text(target), *[kernel_text(kernel, target) for kernel in kernels]]:
        assert int.from_bytes(compile_object(text, target)[18:20], "little") == 183  # ELF's EM_AARCH64


@pytest.mark.parametrize("format_", ["q8_0", "q4_0", "q4_k", "iq4_xs"])
def test_integer_products_compile_to_neon_s_dot_product(format_):
    target = describe_cpu("aarch64-unknown-linux-gnu", "neoverse-n1", ("dotprod",))
    weight = random_blocks(np.random.default_rng(0), format_, 30, 256)
    graph = el.trace(product, el.spec("float32", m=40, k=256), weight)._graph
    fused = pipeline.fuse(pipeline.optimise(graph), target.panel_width, [None, weight._value.type._encoding])
    _, step = pipeline.plan(fused, [None, None], ()).steps
    text = kernel_text(step.work, target)
    assert "neon.sdot" in text and compile_object(text, target)


def test_an_unknown_cpu_is_refused_before_llvm_sees_it(monkeypatch):
    monkeypatch.setenv("EINLOOM_CPU", "pentium-9000")
    with pytest.raises(el.DeviceError, match="EINLOOM_CPU"):
        el.jit(el.exp)(np.ones(2))


def test_kernels_load_where_free_pages_lie_gigabytes_apart():
    script = """
import mmap
import numpy as np
import einloom as el

el.jit(el.exp)(np.ones(2, np.float32))
small = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(5000)]  # fills the holes that there are
pairs = [(mmap.mmap(-1, (3 << 30) + 1, prot=0), mmap.mmap(-1, mmap.PAGESIZE)) for _ in range(40)]
for _, page in pairs:
    page.close()
for size in range(40, 44):
    assert el.jit(el.tanh)(np.full(size, 99, np.float32)).numpy().min() == 1
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("cpu", "pays"), [("znver4", True), ("znver5", True), ("cooperlake", False), ("emeraldrapids", False)]
)
def test_the_bfloat16_instruction_is_used_only_where_it_pays(cpu, pays):
    present = "avx", "avx2", "fma", "f16c", *(f"avx512{name}" for name in ("f", "bw", "dq", "vl", "bf16"))
    assert describe_cpu("x86_64-unknown-linux-gnu", cpu, present).multiplies_bfloat16 == pays


@pytest.mark.parametrize(("depth", "rows_skipped"), [(1000, 0), (1024, 6)])
def test_zen_3_does_not_fetch_a_strip_that_would_evict_the_one_in_use(depth, rows_skipped):
    def prefetches(cpu):
        target = describe_cpu("x86_64-unknown-linux-gnu", cpu, ("avx", "avx2", "fma", "f16c"))
        (step,) = pipeline.plan(pipeline.fuse(pipeline.optimise(graph), target.panel_width), [None, None], ()).steps
        return kernel_text(step.work, target).count("@llvm.prefetch")

    graph = el.trace(el.matmul, el.spec("float32", (200, depth)), el.spec("float32", (depth, 64)))._graph
    assert prefetches("haswell") - prefetches("znver3") == rows_skipped
