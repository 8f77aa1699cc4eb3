import pytest

from einloom._backends.cpu.runtime import program
from einloom._backends.cpu.target import host_target
from tests.support.cpus import compile_for
from tests.support.slow import slow_but

CPUS = "native", "znver4", "haswell", "x86-64", "neon's shape"


@pytest.fixture(autouse=True, params=slow_but(CPUS, "native"))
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
