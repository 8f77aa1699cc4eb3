"""Writing a random program as Python source, each value with a bound on how far two correct evaluations may differ.

Inputs are small whole numbers, so most values are exact in any order of evaluation and their bound is zero.
Discontinuous operations take only such values. The integers that wrap are exact, and their bound is their dtype's.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

import einloom as el
from einloom._ir import extents
from einloom._tensor.values.dynamic import as_extent
from tests.support.compiled import DTYPES, FLOATS, eps

WRAPPING = ("int8", "int16", "uint8", "uint16", "uint32", "uint64")
_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 26, 33, 64, 67)
_LONG_EXTENTS = (100, 131, 256, 300, 800, 1025, 2048)
_LARGEST_SIZE = 300_000
_LARGEST_VALUE = 20_000  # well inside float16


@dataclass(frozen=True)
class Node:
    name: str
    tensor: el.Tensor
    bound: float  # on its magnitude
    error: float
    whole: bool

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return self.tensor.shape

    @property
    def rank(self):
        return self.tensor.ndim

    @property
    def dtype(self):
        return self.tensor.dtype.name


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple  # of ints and the names of dynamic axes
    dtype: str
    low: int
    high: int

    def draw(self, rng, sizes):
        array = rng.integers(self.low, self.high + 1, [sizes.get(e, e) for e in self.shape]).astype(self.dtype)
        names = [e if e in sizes else f"axis{i}" for i, e in enumerate(self.shape)]
        return el.tensor(array, names if set(names) & set(sizes) else None)


class _Unsuitable(Exception):
    """The chosen step does not apply to the chosen value."""


def require(condition):
    if not condition:
        raise _Unsuitable


def most(extent):
    return extents.upper_bound(as_extent(extent))


def least(extent):
    return extents.lower_bound(as_extent(extent))


def _same(a, b):
    return list(map(as_extent, a)) == list(map(as_extent, b))


def wide_eps(dtype):
    return eps("float64" if dtype == "float64" else "float32")


class ProgramWriter:
    """A step is a method that adds lines, given an earlier value. A subclass names those for each kind of value."""

    steps = wrapping_steps = ()

    def __init__(self, random, steps, bounds=None, empty=False, long=False):
        """`empty` allows axes without elements, and `long` adds one that reaches blocking, packing and threads."""
        self.random, self.bounds = random, bounds or {}
        self.inputs, self.nodes, self.lines = [], [], {}
        self._dtype = random.choice(("float32", "float32", *DTYPES))
        self._static = [*random.sample(_EXTENTS, 3), *[0] * empty, *random.sample(_LONG_EXTENTS, long)]
        probes = [el.spec("float32", **{name: 1}) for name in self.bounds]
        el.trace(lambda *traced: self._generate(traced, steps), *probes, dynamic=self.bounds)
        computed = [node for node in self.nodes if self.lines[node.name] != node.name.replace("v", "x")]
        unused = [node for node in self.nodes if not any(node.name in self._uses(line) for line in self.lines)]
        # Drawn with replacement, so that a result can be returned twice, and an argument as it came.
        extra = random.choices(3 * computed + self.nodes, k=random.choice((0, 0, 1, 2, 3)))
        self.outputs = unused + extra

    def _uses(self, name):
        return re.findall(r"\bv\d+\b", self.lines[name])

    def source(self):
        needed = {node.name for node in self.outputs}
        for name in reversed(self.lines):
            needed.update(self._uses(name) if name in needed else ())
        body = [f"    {name} = {line}" for name, line in self.lines.items() if name in needed]
        head = f"def f({', '.join(x.name for x in self.inputs)}):"
        return "\n".join([head, *body, f"    return [{', '.join(map(str, self.outputs))}]"])

    def function(self):
        scope = {"el": el}
        exec(self.source(), scope)
        return scope["f"]

    def __repr__(self):
        inputs = ", ".join(f"{x.name}: {x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"# {inputs}; dynamic={self.bounds}\n{self.source()}"

    def _generate(self, probes, steps):
        self._scope = {"el": el}
        self._symbols = {name: probe.shape[0] for name, probe in zip(self.bounds, probes)}
        shape = self.random.sample(self._static, self.random.choice((1, 2, 2, 3, 3)))
        shape = [*self._symbols.values(), shape[0]] if probes else shape
        self._fresh(shape if math.prod(map(most, shape)) <= _LARGEST_SIZE else shape[:-1])
        kinds = [*self.random.sample(self.steps, self.random.choice((3, 6, len(self.steps)))), *self.steps[:3]]
        for _ in range(20 * steps):
            x = self.nodes[-1] if self.random.random() < 0.7 else self.random.choice(self.nodes)
            before = len(self.inputs), len(self.nodes)
            try:
                getattr(self, self.random.choice(self.wrapping_steps if x.dtype in WRAPPING else kinds))(x)
                steps -= 1
            except _Unsuitable:
                del self.inputs[before[0] :], self.nodes[before[1] :]
                self.lines = {node.name: self.lines[node.name] for node in self.nodes}
            if not steps:
                break

    def _extent(self):
        return self.random.choice([*self._static, *self._symbols.values()])

    def _spell(self, extent):
        if isinstance(extent, int):
            return str(extent)
        return next(f"{n}.shape[{a}]" for n in self.nodes for a, e in enumerate(n.shape) if _same([e], [extent]))

    def _spell_all(self, shape):
        return "(" + "".join(self._spell(extent) + ", " for extent in shape) + ")"

    def _add(self, line, bound, error=0.0, whole=True, roundings=0):
        """`roundings` count unless the value is a whole number that its dtype holds."""
        tensor = eval(line, self._scope)
        dtype = tensor.dtype.name
        require(math.prod(map(most, tensor.shape)) <= _LARGEST_SIZE and tensor.ndim <= 5)
        if error or not whole or bound * eps(dtype) > 1:
            error += roundings * eps(dtype) * bound
        if dtype in WRAPPING:
            bound = np.iinfo(dtype).max + 1
        require(dtype in WRAPPING or (bound <= _LARGEST_VALUE and error < 0.1))
        node = Node(f"v{len(self.nodes)}", tensor, 1 if dtype == "bool" else bound + error, error, whole)
        self.nodes.append(node)
        self.lines[node.name], self._scope[node.name] = line, tensor
        return node

    def _moved(self, line, *sources):
        """A value whose elements are those of the sources."""
        bound, error = max(x.bound for x in sources), max(x.error for x in sources)
        mixed = len({x.dtype for x in sources}) > 1
        return self._add(line, bound, error, all(x.whole for x in sources), roundings=mixed)

    def _fresh(self, shape, dtype=None, low=-3, high=3):
        """A new argument. An axis that is neither static nor a dynamic axis itself is cut from a longer one."""
        dtype = dtype or (self._dtype if self.random.random() < 0.8 else self.random.choice(DTYPES))
        declared, cuts = [], []
        for extent in shape:
            direct = isinstance(extent, int) or (repr(extent) in self.bounds and repr(extent) not in declared)
            declared.append(repr(extent) if direct and not isinstance(extent, int) else most(extent))
            cuts.append(":" if direct else f":{self._spell(extent)}")
        name = f"x{len(self.nodes)}"
        self.inputs.append(Input(name, tuple(declared), dtype, 0 if dtype == "bool" else low, high))
        self._scope[name] = el.zeros([self._symbols.get(e, e) for e in declared], dtype)
        line = name + ".unnamed()" * any(e in self.bounds for e in declared)
        node = self._add(line + f"[{', '.join(cuts)}]" * any(cut != ":" for cut in cuts), max(-low, high, 1))
        require(_same(node.shape, shape))
        return node

    def _like(self, shape, dtype=None):
        """An earlier value of this shape, a transposed argument or a plain one."""
        dtypes = DTYPES if dtype is None else [dtype]
        known = [node for node in self.nodes if _same(node.shape, shape) and node.dtype in dtypes]
        if known and self.random.random() < 0.7:
            return self.random.choice(known)
        if len(shape) > 1 and self.random.random() < 0.3:
            x = self._fresh(shape[::-1], dtype)
            return self._moved(f"{x}.T", x)
        return self._fresh(shape, dtype)

    def _partner(self, x):
        shape = list(x.shape)
        if self.random.random() < 0.4:
            shape = [e if self.random.random() < 0.6 else 1 for e in shape[self.random.randint(0, x.rank) :]]
        return self._like(shape)

    def _axis(self, x):
        require(x.rank)
        return self.random.randrange(x.rank)

    def _axes(self, x):
        require(x.rank)
        axes = tuple(self.random.sample(range(x.rank), self.random.choice((1, self.random.randint(1, x.rank)))))
        return axes, [x.shape[axis] for axis in axes]

    def _indices(self, shape, extent):
        require(least(extent) > 0)
        return self._fresh(shape, self.random.choice(("int32", "int64")), -least(extent), least(extent) - 1)

    def _float(self, x):
        return x if x.dtype in FLOATS else self._add(f"{x}.astype('float32')", x.bound)
