"""Train a small GPT from scratch, a byte at a time, and let it write: `python examples/small_gpt.py [text file]`.

Without a file it reads the language reference that comes with Python.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import einloom as el
from einloom import contract, nn

SIZES = {"vocab": 256, "embed": 128, "heads": 4, "dim": 32, "mlp": 512}
LAYERS, CONTEXT, BATCH, STEPS = 3, 64, 16, 600
TEMPERATURE = 0.7


def init(key):
    keys = iter(el.random.split(key, 2 + 6 * LAYERS))

    def weight(*axes):
        return 0.04 * el.random.normal(next(keys), [SIZES[axis] for axis in axes], axes)

    def block():
        attention = {name: weight("heads", "dim", "embed") for name in "qkvo"}
        return attention | {"up": weight("mlp", "embed"), "down": weight("embed", "mlp")}

    ends = {"embedding": weight("vocab", "embed"), "head": weight("vocab", "embed")}
    return ends | {"blocks": [block() for _ in range(LAYERS)]}


def norm(x):
    return nn.rms_norm(x, None, axis="embed")


def alibi(score, at):
    """Each head attends less to what lies further back, at a rate of its own. That is all it knows of positions."""
    return score - 0.25**at.head * (at.query - at.key)


def attend(p, x):
    q, k, v = (contract(x, p[name], "embed") for name in "qkv")
    mixed = nn.attention(q, k.rename(seq="key"), v.rename(seq="key"), causal=True, score=alibi)
    return contract(mixed, p["o"], ("heads", "dim"))


def logits(params, ids):
    x = el.take(params["embedding"], ids, axis="vocab")
    for p in params["blocks"]:
        x = x + attend(p, norm(x))
        x = x + contract(nn.gelu(contract(norm(x), p["up"], "embed")), p["down"], "mlp")
    return contract(norm(x), params["head"], "embed")


def loss(params, text, key):
    """On passages that start anywhere in the text."""
    starts = el.random.randint(key, (BATCH, 1), 0, len(text) - CONTEXT)
    passages = text[starts + el.arange(CONTEXT + 1)]
    given, following = passages[:, :-1].named("batch", "seq"), passages[:, 1:].named("batch", "seq")
    return nn.cross_entropy(logits(params, given), following, axis="vocab")


def write(params, context, key, length):
    def add_byte(context, position):
        last = logits(params, context.named("seq"))[{"seq": -1}]
        byte = el.random.categorical(el.random.fold_in(key, position), last / TEMPERATURE, axis="vocab").astype("uint8")
        return el.roll(context, -1).at[-1].set(byte), byte

    return el.scan(add_byte, context, el.arange(length))[1]


def main(path=None, steps=STEPS):
    data = Path(path).read_bytes() if path else " ".join("".join(topics.values()).split()).encode()
    if len(data) < 100 * CONTEXT:
        sys.exit(f"{path} has {len(data):,} bytes; learning takes at least {100 * CONTEXT:,}")
    text, held_out = map(el.tensor, np.split(np.frombuffer(data, np.uint8), [len(data) * 9 // 10]))
    optimizer = el.optim.adamw(el.optim.warmup_cosine(peak=5e-3, warmup=steps // 20, steps=steps), clip_norm=1.0)

    def update(params, state, key):
        return optimizer.step(params, el.grad(loss)(params, text, key), state)

    update, evaluate = el.jit(update, donate_argnums=(0, 1)), el.jit(loss)
    for_weights, for_batches, for_testing, for_writing = el.random.split(el.random.key(0), 4)
    params = init(for_weights)
    state = optimizer.init(params)
    for step in range(1, steps + 1):
        params, state = update(params, state, el.random.fold_in(for_batches, step))
        if step % 100 == 0:
            print(f"step {step}: held-out loss {evaluate(params, held_out, for_testing):.3f}")

    written = el.jit(write, static_argnames="length")(params, held_out[:CONTEXT], for_writing, length=400)
    print(repr(written.numpy().tobytes().decode(errors="replace")))
    return evaluate(params, held_out, for_testing).item()


if __name__ == "__main__":
    main(*sys.argv[1:2])
