import gc
from importlib.util import find_spec

import pytest

import einloom as el
from tests.support import cuda_emulator

collect_ignore_glob = [] if find_spec("nvmath") else ["test_cuda*.py"]  # as on a Mac


@pytest.fixture(scope="package")
def emulator(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        driver = cuda_emulator.install(tmp_path_factory.mktemp("emulator"), patch)
        yield driver
        gc.collect()


def _opened(name, request):
    """No test may leave a buffer alive. With --hardware, CUDA is the real one."""
    hardware = request.config.getoption("--hardware")
    if name == "cuda:0" and not hardware:
        request.getfixturevalue("emulator")
    if name == "mlx" and hardware and not pytest.importorskip("mlx.core").metal.is_available():
        pytest.skip("this is no Apple GPU")
    try:
        before = el.memory_stats(name)
    except el.DeviceError as error:
        if not hardware:
            raise
        pytest.skip(str(error))
    yield name
    if el.memory_stats(name) != before:
        gc.collect()
    assert el.memory_stats(name) == before


@pytest.fixture(params=["cuda:0", "mlx"])
def device(request):
    yield from _opened(request.param, request)


@pytest.fixture
def cuda(request):
    """Like `device`, for what only CUDA promises."""
    yield from _opened("cuda:0", request)
