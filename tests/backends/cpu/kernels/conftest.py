import pytest

import einloom as el
from einloom._backends.cpu.runtime import program
from einloom._backends.cpu.target import host_target


@pytest.fixture(autouse=True, params=["native", "znver4", "haswell", "x86-64", "neon's shape"])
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
    monkeypatch.setenv("EINLOOM_CPU", request.param)
    try:
        host_target()
    except el.DeviceError as error:
        pytest.skip(str(error))
