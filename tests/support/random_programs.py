"""Random programs as Python source, each value with a bound on how far two correct evaluations may differ.

Inputs are small whole numbers, so most values are exact in any order of evaluation and their bound is zero.
Discontinuous operations take only such values.
"""

import math
import re
from dataclasses import dataclass, replace

import einloom as el
from einloom._ir import extents
from einloom._tensor.values.dynamic import as_extent
from tests.support.compiled import DTYPES, FLOATS, eps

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


def _require(condition):
    if not condition:
        raise _Unsuitable


def _most(extent):
    return extents.upper_bound(as_extent(extent))


def _least(extent):
    return extents.lower_bound(as_extent(extent))


def _same(a, b):
    return list(map(as_extent, a)) == list(map(as_extent, b))


def _wide_eps(dtype):
    return eps("float64" if dtype == "float64" else "float32")


class RandomProgram:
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
        self._fresh(shape if math.prod(map(_most, shape)) <= _LARGEST_SIZE else shape[:-1])
        kinds = self.random.sample(_STEPS, self.random.choice((3, 6, len(_STEPS)))) + _STEPS[:3]
        for _ in range(20 * steps):
            x = self.nodes[-1] if self.random.random() < 0.7 else self.random.choice(self.nodes)
            before = len(self.inputs), len(self.nodes)
            try:
                self.random.choice(kinds)(self, x)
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
        _require(math.prod(map(_most, tensor.shape)) <= _LARGEST_SIZE and tensor.ndim <= 5)
        if error or not whole or bound * eps(dtype) > 1:
            error += roundings * eps(dtype) * bound
        _require(bound <= _LARGEST_VALUE and error < 0.1)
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
            declared.append(repr(extent) if direct and not isinstance(extent, int) else _most(extent))
            cuts.append(":" if direct else f":{self._spell(extent)}")
        name = f"x{len(self.nodes)}"
        self.inputs.append(Input(name, tuple(declared), dtype, 0 if dtype == "bool" else low, high))
        self._scope[name] = el.zeros([self._symbols.get(e, e) for e in declared], dtype)
        line = name + ".unnamed()" * any(e in self.bounds for e in declared)
        node = self._add(line + f"[{', '.join(cuts)}]" * any(cut != ":" for cut in cuts), 3)
        _require(_same(node.shape, shape))
        return node

    def _like(self, shape, dtype=None):
        """An earlier value of this shape, a transposed argument or a plain one."""
        known = [node for node in self.nodes if _same(node.shape, shape) and dtype in (None, node.dtype)]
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
        _require(x.rank)
        return self.random.randrange(x.rank)

    def _axes(self, x):
        _require(x.rank)
        axes = tuple(self.random.sample(range(x.rank), self.random.choice((1, self.random.randint(1, x.rank)))))
        return axes, [x.shape[axis] for axis in axes]

    def _indices(self, shape, extent):
        _require(_least(extent) > 0)
        return self._fresh(shape, self.random.choice(("int32", "int64")), -_least(extent), _least(extent) - 1)

    def _float(self, x):
        return x if x.dtype in FLOATS else self._add(f"{x}.astype('float32')", x.bound)

    def arithmetic(self, x):
        x, y = self.random.sample([x, self._partner(x)], 2)
        operator = self.random.choice("+-*")
        _require(operator != "-" or {x.dtype, y.dtype} != {"bool"})
        if x.dtype != y.dtype:  # promotion may round an integer
            x, y = [replace(v, error=v.error + v.bound * 2**-7) if v.bound > 256 else v for v in (x, y)]
        if operator == "*":
            bound, error = x.bound * y.bound, x.bound * y.error + y.bound * x.error
        else:
            bound, error = x.bound + y.bound, x.error + y.error
        self._add(f"{x} {operator} {y}", bound, error, x.whole and y.whole, roundings=1)

    def unary(self, x):
        _require(x.dtype != "bool")
        forms = "-{}", "abs({})", "el.nn.relu({})", "el.clip({}, -2, 3)", "{} + 0", "1 * {}", "0 - {}", "2 * {} + 1"
        line = self.random.choice(forms)
        gain = 3 if "2 *" in line else 1
        bound = 3 if "clip" in line else gain * max(x.bound, 1)
        self._add(line.format(x), bound, gain * x.error, x.whole, roundings=2 * (gain > 1))

    def transpose(self, x):
        _require(x.rank > 1)
        self._moved(f"{x}.transpose({tuple(self.random.sample(range(x.rank), x.rank))})", x)

    def smooth(self, x):
        x = self._float(x)
        line, bound, slope = self.random.choice(
            [
                ("el.tanh({})", 1, 1),
                ("el.erf({})", 1, 1.2),
                ("el.sin({})", 1, 1),
                ("el.nn.sigmoid({})", 1, 0.25),
                ("el.nn.silu({})", x.bound, 1.1),
                ("el.nn.gelu({})", x.bound, 1.2),
                ("el.exp(-abs({}))", 1, 1),
                ("el.log1p(abs({}))", math.log1p(x.bound), 1),
                ("el.rsqrt(abs({}) + 1)", 1, 0.5),
                ("{} / 3", x.bound / 3, 1 / 3),
            ]
        )
        self._add(line.format(x), bound, slope * x.error + 8 * _wide_eps(x.dtype) * bound, False, roundings=2)

    def choose(self, x):
        y = self._partner(x)
        if self.random.random() < 0.3:
            self._moved(f"el.{self.random.choice(['maximum', 'minimum'])}({x}, {y})", x, y)
            return
        a, b = self._like(x.shape), self._partner(x)
        _require(not a.error and not b.error)
        test = self._add(f"{a} {self.random.choice(['<', '<=', '==', '!=', '>'])} {b}", 1)
        self._moved(f"el.where({test}, {x}, {self.random.choice([y, y, y, f'el.zeros_like({y})'])})", x, y)

    def discrete(self, x):
        _require(not x.error and x.whole and x.bound <= 256)
        forms = ["{} // 2", "{} % 3", "{} // -3", "el.sign({})", "({} > 0) & ({} != 2)", "el.isfinite({})"]
        line = self.random.choice(["~{}", "{} | ~{}"] if x.dtype == "bool" else forms)
        self._add(line.format(x, x), max(x.bound, 3))

    def cast(self, x):
        dtype = self.random.choice(FLOATS if x.error else DTYPES)
        self._add(f"{x}.astype('{dtype}')", x.bound, x.error, x.whole, roundings=bool(x.error))

    def positions(self, x):
        axis = self._axis(x)
        steps = self._add(f"el.arange({x}.shape[{axis}])[:{', None' * (x.rank - axis - 1)}] % 5", 4)
        self._add(f"{x} + {steps}", x.bound + 4, x.error, x.whole, roundings=1)

    def reduce(self, x):
        axes, sizes = self._axes(x)
        kind = self.random.choice(("sum", "sum", "mean", "max", "min", "any", "all", "argmax", "var"))
        count = math.prod(map(_most, sizes))
        _require(kind in ("sum", "any", "all") or all(map(_least, sizes)))
        _require(kind not in ("any", "all", "argmax") or not x.error)
        line = f"{x}.{kind}({axes[0] if kind == 'argmax' else axes}, keepdims={self.random.random() < 0.5})"
        if kind == "sum":
            self._add(line, count * x.bound, count * x.error, x.whole, roundings=2 + count * (x.dtype == "float64"))
        elif kind == "mean":
            self._add(line, x.bound, x.error, False, roundings=3 + count * (x.dtype == "float64"))
        elif kind == "var":
            error = 8 * x.bound * x.error + (8 * _wide_eps(x.dtype) + count * 2**-52) * 4 * x.bound**2
            self._add(line, x.bound**2, error, False, roundings=1)
        elif kind in ("max", "min"):
            self._moved(line, x)
        else:
            self._add(line, count)

    def normalise(self, x):
        x = self._float(x)
        axes, sizes = self._axes(x)
        _require(all(map(_least, sizes)))
        count = math.prod(map(_most, sizes))
        noise = x.error + (8 * _wide_eps(x.dtype) + count * 2**-52) * (x.bound + math.log(count) + 1)
        # With eps=1 a norm divides by at least 1, so an error grows by at most the size of the result.
        line, bound, slope = self.random.choice(
            [
                ("el.nn.softmax({}, {})", 1, 2),
                ("el.nn.log_softmax({}, {})", 2 * x.bound + math.log(count), 2),
                ("el.nn.logsumexp({}, {})", x.bound + math.log(count), 1),
                ("el.nn.rms_norm({}, None, None, {}, eps=1)", min(x.bound, count**0.5), 1 + count**0.5),
                ("el.nn.layer_norm({}, None, None, {}, eps=1)", min(2 * x.bound, count**0.5), 2 + 2 * count**0.5),
            ]
        )
        self._add(line.format(x, axes), bound, slope * noise, False, roundings=1)

    def cut(self, x):
        _require(x.rank)
        parts = ":", ":", ":", "1:", ":-1", "::2", "1::3", "::-1", "-2::-2", ":4", "-3:", "None, :", "0", "-1"
        chosen = [self.random.choice(parts if _least(extent) else parts[:-2]) for extent in x.shape]
        y = self._moved(f"{x}[{', '.join(chosen)}]", x)
        _require(0 in self._static or all(map(_most, y.shape)))

    def reshape(self, x):
        axis = self._axis(x)
        sizes = [self._spell(extent) for extent in x.shape]
        factors = [n for n in (2, 3, 4, 5, 8) if isinstance(x.shape[axis], int) and x.shape[axis] % n == 0]
        choice = self.random.random()
        if choice < 0.2:
            sizes.reverse()
        elif choice < 0.6 and factors:
            factor = self.random.choice(factors)
            sizes[axis : axis + 1] = self.random.sample([str(factor), str(x.shape[axis] // factor)], 2)
        else:
            sizes[axis : axis + 2] = [" * ".join(sizes[axis : axis + 2])]
        self._moved(f"{x}.reshape(({', '.join(sizes)},))", x)

    def broadcast(self, x):
        axis = self.random.randint(0, x.rank)
        shape = [*x.shape[:axis], self._extent(), *x.shape[axis:]]
        self._moved(f"el.broadcast_to({x}[{':, ' * axis}None], {self._spell_all(shape)})", x)

    def join(self, x):
        axis = self._axis(x)
        if self.random.random() < 0.25:
            y = self._like(x.shape)
            self._moved(f"el.stack([{x}, {y}], {self.random.randint(0, x.rank)})", x, y)
            return
        lengths = self.random.choices([x.shape[axis], self._extent()], k=self.random.randint(1, 2))
        parts = [x, *[self._like([*x.shape[:axis], length, *x.shape[axis + 1 :]]) for length in lengths]]
        self.random.shuffle(parts)
        self._moved(f"el.concat([{', '.join(map(str, parts))}], {axis})", *parts)

    def split(self, x):
        axis = self._axis(x)
        _require(_least(x.shape[axis]) > 1)
        at = self.random.randint(1, _least(x.shape[axis]) - 1)
        for part in self.random.sample(range(2), self.random.randint(1, 2)):
            self._moved(f"el.split({x}, [{at}], {axis})[{part}]", x)

    def pad(self, x):
        _require(x.rank)
        widths = [tuple(self.random.choices((0, 0, 1, 3), k=2)) for _ in x.shape]
        static = all(isinstance(extent, int) and extent for extent in x.shape)
        option = self.random.choice(["", ", constant_values=1", *([", 'reflect'"] if static else [])])
        self._moved(f"el.pad({x}, {widths}{option})", replace(x, bound=max(x.bound, 1)))

    def gather(self, x):
        axis = self._axis(x)
        if self.random.random() < 0.3:
            indices = self._indices([*x.shape[:axis], self._extent(), *x.shape[axis + 1 :]], x.shape[axis])
            self._moved(f"el.take_along_axis({x}, {indices}, {axis})", x)
        else:
            indices = self._indices([self._extent() for _ in range(self.random.randint(0, 2))], x.shape[axis])
            self._moved(f"el.take({x}, {indices}, {axis})", x)

    def scatter(self, x):
        axis, count = self._axis(x), self._extent()
        _require(x.dtype != "bool")
        indices = self._indices([count], x.shape[axis])
        y = self._like([*x.shape[:axis], count, *x.shape[axis + 1 :]], x.dtype)
        bound, error = x.bound + _most(count) * y.bound, x.error + _most(count) * y.error
        self._add(f"el.scatter_add({x}, {indices}, {y}, {axis})", bound, error, x.whole and y.whole, _most(count))

    def window(self, x):
        axis = self._axis(x)
        room = _least(x.shape[axis])
        _require(room)
        size = self.random.choice((1, room, self.random.randint(1, room)))
        start = self._fresh(x.shape[: axis > 0 and self.random.random() < 0.5], "int64", 0, room - size)
        if self.random.random() < 0.4:
            self._moved(f"el.dynamic_slice({x}, {start}, {size}, {axis})", x)
            return
        if self.random.random() < 0.3:  # the update is read from the tensor that it overwrites
            y = self._moved(f"{x}[{':, ' * axis}::-1][{':, ' * axis}:{size}]", x)
        else:
            y = self._like([*x.shape[:axis], size, *x.shape[axis + 1 :]], x.dtype)
        self._moved(f"el.dynamic_update({x}, {y}, {start}, {axis})", x, y)

    def cumsum(self, x):
        axis = self._axis(x)
        count = _most(x.shape[axis])
        roundings = 2 + count * (x.dtype == "float64")
        self._add(f"{x}.cumsum({axis})", count * x.bound, count * x.error, x.whole, roundings)

    def top(self, x):
        axis = self._axis(x)
        line = f"el.top_k({x}, {self.random.randint(min(1, _least(x.shape[axis])), _least(x.shape[axis]))}, {axis})"
        if x.error or self.random.random() < 0.5:
            self._moved(line + "[0]", x)
        else:
            self._add(line + "[1]", _most(x.shape[axis]))

    def contract(self, x):
        axes, sizes = self._axes(x)
        letters = "abcde"[: x.rank]
        batch = [a for a in range(x.rank) if a not in axes and self.random.random() < 0.2]
        own = {letter: self._extent() for letter in "mn"[: self.random.choice((0, 1, 1, 1, 1, 2))]}
        right = [*[letters[a] for a in (*batch, *axes)], *own]
        result = [*[letter for a, letter in enumerate(letters) if a not in axes], *own]
        self.random.shuffle(right)
        if self.random.random() < 0.3:
            self.random.shuffle(result)
        shape = [(own | dict(zip(letters, x.shape)))[letter] for letter in right]
        depth, products = math.prod(map(_most, sizes)), []
        for _ in range(self.random.choice((1, 1, 2, 3))):
            w = self._like(shape, x.dtype if x.bound > 256 else None)
            _require(w.dtype == x.dtype or w.bound <= 256)
            bound, error = depth * x.bound * w.bound, depth * (x.bound * w.error + w.bound * x.error)
            if not (x.whole and w.whole):
                error += depth * _wide_eps(x.dtype if x.dtype == w.dtype else "float32") * bound
            operands = self.random.sample([(letters, x), ("".join(right), w)], 2)
            formula = f"{operands[0][0]},{operands[1][0]}->{''.join(result)}"
            line = f"el.einsum('{formula}', {operands[0][1]}, {operands[1][1]})"
            products.append(self._add(line, bound, error, x.whole and w.whole, roundings=bool(error)))
        if len(products) > 1 and self.random.random() < 0.7:
            self._moved(f"el.maximum({products[0]}, {products[1]})", *products[:2])


_STEPS = [
    getattr(RandomProgram, name)
    for name in (
        *("arithmetic", "unary", "transpose", "smooth", "choose", "discrete", "cast", "positions", "reduce", "reduce"),
        *("normalise", "cut", "cut", "reshape", "reshape", "broadcast", "join", "split", "pad", "gather", "scatter"),
        *("window", "cumsum", "top", "contract", "contract"),
    )
]
