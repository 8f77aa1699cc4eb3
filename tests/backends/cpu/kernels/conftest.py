import pytest

from einloom._backends.cpu.runtime import program
from einloom._backends.cpu.target import host_target
from tests.support.cpus import compile_for

SLOW_CPUS = [pytest.param(name, marks=pytest.mark.slow) for name in ("znver4", "x86-64", "neon's shape")]


@pytest.fixture(autouse=True, params=["native", "haswell", *SLOW_CPUS])
def cpu(request, monkeypatch):
    """Every test here runs on each set of instructions that this machine can execute."""
    if request.param == "neon's shape":
        target = host_target()._replace(vector_bytes=16, registers=32)
        monkeypatch.setattr(program, "host_target", lambda: target)
        return
    if request.param == "alderlake's shape":  # AVX-512's form of the instruction stands in for its own
        if "avx512vnni" not in (present := host_target().present):
            pytest.skip("needs AVX-512 VNNI")
        target = host_target()._replace(vector_bytes=32, registers=16, present=(*present, "avxvnni"))
        monkeypatch.setattr(program, "host_target", lambda: target)
        return
    compile_for(request.param, monkeypatch)
