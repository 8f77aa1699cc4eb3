"""Collectives between emulated GPUs. The checks are in linked_ranks.py, since each job is slow to start."""

import sys

import pytest

from tests.support.models import tiny_folder, tiny_model
from tests.support.ranks import script, succeed

_OWN = "own_sums_have_the_host_s_bits", "own_gathers_and_their_gradients"


def check_in_ranks(ranks, folder, *checks):
    program = [sys.executable, "-m", "tests.backends.accelerators.linked_ranks", str(folder), *checks]
    lines = succeed(*[program] * ranks, timeout=600).stdout.splitlines()
    assert {f"rank {rank}: {check}" for rank in range(ranks) for check in checks} <= set(lines)


def test_two_ranks(emulator, tmp_path):
    sharded = "shards_stay_on_the_gpus", "one_rank_s_memory_moves", "a_print_cuts_only_one_rank_s_program"
    failing = "one_rank_fails_an_index_check", "one_rank_runs_out_of_memory", "own_collectives_after_a_failure"
    last = "gradients_are_summed_in_place", "decoding_is_replayed_together", "without_a_link"
    check_in_ranks(2, tmp_path, *sharded, *failing, *last)


def test_four_ranks_on_two_hosts(emulator, tmp_path):
    check_in_ranks(4, tmp_path, *_OWN, "replicas_of_two_shards")


def test_two_real_gpus(request, cuda):
    from einloom._backends.cuda.runtime.driver import gpu_names

    if not request.config.getoption("--hardware") or len(gpu_names()) < 2:
        pytest.skip("needs two GPUs")
    program = script(f"""
        import warnings
        from einloom._backends.cuda.runtime import nccl

        assert nccl.version(), "install the nccl extra"
        warnings.simplefilter("error", UserWarning)  # which going through the host would give
        model = el.models.load({str(tiny_folder())!r}, device="cuda", shards=2)
        assert model.generate([5, 6, 7], 20).tokens == {tiny_model().generate([5, 6, 7], 20).tokens}
        total = el.jit(el.parallel.all_reduce)(el.full((1000,), rank + 1.0, device="cuda"))
        assert total.device == f"cuda:{{rank}}" and (total.numpy() == 3).all()
    """)
    succeed(program, program)


def test_without_the_library_a_gpu_has_no_link(emulator, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    from einloom._backends.cuda.runtime import nccl

    def absent(name):
        raise DynamicLibNotFoundError(name)

    monkeypatch.setattr(nccl, "load_nvidia_dynamic_lib", absent)
    monkeypatch.setattr(nccl, "_library", nccl._library.__wrapped__)
    assert nccl.version.__wrapped__() is None
