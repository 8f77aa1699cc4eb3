"""The cycle collector is paused for a while, and left as it was found."""

import gc
import os
import threading

import pytest

import einloom as el
from einloom._collector import collector_paused


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compiling_leaves_it_as_it_was_even_after_an_error(is_enabled):
    seen = []
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(el.ShapeError):
            el.jit(lambda x: seen.append(gc.isenabled()) or x @ el.ones(4))(el.ones(3))
        assert seen == [False] and gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_is_forked_during_another_threads_pause_collects():
    paused, forked = threading.Event(), threading.Event()

    def pause():
        with collector_paused():
            paused.set()
            forked.wait()

    thread = threading.Thread(target=pause)
    thread.start()
    paused.wait()
    if (child := os.fork()) == 0:
        os._exit(0 if gc.isenabled() else 1)
    was_enabled = gc.isenabled()
    forked.set()
    thread.join()
    assert not was_enabled and os.waitpid(child, 0)[1] == 0 and gc.isenabled()
