"""Sharded programs, run by the interpreter or compiled."""

from collections import Counter

import numpy as np

import einloom as el
from einloom._compiler import pipeline
from einloom._compiler.partition.collectives import Threads
from einloom._ir.builder import Builder
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding
from tests.support.compiled import assert_close


def partitioned(f, arguments, names, shards):
    sharding = Sharding(shards, dict.fromkeys(names, 1))
    with Builder(sharding=sharding):
        graph = el.trace(f, *arguments)._graph
    return pipeline.split(graph, sharding, Threads(shards))


def collectives(graph):
    """The type of each all-reduce's and each all-gather's result, counted."""
    found = Counter()
    for operation in graph.operations:
        if isinstance(body := getattr(operation.primitive, "body", None), Graph):
            found += collectives(body)
        elif operation.primitive.name in ("all_reduce", "all_gather"):
            found[operation.primitive.name, operation.results[1].shape] += 1
    return found


def interpreted_in_shards(f, arguments, names, shards):
    split, parts = partitioned(f, arguments, names, shards), []
    for x, cut in zip(map(np.asarray, arguments), split.inputs):
        parts += [x] if cut is None else np.split(x, np.cumsum(cut.sizes)[:-1], cut.axis)
    results = map(np.asarray, el.Program(split.graph)(*parts))
    return [
        np.concatenate([next(results) for _ in cut.sizes], cut.axis) if cut else next(results) for cut in split.outputs
    ]


def check_sharded_program(program, shards):
    """Splits random axes of a generated program's arguments, and donates some."""
    random, function = program.random, program.function()
    rng = np.random.default_rng(random.getrandbits(32))
    sizes = {name: random.randint(1, bound) for name, bound in program.bounds.items()}
    tensors = [x.draw(rng, sizes) for x in program.inputs]
    named = [
        x.named(*[e if e in sizes else f"{given.name}.{axis}" for axis, e in enumerate(given.shape)])
        for x, given in zip(tensors, program.inputs)
    ]
    names = [name for x in named for name in x.names or () if name not in sizes]
    shard = dict.fromkeys(random.sample(names, min(len(names), random.randint(1, 3))), shards)
    donated = [i for i in range(len(named)) if random.random() < 0.3]

    def f(*xs):
        return function(*[x if like.names else x.unnamed() for x, like in zip(xs, tensors)])

    wanted, compiled = function(*tensors), el.jit(f, donate_argnums=donated, dynamic=program.bounds, shard=shard)
    for _ in range(2):
        results = compiled(*[el.tensor(x) if i in donated else x for i, x in enumerate(named)])
        for node, result, reference in zip(program.outputs, results, wanted, strict=True):
            assert_close(result, reference, node.error, f"{node} at {sizes}, with shard={shard}, in\n{program}")
