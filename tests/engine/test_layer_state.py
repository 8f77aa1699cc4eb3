"""The engine serves whatever state a network's layers declare."""

import numpy as np
from numpy.testing import assert_allclose

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._distributed.process_group import OneProcess
from einloom._engine.cache_size import size_cache
from einloom._engine.engine import Engine, EngineSettings, Weighted
from einloom._engine.layer_state import PagedState
from einloom._engine.requests import Scoring
from einloom._engine.scheduler import StepLimits
from einloom._engine.stepper import Stepper, unit_bytes

RNG = np.random.default_rng(0)


class Unlike:
    """Two layers of different shapes and dtypes, and a third that reads the keys of the first."""

    context_length, vocab = 200, 24
    layer_states = PagedState(2, 12, "float32"), PagedState(1, 24, "float16")

    def layers(self, x, attend):
        for number, (heads, dim) in enumerate([(2, 12), (1, 24), (2, 12)]):
            by_heads = x.split_axis("vocab", kv_heads=heads, dim=dim)
            x = x + attend(number, by_heads).merge_axes(("kv_heads", "group", "dim"), "vocab")
        return x

    def step(self, params, state, batch):
        def attend(number, x):
            if number < 2:
                state[number] = state[number].written(x, x, batch)
            return state[number % 2].attend(x.expand(group=1), batch, 0.2)

        return el.take(self.layers(el.take(params["table"], batch.ids, "id"), attend), batch.rows, "seq"), state

    def whole(self, table, ids):
        kept = []

        def attend(number, x):
            kept.append(x.rename(seq="key").astype(self.layer_states[number % 2].dtype).astype("float32"))
            own = kept[number % 2]
            return el.nn.attention(x.expand(group=1), own, own, causal=True, scale=0.2).transpose(*AXES)

        return self.layers(el.take(table, el.tensor(ids, "seq"), "id"), attend)


AXES = "seq", "kv_heads", "group", "dim"


def test_layers_may_differ_and_share():
    network, table = Unlike(), el.tensor(RNG.standard_normal((24, 24), np.float32), ("id", "vocab"))
    stepper = Stepper(network, CPU)
    assert stepper.page_bytes == 2 * 16 * 24 * (4 + 2)
    settings = EngineSettings(size_cache(None, unit_bytes(stepper), 200), False, limits=StepLimits(prompt_tokens=37))
    engine = Engine(Weighted(stepper, {"table": table}), settings, OneProcess(1))
    ids = RNG.integers(24, size=150).tolist()
    engine.submit(request := Scoring(ids, None))
    engine.run_until(lambda: request.has_ended, [request])
    wanted = el.nn.log_softmax(network.whole(table, ids), axis="vocab").numpy()
    assert_allclose(request.logprobs, wanted[np.arange(149), ids[1:]], atol=2e-3)
