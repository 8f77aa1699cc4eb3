"""Train a small transformer from scratch to reverse strings of digits: `python examples/reverse_digits.py`."""

import numpy as np

import einloom as el
from einloom import contract, nn

DIGITS, SEPARATOR = 8, 10
SIZES = {"vocab": 11, "embed": 64, "heads": 4, "dim": 16, "mlp": 128}
LAYERS, BATCH, STEPS = 2, 32, 600


def init(key):
    keys = iter(el.random.split(key, 2 + 6 * LAYERS))

    def weight(*axes):
        return el.random.normal(next(keys), [SIZES[axis] for axis in axes], axes) * SIZES["embed"] ** -0.5

    def block():
        attention = {name: weight("heads", "dim", "embed") for name in "qkvo"}
        return attention | {"up": weight("mlp", "embed"), "down": weight("embed", "mlp")}

    ends = {"embedding": weight("vocab", "embed"), "head": weight("vocab", "embed")}
    return ends | {"blocks": [block() for _ in range(LAYERS)]}


def norm(x):
    return nn.rms_norm(x, None, axis="embed")


def attend(p, x):
    frequencies = 100.0 ** -el.arange(0, 1, 2 / SIZES["dim"], names="dim")
    angles = el.arange(x.sizes["seq"], names="seq").expand_like(frequencies) * frequencies
    q, k = (nn.rope(contract(x, p[name], "embed"), el.cos(angles), el.sin(angles), axis="dim") for name in "qk")
    v = contract(x, p["v"], "embed")
    mixed = nn.attention(q, k.rename(seq="key"), v.rename(seq="key"), causal=True)
    return contract(mixed, p["o"], ("heads", "dim"))


def logits(params, ids):
    x = el.take(params["embedding"], ids, axis="vocab")
    for p in params["blocks"]:
        x = x + attend(p, norm(x))
        x = x + contract(nn.gelu(contract(norm(x), p["up"], "embed")), p["down"], "mlp")
    return contract(norm(x), params["head"], "embed")


def loss(params, ids):
    predicted = logits(params, ids)[{"seq": slice(DIGITS, -1)}]
    return nn.cross_entropy(predicted, ids[{"seq": slice(DIGITS + 1, None)}], axis="vocab")


def examples(rng, count):
    """Digits, the separator, and the digits backwards."""
    digits = rng.integers(0, 10, (count, DIGITS))
    return el.tensor(np.hstack([digits, np.full((count, 1), SEPARATOR), digits[:, ::-1]]), ("batch", "seq"))


def main():
    optimizer = el.optim.adamw(el.optim.warmup_cosine(peak=5e-3, warmup=20, steps=STEPS), clip_norm=1.0)

    def update(params, state, ids):
        value, grads = el.value_and_grad(loss)(params, ids)
        return value, *optimizer.step(params, grads, state)

    update = el.jit(update, donate_argnums=(0, 1))
    rng, params = np.random.default_rng(0), init(el.random.key(0))
    state = optimizer.init(params)
    for step in range(1, STEPS + 1):
        value, params, state = update(params, state, examples(rng, BATCH))
        if step % 100 == 0:
            print(f"step {step}: loss {value:.4f}")

    following = el.jit(lambda ids: logits(params, ids)[{"seq": slice(-1, None)}].argmax("vocab"), dynamic={"seq": 16})
    wanted = examples(rng, 200)
    ids = wanted[{"seq": slice(DIGITS + 1)}]
    for _ in range(DIGITS):
        ids = el.concat([ids, following(ids)], "seq")
    accuracy = (ids == wanted).all("seq").mean().item()
    print(f"{accuracy:.0%} of new strings come out reversed, such as {ids[0].numpy()}")
    return accuracy


if __name__ == "__main__":
    main()
