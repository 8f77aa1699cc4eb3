"""Compiling for another CPU than this machine's."""

import pytest

import einloom as el
from einloom._backends.cpu.target import host_target


def compile_for(cpu, monkeypatch):
    """Skips the test if this machine cannot run that CPU's code, or if its own kernels are the same."""
    monkeypatch.setenv("EINLOOM_CPU", "native")
    if cpu == "znver4" and host_target().cpu in ("znver4", "znver5") and host_target().multiplies_bfloat16:
        pytest.skip("the native kernels are Zen 4's")
    monkeypatch.setenv("EINLOOM_CPU", cpu)
    try:
        host_target()
    except el.DeviceError as error:
        pytest.skip(str(error))
