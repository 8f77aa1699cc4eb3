import os
import signal

import pytest

import einloom as el


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_from_the_device_and_can_use_the_cpu(device):
    x = el.ones(3, device=device) + 1
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            with pytest.raises(el.DeviceError, match="does not survive a fork"):
                (x + 1).numpy()
            assert device != "mlx" or x.numpy().tolist() == [2, 2, 2]
            os._exit(el.jit(el.sum)(el.ones(3)).item() != 3)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert x.sum().item() == 6
