"""Small networks with any mix of layer states, and engines for them."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._distributed.process_group import OneProcess
from einloom._engine.cache_size import size_cache
from einloom._engine.engine import Engine, EngineSettings, Weighted
from einloom._engine.generator import Generator
from einloom._engine.grammar import Grammars
from einloom._engine.layer_state import PagedState, RecurrentState
from einloom._engine.scheduler import StepLimits
from einloom._engine.stepper import Stepper, unit_bytes
from einloom._ir.sharding import Sharding
from einloom._text.prompts import PromptEncoder
from einloom._text.stop_tokens import StopTokens

VOCAB, HEADS, DIM, TAPS, CONTEXT = 24, 2, 8, 3, 400
CONVOLUTION = RecurrentState((("past", TAPS - 1), ("kv_heads", HEADS), ("dim", DIM)))
DELTA_RULE = RecurrentState((("kv_heads", HEADS), ("dim", DIM), ("value_dim", DIM)))
_SCALE, _SOFTCAP = 0.5, 5.0


def paged(window=None):
    return PagedState(HEADS, DIM, "float32", window)


@dataclass(frozen=True)
class Toy:
    """Each layer mixes the tokens in its own way, and adds the result."""

    layer_states: tuple
    context_length: int = CONTEXT
    vocab = VOCAB

    def step(self, params, state, batch):
        def mix(number, x):
            declared, held = self.layer_states[number], state[number]
            if declared == CONVOLUTION:
                mixed, state[number] = held.convolved(x, params["taps"], batch.loads, batch.saves)
            elif declared == DELTA_RULE:
                mixed, state[number] = held.delta_rule(*_delta_operands(x), batch.loads, batch.saves)
            else:
                state[number] = held.written(x, x, batch, declared.window)
                q, sinks = x.expand(group=1), params["sinks"]
                mixed = state[number].attend(q, batch, _SCALE, declared.window, _SOFTCAP, sinks)
            return mixed

        return self._head(params, el.take(self._layers(params, batch.ids, mix), batch.rows, "seq")), state

    def whole(self, params, ids):
        def mix(number, x):
            declared, keys = self.layer_states[number], x.rename(seq="key")
            if declared == CONVOLUTION:
                return el.nn.short_conv(x, params["taps"])
            if declared == DELTA_RULE:
                return el.nn.gated_delta_rule(*_delta_operands(x))
            options = {"window": declared.window, "softcap": _SOFTCAP, "sinks": params["sinks"]}
            return el.nn.attention(x.expand(group=1), keys, keys, causal=True, scale=_SCALE, **options)

        return self._head(params, self._layers(params, el.tensor(ids, "seq"), mix))

    def _layers(self, params, ids, mix):
        x = el.take(params["table"], ids, "vocab")
        for number in range(len(self.layer_states)):
            mixed = mix(number, el.tanh(x))
            mixed = mixed.rename(value_dim="dim") if "value_dim" in mixed.sizes else mixed
            x = x + (mixed.sum("group") if "group" in mixed.sizes else mixed)
        return x

    def _head(self, params, x):
        return el.contract(x, params["head"], ("kv_heads", "dim"))


def _delta_operands(x):
    gate = el.nn.sigmoid(x.sum("dim"))
    return x, x * DIM**-0.5, x.rename(dim="value_dim"), gate * -0.02, gate * 0.3


TOYS = {
    "mixed": Toy((CONVOLUTION, paged(20), DELTA_RULE, paged(), paged(49))),
    "windowed": Toy((paged(20),)),
    "recurrent": Toy((CONVOLUTION, DELTA_RULE)),
}


@cache
def toy_params():
    features = {"kv_heads": HEADS, "dim": DIM}
    shapes = {
        "table": {"vocab": VOCAB, **features},
        "head": {"vocab": VOCAB, **features},
        "taps": {"tap": TAPS, **features},
        "sinks": {"kv_heads": HEADS, "group": 1},
    }
    random = np.random.default_rng(0)
    return {
        name: el.tensor(0.5 * random.standard_normal(tuple(axes.values()), np.float32), tuple(axes))
        for name, axes in shapes.items()
    }


@cache
def _stepper(name, device, shards):
    return Stepper(TOYS[name], device, Sharding(shards, {"kv_heads": 1}) if shards > 1 else None)


def toy_generator(name, speculate=False, pools=None, device=CPU, shards=1, shared=True, **limits):
    """`speculate` may name a toy. `pools` gives the `PoolSize` for a kind of memory.

    A `shared` step keeps the threads that it was first compiled with.
    """
    stepper = _stepper if shared else _stepper.__wrapped__
    model = Weighted(stepper(name, device, shards), toy_params())
    draft = Weighted(stepper(speculate, device, shards), toy_params()) if speculate in TOYS else None
    size = size_cache(None, unit_bytes(model.stepper, draft and draft.stepper), CONTEXT)
    if pools:
        size = replace(size, pools={kind: pools(kind) for kind in size.pools})
    processes = OneProcess(shards)
    engine = Engine(model, EngineSettings(size, bool(speculate), draft, StepLimits(**limits)), processes)
    prompts = PromptEncoder(None, None, {}, StopTokens(frozenset(), None), VOCAB, CONTEXT)
    return Generator(engine, None, prompts, Grammars(None, VOCAB), processes)
