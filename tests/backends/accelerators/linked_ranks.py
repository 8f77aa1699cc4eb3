"""What each rank of a job checks, on emulated GPUs with a stand-in for NCCL. See test_nccl.py."""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._backends import registry
from einloom._backends.cuda.runtime import nccl
from einloom._distributed.job import job
from einloom._distributed.replicas import replicas_for
from einloom._distributed.sharded import ShardedProgram
from einloom._ir.sharding import Sharding
from tests.support import cuda_emulator
from tests.support.checkpoints import write_checkpoint
from tests.support.compiled import assert_same_bits, whole_numbers
from tests.support.cuda_emulator.nccl import Nccl

RANK, SIZE = el.parallel.rank(), el.parallel.size()
GPU = f"cuda:{RANK % 2}"
RNG = np.random.default_rng(0)
UP = el.tensor(whole_numbers(RNG, 4, 7), ("embed", "mlp"))
DOWN = el.tensor(whole_numbers(RNG, 7, 4), ("mlp", "embed"))
IDS = el.tensor([6, 0, 1], "pick")

folder = Path(sys.argv[1]) / str(RANK)
folder.mkdir()
patch = pytest.MonkeyPatch()
driver = cuda_emulator.install(folder, patch)
driver.host = RANK // 2
library = Nccl(driver)
patch.setattr(nccl, "open_library", library.library)


@contextmanager
def counting():
    before, made = driver.calls.copy(), Counter()
    yield made
    made.update(driver.calls - before)


def block(x, up, down):
    """An all-reduce, and an all-gather of parts that differ in length."""
    hidden = el.contract(x, up, "embed")
    return el.contract(hidden, down, "mlp"), hidden.cumsum("mlp").max("mlp")


def rows():
    return el.tensor(whole_numbers(RNG, 3, 4), ("batch", "embed"))


def check_block(device):
    compiled, x = el.jit(block, shard={"mlp": SIZE}, device=device), rows()
    with counting() as calls:
        results = compiled(x, UP, DOWN)
    for got, wanted in zip(results, block(x, UP, DOWN), strict=True):
        assert_same_bits(got, wanted)
    return calls


def everyones(shape, dtype):
    """A tensor for each rank. Floats differ so much in size that their sum depends on its order."""
    if dtype in ("bool", "int8"):
        return list(RNG.integers(0, 2 if dtype == "bool" else 128, (SIZE, *shape)).astype(dtype))
    return list((RNG.standard_normal((SIZE, *shape)) * 10.0 ** RNG.integers(-3, 4, (SIZE, *shape))).astype(dtype))


def check_own_sum(device, shape=(5, 7), dtype="float32"):
    parts = everyones(shape, dtype)
    own = el.tensor(parts[RANK], device=device)
    with counting() as calls:
        total = el.jit(el.parallel.all_reduce)(own)
    assert total.device == device
    assert_same_bits(total, reduce(np.add, parts))
    assert_same_bits(own, parts[RANK])
    return calls


def shards_stay_on_the_gpus():
    calls = check_block(GPU)
    assert (calls["ncclCommInitRank"], calls["ncclAllReduce"], calls["ncclAllGather"]) == (1, 1, 1)
    assert not calls["cuMemcpyDtoHAsync"]


def decoding_is_replayed_together():
    source = write_checkpoint(folder / "model", num_hidden_layers=1)
    ask = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0}
    wanted = el.models.load(source).generate([5, 9, 4], **ask)
    model = el.models.load(source, device=GPU, shards=SIZE, speculate=False)
    with counting() as calls:
        got = model.generate([5, 9, 4], **ask)
    assert got.tokens == wanted.tokens
    assert_allclose(got.logprobs, wanted.logprobs, atol=2e-3)  # a last bit can round a key to another float16
    assert calls["cuGraphLaunch"] >= 8 and calls["ncclAllReduce"]


def prepared_call(function, *arguments):
    """One that can run again, as the engine's does."""
    program = ShardedProgram(
        registry.find_device(GPU), el.trace(function, *arguments)._graph, (), (), Sharding(SIZE, {"mlp": 1})
    )
    return program.prepare([x._value.stored() for x in arguments], ())


def one_rank_s_memory_moves():
    """It must record afresh, and the stand-in faults unless the other does too."""
    x = rows()
    call, gpu, replays = prepared_call(block, x, UP, DOWN), registry.find_device(GPU), []
    for step in range(6):
        if (step, RANK) == (3, 1):
            with gpu.stream.in_use():
                gpu.arena(gpu._arena.nbytes + 1)
        with counting() as calls:
            call.run()
        assert_same_bits(el.Tensor(call.results[0]), block(x, UP, DOWN)[0])
        replays.append(calls["cuGraphLaunch"])
    assert replays == [0, 1, 1, 0, 1, 1]


def a_print_cuts_only_one_rank_s_program():
    def noisy(x, up, down):
        y, _ = block(x, up, down)
        el.debug.print("{}", y.sum())
        return block(y, up, down)[0]

    x = rows()
    call = prepared_call(noisy, x, UP, DOWN)
    for _ in range(3):
        call.run()
        assert_same_bits(el.Tensor(call.results[0]), block(block(x, UP, DOWN)[0], UP, DOWN)[0])


def one_rank_fails_an_index_check():
    def picking(x, up, down, ids):
        return block(el.take(x, ids, "batch").rename(pick="batch"), up, down)[0]

    compiled, x = el.jit(picking, shard={"mlp": SIZE}, device=GPU), rows()
    with pytest.raises(IndexError if RANK else el.ShardingError, match="6 is out of range"):
        compiled(x, UP, DOWN, IDS if RANK else IDS % 3)
    assert_same_bits(compiled(x, UP, DOWN, IDS % 3), picking(x, UP, DOWN, IDS % 3))


def one_rank_runs_out_of_memory():
    """The other must not enqueue a collective that would never end."""
    heap = driver.heaps[RANK % 2]
    capacity, heap.capacity = heap.capacity, 0 if RANK else heap.capacity
    with pytest.raises(MemoryError if RANK else el.ShardingError, match="out of memory"):
        el.jit(block, shard={"mlp": SIZE}, device=GPU)(rows(), UP, DOWN)
    heap.capacity = capacity
    check_block(GPU)


def own_sums_have_the_host_s_bits():
    for shape, dtype in [((5, 7), "float32"), ((), "float32"), ((4,), "int8"), ((4,), "bool")]:
        calls = check_own_sum(GPU, shape, dtype)
        assert calls["ncclSend"] and not (calls["ncclAllReduce"] or calls["cuMemcpyDtoHAsync"])
    check_own_sum(GPU, (0, 3))


def own_gathers_and_their_gradients():
    def f(x, weights):
        gathered, pull = el.vjp(lambda x: el.parallel.all_gather(x, axis=0), x)
        return gathered, pull(weights)[0]

    parts, weights = everyones((2,), "float32"), everyones((2 * SIZE,), "float32")
    gathered, gradient = el.jit(f, device=GPU)(parts[RANK], weights[RANK])
    assert_same_bits(gathered, np.concatenate(parts))
    assert_same_bits(gradient, reduce(np.add, weights)[2 * RANK : 2 * RANK + 2])


def gradients_are_summed_in_place():
    parts = everyones((300, 300), "float32")  # too large to be packed
    step = el.jit(lambda x: replicas_for(1).summed({"w": x * 2})["w"] * 4)
    own, heap = el.tensor(parts[RANK], device=GPU), driver.heaps[RANK % 2]
    capacity, heap.capacity = heap.capacity, sum(heap.live.values()) + int(2.6 * parts[0].nbytes)
    assert_same_bits(step(own), reduce(np.add, parts) * 8)
    heap.capacity = capacity


def replicas_of_two_shards():
    """Each rank is in two groups, with a link for each."""

    def step(x, up, down):
        return replicas.summed(block(x, up, down)[0])

    replicas, batches = replicas_for(2), [rows() for _ in range(SIZE // 2)]
    with counting() as calls:
        total = el.jit(step, shard={"mlp": 2}, device=GPU)(batches[replicas.index], UP, DOWN)
    assert calls["ncclCommInitRank"] == 2 and not calls["cuMemcpyDtoHAsync"]
    assert_same_bits(total, sum(block(x, UP, DOWN)[0] for x in batches))


def own_collectives_after_a_failure():
    compiled, x = el.jit(lambda x, i: el.parallel.all_reduce(x[i]), device=GPU), el.ones(3)
    with pytest.raises(IndexError if RANK else el.ShardingError):
        compiled(x, el.tensor(5 * RANK))
    with pytest.raises(el.ShapeError):
        el.jit(el.parallel.all_reduce, device=GPU)(el.ones(2 + RANK))
    assert compiled(x, el.tensor(0)).item() == SIZE


@contextmanager
def through_the_host(cause):
    """Afresh, since a group remembers what it has found out."""
    job()._links._by_gpus.clear()
    with warnings.catch_warnings(record=True) as caught, counting() as calls:
        warnings.simplefilter("always")
        yield
    assert not (calls["ncclAllReduce"] or calls["ncclSend"])
    assert [cause in str(warning.message) for warning in caught] == [True] * bool(cause), caught


def check_both(device):
    check_block(device)
    check_own_sum(device)


def without_a_link():
    gpu = registry.find_device(GPU)
    with through_the_host("share a GPU"):
        check_both("cuda:0")
    with through_the_host("" if RANK else "is not on a GPU"):
        check_both("cpu" if RANK else GPU)
    library.refuses = RANK == 1
    with through_the_host("ncclCommInitRank: invalid usage"):
        check_both(GPU)
    gpu.link_end.version += "0" * RANK
    with through_the_host("2.28.9, 2.28.90"):
        check_both(GPU)
    for lacking in ({1}, {0, 1}):
        if RANK in lacking:
            gpu.link_end = None
        with through_the_host("" if RANK in lacking else "lacks NCCL"):
            check_both(GPU)


for name in sys.argv[2:]:
    globals()[name]()
    print(f"rank {RANK}: {name}\n", end="", flush=True)
