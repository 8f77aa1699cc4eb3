"""Train a convolutional network to tell four shapes apart in noisy pictures: `python examples/shapes_convnet.py`."""

import einloom as el
from einloom import nn

SHAPES = ("disc", "square", "ring", "cross")
SIDE, CHANNELS = 24, (1, 16, 32, 64)
BATCH, STEPS = 64, 1000


def pictures(key, count):
    """Each has one shape, of any size, place and angle."""
    for_labels, for_poses, for_noise = el.random.split(key, 3)
    labels = el.random.randint(for_labels, (count,), 0, len(SHAPES))
    left, top, size, angle = el.random.uniform(for_poses, (4, count, 1, 1))
    pixels, radius, angle = el.linspace(-1, 1, SIDE), 0.4 + 0.25 * size, el.pi * angle
    x, y = (pixels - 0.6 * (left - 0.5)) / radius, (pixels[:, None] - 0.6 * (top - 0.5)) / radius
    u, v = abs(x * el.cos(angle) + y * el.sin(angle)), abs(y * el.cos(angle) - x * el.sin(angle))
    disc, square = el.hypot(u, v) < 1, el.maximum(u, v) < 0.85
    ring, cross = disc & (el.hypot(u, v) > 0.6), disc & (el.minimum(u, v) < 0.25)
    drawn = el.stack([disc, square, ring, cross], 1)[el.arange(count), labels]
    return (drawn + 0.2 * el.random.normal(for_noise, drawn.shape))[..., None], labels


def init(key):
    *for_kernels, for_head = el.random.split(key, len(CHANNELS))
    layers = [
        (el.random.normal(own, (outputs, inputs, 3, 3)) * (2 / (9 * inputs)) ** 0.5, el.zeros(outputs))
        for own, inputs, outputs in zip(for_kernels, CHANNELS, CHANNELS[1:])
    ]
    return {"layers": layers, "head": 0.1 * el.random.normal(for_head, (CHANNELS[-1], len(SHAPES)))}


def logits(params, images):
    """Images are `[batch, height, width, channels]`."""
    x = images
    for weight, bias in params["layers"]:
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, weight, bias, padding=1)), 2)
    return x.max((1, 2)) @ params["head"]


def loss(params, images, labels):
    return nn.cross_entropy(logits(params, images), labels)


def main(steps=STEPS):
    optimizer = el.optim.adamw(el.optim.warmup_cosine(peak=3e-3, warmup=20, steps=steps))

    def update(params, state, key):
        value, grads = el.value_and_grad(loss)(params, *pictures(key, BATCH))
        return value, *optimizer.step(params, grads, state)

    update = el.jit(update, donate_argnums=(0, 1))
    for_weights, for_batches, for_testing = el.random.split(el.random.key(0), 3)
    params = init(for_weights)
    state = optimizer.init(params)
    for step in range(1, steps + 1):
        value, params, state = update(params, state, el.random.fold_in(for_batches, step))
        if step % 100 == 0:
            print(f"step {step}: loss {value:.3f}")

    images, labels = pictures(for_testing, 1000)
    guesses = el.jit(logits)(params, images).argmax(-1)
    for row in images[0, :, :, 0].numpy():
        print("".join("##" if pixel > 0.5 else "  " for pixel in row))
    accuracy = (guesses == labels).mean().item()
    print(f"It takes this for a {SHAPES[guesses[0]]}, and is right about {accuracy:.1%} of new pictures.")
    return accuracy


if __name__ == "__main__":
    main()
