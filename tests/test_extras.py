"""What each extra asks of each system, and what a user is told where it can bring nothing."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import einloom as el
from einloom._backends import registry
from einloom._distributed.mpi import MpiJob

EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# The beginnings of the names of packages that have no wheel there, in the versions that we allow.
WITHOUT_WHEELS = {"darwin": ("cuda-", "nvidia-", "nvmath-", "nccl"), "win32": ("mpich", "mlx", "nvidia-nccl", "nccl")}
PINNED_BY_PYTORCH = {
    "2.11": {"nvidia-cublas": "13.1.0.3", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-nccl-cu13": "2.28.9"},
    "2.13": {"nvidia-cublas": "13.1.1.3", "nvidia-cuda-nvrtc": "13.0.88", "nvidia-nccl-cu13": "2.29.7"},
}


def wanted(extra, system):
    requirements = map(Requirement, EXTRAS[extra])
    return {r.name: r.specifier for r in requirements if not r.marker or r.marker.evaluate({"sys_platform": system})}


@pytest.mark.parametrize("system", WITHOUT_WHEELS)
def test_no_extra_asks_a_system_for_what_it_lacks(system):
    assert not [name for extra in EXTRAS for name in wanted(extra, system) if name.startswith(WITHOUT_WHEELS[system])]


def test_each_library_is_asked_for_wherever_it_exists():
    assert all("mpich" in wanted("mpi", system) and "mlx" in wanted("mlx", system) for system in ("linux", "darwin"))
    assert "mpi4py" in wanted("mpi", "win32")
    assert wanted("cuda", "win32") == wanted("cuda", "linux") != {}


@pytest.mark.parametrize("version", PINNED_BY_PYTORCH)
def test_every_extra_allows_what_pytorch_pins(version):
    pins = PINNED_BY_PYTORCH[version]
    shared = [(name, allowed) for extra in EXTRAS for name, allowed in wanted(extra, "linux").items() if name in pins]
    assert shared and all(pins[name] in allowed for name, allowed in shared)


@pytest.mark.parametrize(
    ("device", "system", "message"),
    [
        ("cuda:0", "darwin", "not supported on macOS"),
        ("mlx", "win32", "not supported on Windows"),
        ("cuda:0", "win32", "needs einloom's cuda extra"),
        ("mlx", "darwin", "needs einloom's mlx extra"),
    ],
)
def test_a_missing_device_names_its_extra_only_where_that_helps(monkeypatch, device, system, message):
    with monkeypatch.context() as patch, pytest.raises(el.DeviceError, match=message):
        patch.setattr(registry, "opened", {})
        patch.setitem(sys.modules, f"einloom._backends.{device.partition(':')[0]}.device", None)
        patch.setattr(sys, "platform", system)
        registry.find_device(device)


def test_windows_is_told_which_mpi_to_install(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(el.ShardingError, match="pip install impi-rt"):
        patch.setitem(sys.modules, "mpi4py", None)
        patch.setattr(sys, "platform", "win32")
        MpiJob()


def test_kernels_need_no_annotations_that_the_oldest_nvrtc_would_miss():
    driver = pytest.importorskip("einloom._backends.cuda.runtime.driver")
    source = 'int twice(int x) { return 2 * x; } extern "C" __global__ void kernel(int* x) { *x = twice(*x); }'
    assert driver.cubin(source, 80).startswith(b"\x7fELF")
