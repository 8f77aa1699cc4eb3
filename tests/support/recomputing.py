"""A model's gradients over packed texts, with and without recomputing its blocks."""

from dataclasses import replace

import numpy as np

import einloom as el
from einloom._compiler import pipeline
from einloom._compiler.lowering.legalize import has_cpu_kernel
from einloom._ir.extents import upper_bound
from einloom.models._architecture.dropout import LoraDropout


def _gradient_of(model, recomputes, dropout):
    def gradient(frozen, trained, ids, positions, texts, rows):
        masks = LoraDropout(dropout, ids.astype("uint32")) if dropout else None
        architecture = replace(model._architecture, recomputes=recomputes, dropout=masks)

        def loss(trained):
            return el.sin(architecture.packed_states(frozen | trained, ids, positions, texts, rows=rows)).sum()

        return el.value_and_grad(loss)(trained)

    return gradient


def _arguments(model, tokens):
    rng, params = np.random.default_rng(0), model._running_params
    names = sorted(model._adapter.trained if model._adapter else params)
    # A new adapter's B is zero, and so would be the gradient of its A.
    trained = {name: params[name].astype("float32") + np.float32(0.02 if model._adapter else 0) for name in names}
    frozen = {name: weight for name, weight in params.items() if name not in trained}
    texts, positions = np.divmod(np.arange(tokens), 16 if model._architecture.packs_texts else tokens)
    of_tokens = [el.tensor(x, names=("seq",), dtype="int32") for x in (rng.integers(0, 200, tokens), positions, texts)]
    return frozen, trained, *of_tokens, el.tensor(np.arange(1, tokens, 2), names=("target",), dtype="int32")


def assert_same_gradients(model, dropout=0.0):
    plain, recomputed = (model._jit(_gradient_of(model, each, dropout), seq=64, target=64) for each in (False, True))
    for tokens in (37, 20):
        arguments = _arguments(model, tokens)
        (loss, got), (wanted_loss, wanted) = recomputed(*arguments), plain(*arguments)
        np.testing.assert_allclose(loss.item(), wanted_loss.item(), rtol=1e-5)
        largest = max(np.abs(gradient.numpy()).max() for gradient in wanted.values())
        assert largest > 0
        for name in wanted:
            np.testing.assert_allclose(got[name], wanted[name], rtol=0, atol=1e-5 * largest, err_msg=name)


def arena_bytes(model, tokens, recomputes, dropout=0.0):
    """From the plan alone, so that no kernel is compiled."""
    leaves, structure = el.tree.flatten(_arguments(model, tokens))
    gradient = _gradient_of(model, recomputes, dropout)
    types = [leaf._value.type for leaf in leaves]
    graph = el.trace(lambda *flat: el.tree.flatten(gradient(*el.tree.unflatten(structure, flat)))[0], *types)._graph
    fused = pipeline.fuse(pipeline.optimise(graph, has_cpu_kernel), lambda _: 64, [type_._encoding for type_ in types])
    plan = pipeline.plan(fused, [None] * len(fused.inputs), donated=())
    return sum(max(map(upper_bound, sizes)) for sizes in plan.slot_sizes)
