"""Random subscripts of every kind that NumPy takes, and what updating at them must give."""

import numpy as np

METHODS = ("set", "add", "multiply", "min", "max")
_UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def updated(x, index, method, values):
    """One element at a time, in the order of `x[index]`."""
    places = np.asarray(np.arange(x.size).reshape(x.shape)[index])
    result = x.copy().reshape(-1)
    for place, value in zip(places.ravel(), np.broadcast_to(values, places.shape).ravel()):
        result[place] = value if method == "set" else _UFUNCS[method](result[place], value)
    return result.reshape(x.shape)


def random_case(random, dtype=None):
    """An array, a valid subscript of it, and values that broadcast to what that selects."""
    rng = np.random.default_rng(random.getrandbits(32))
    dtype = dtype or random.choice(("float32", "float32", "float64", "int32", "int64"))
    shape = random.choices((0, 1, 2, 3, 5, 9), (1, 4, 6, 8, 6, 2), k=random.choices(range(6), (1, 3, 6, 8, 6, 1))[0])
    x = rng.integers(-9, 10, shape).astype(dtype)
    while True:
        index = _subscript(random, rng, shape)
        try:
            selected = np.shape(x[index])
        except IndexError:
            continue
        stretched = [extent if random.random() < 0.8 else 1 for extent in selected]
        dropped = random.choice((0, 0, random.randint(0, len(selected))))
        return x, index, np.asarray(rng.choice([-2, -1, 0, 1, 1, 2, 3], stretched[dropped:])).astype(dtype)


def _subscript(random, rng, shape):
    common = random.choices((0, 1, 2, 3, 4), (1, 3, 6, 6, 4), k=random.choice((1, 1, 2)))
    entries, axis = [], 0
    while axis < len(shape) and random.random() < 0.95:
        kind = random.choices(("array", "integer", "slice", "whole", "mask", "new", "rest"), (8, 3, 4, 3, 1, 2, 2))[0]
        extent, taken = shape[axis], 1
        if kind == "array":
            own = [size if random.random() < 0.8 else 1 for size in common][random.choice((0, 0, 0, 1)) :]
            array = np.asarray(rng.integers(-extent, max(extent, 1), own)).astype(random.choice(("int32", "int64")))
            entries.append(array.tolist() if array.size and random.random() < 0.2 else array)
        elif kind == "integer":
            entries.append(random.randint(-extent, extent))
        elif kind == "slice":
            ends = [random.choice((None, None, random.randint(-extent - 1, extent + 1))) for _ in range(2)]
            entries.append(slice(*ends, random.choice((None, None, 2, -1, -2, 2**62))))
        elif kind == "whole":
            entries.append(slice(None))
        elif kind == "mask":
            taken = random.randint(0, min(2, len(shape) - axis))
            entries.append(rng.random(shape[axis : axis + taken]) < 0.6)
        else:
            taken = 0 if kind == "new" else random.randint(0, len(shape) - axis) // 2
            entries.append(None if kind == "new" else ...)
        axis += taken
    return entries[0] if len(entries) == 1 and random.random() < 0.5 else tuple(entries)


def as_arguments(index):
    """The subscript's integer arrays, and a function that puts others in their places."""
    entries = index if isinstance(index, tuple) else (index,)
    places = [i for i, entry in enumerate(entries) if isinstance(entry, np.ndarray) and entry.dtype != bool]

    def build(arrays):
        given = dict(zip(places, arrays))
        return tuple(given.get(i, entry) for i, entry in enumerate(entries))

    return [entries[i] for i in places], build
