"""The self-test on each device. The other tests here run most of its cases, so only hardware gets them all."""

from einloom._selftest import speeds
from tests.support.selftests import failed, only, report

_SOME = ("tanh", "eager operations", "repeated runs of a bound executable", "calls from worker threads")


def test_the_selftest_passes(device, monkeypatch, request):
    if not request.config.getoption("--hardware"):
        bandwidth = next(speeds.trials())._replace(sizes=[1 << 20])
        only(monkeypatch, *_SOME, "softmax of huge negative rows", "attention with a row masked by finfo.min")
        monkeypatch.setattr(speeds, "trials", lambda: [bandwidth])
    status, found = report("--device", device)
    assert (status, failed(found), found["device"]) == (0, [], device)
    assert ({"mlx"} if device == "mlx" else {"driver", "NVRTC", "cuBLAS"}) <= found["versions"].keys()
    assert all(speed["value"] > 0 for speed in found["speeds"])


def test_a_cuda_kernel_that_is_off_by_a_ten_thousandth_fails(emulator, monkeypatch):
    """Cubins are cached by their source, so the broken one can never stand in for the sound one."""
    from einloom._backends.cuda.runtime.stream import Stream

    def damaged(stream, text):
        sound = "op_tanh("
        head, _, tail = text.rpartition(sound)
        return function(stream, f"{head}1.0001f * {sound}{tail}" if "__global__" in head else text)

    function = Stream.function
    monkeypatch.setattr(Stream, "function", damaged)
    only(monkeypatch, "tanh", "exp")
    status, found = report("--device", "cuda:0")
    assert (status, failed(found)) == (1, ["tanh"])
    assert 1e-5 < found["checks"][0]["error"] < 2e-4
