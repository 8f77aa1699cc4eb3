"""Ctrl-C, a fork or an error in one call never makes another give a wrong answer, or wait for ever."""

import os
import sys
import threading

import pytest

import einloom as el
from einloom._engine.options import Options
from einloom._engine.penalties import Penalties
from einloom._engine.runner import StepRunner
from tests.support.checkpoints import random_ids, random_weights, write_checkpoint
from tests.support.engines import fresh, held_pages, interrupt_at_line
from tests.support.models import tiny_model

ASK = {"max_tokens": 24, "temperature": 1.0, "seed": 0, "ignore_eos": True}


@pytest.mark.slow
def test_ctrl_c_at_any_line_leaves_another_stream_right_or_plainly_lost():
    wanted, lost = [tiny_model().generate(random_ids(15, seed), **ASK).text for seed in range(2)], 0
    for number in range(0, 1300, 3):
        model = fresh(tiny_model())
        stream = model.stream(random_ids(15), **ASK)
        text = next(stream)
        sys.settrace(interrupt_at_line(number))
        try:
            with pytest.raises(KeyboardInterrupt):
                model.generate(random_ids(15, seed=1), **ASK)
        finally:
            sys.settrace(None)
        try:
            assert text + "".join(stream) == wanted[0]
        except el.Error as error:
            lost += "interrupted" in str(error) or pytest.fail(str(error))
        assert model.generate(random_ids(15, seed=1), **ASK).text == wanted[1] and held_pages(model) == 0
    assert 0 < lost < 200


@pytest.fixture
def stuck_in_a_step(monkeypatch):
    """A model whose step another thread is in the middle of, and the event that lets it go on."""
    model, inside, go_on, run = fresh(tiny_model()), threading.Event(), threading.Event(), StepRunner.run

    def waiting(*arguments):
        if threading.current_thread() is thread:
            inside.set()
            go_on.wait()
        return run(*arguments)

    monkeypatch.setattr(StepRunner, "run", waiting)
    thread = threading.Thread(target=model.generate, args=([5], 3))
    thread.start()
    inside.wait()
    yield model, go_on
    go_on.set()
    thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_during_a_step_can_generate(stuck_in_a_step):
    wanted = tiny_model().generate([7], **ASK)
    if (child := os.fork()) == 0:
        threading.Timer(60, os._exit, [2]).start()
        os._exit(int(stuck_in_a_step[0].generate([7], **ASK) != wanted))
    assert os.waitpid(child, 0)[1] == 0


def test_a_waiting_thread_takes_over_when_the_first_is_done(stuck_in_a_step):
    model, go_on = stuck_in_a_step
    threading.Timer(0.1, go_on.set).start()
    assert model.generate([7], **ASK) == tiny_model().generate([7], **ASK)


def test_any_fault_of_one_request_is_its_own(monkeypatch):
    model = fresh(tiny_model())
    stream = model.stream([5], **ASK)
    text = next(stream)
    monkeypatch.setattr(Penalties, "apply", lambda *_: 1 / 0)
    faulty = model._generator.begin([6], Options(presence_penalty=1))
    model._generator.engine.submit(faulty)
    assert text + "".join(stream) == tiny_model().generate([5], **ASK).text
    with pytest.raises(ZeroDivisionError):
        faulty.raise_failure()


@pytest.mark.parametrize("transform", [el.jit, el.grad])
def test_generating_inside_a_trace_is_ordinary_generating(tmp_path, transform):
    write_checkpoint(tmp_path, random_weights(dtype="float32"))
    model, other = (el.models.load(tmp_path, precision="bfloat16") for _ in range(2))
    inside = []
    transform(lambda x: inside.append(model.generate([5], **ASK)) or x)(el.tensor(1.0))
    assert inside == [other.generate([5], **ASK)] == [model.generate([5], **ASK)]


def test_generating_from_within_a_step_is_refused(monkeypatch):
    model = fresh(tiny_model())
    with monkeypatch.context() as patch, pytest.raises(el.Error, match="within its own step"):
        patch.setattr(StepRunner, "run", lambda *_: model.generate([5], 1))
        model.generate([6], 1)
    assert model.generate([7], **ASK) == tiny_model().generate([7], **ASK)
