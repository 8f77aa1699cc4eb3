"""Steps of a generated program: arithmetic, reductions, views and products."""

import math
from dataclasses import replace

from tests.support.compiled import DTYPES, FLOATS
from tests.support.program_writer import ProgramWriter, least, most, require, wide_eps


class BasicSteps(ProgramWriter):
    def arithmetic(self, x):
        x, y = self.random.sample([x, self._partner(x)], 2)
        operator = self.random.choice("+-*")
        require(operator != "-" or {x.dtype, y.dtype} != {"bool"})
        if x.dtype != y.dtype:  # promotion may round an integer
            x, y = [replace(v, error=v.error + v.bound * 2**-7) if v.bound > 256 else v for v in (x, y)]
        if operator == "*":
            bound, error = x.bound * y.bound, x.bound * y.error + y.bound * x.error
        else:
            bound, error = x.bound + y.bound, x.error + y.error
        self._add(f"{x} {operator} {y}", bound, error, x.whole and y.whole, roundings=1)

    def unary(self, x):
        require(x.dtype != "bool")
        forms = "-{}", "abs({})", "el.nn.relu({})", "el.clip({}, -2, 3)", "{} + 0", "1 * {}", "0 - {}", "2 * {} + 1"
        line = self.random.choice(forms)
        gain = 3 if "2 *" in line else 1
        bound = 3 if "clip" in line else gain * max(x.bound, 1)
        self._add(line.format(x), bound, gain * x.error, x.whole, roundings=2 * (gain > 1))

    def transpose(self, x):
        require(x.rank > 1)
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
        self._add(line.format(x), bound, slope * x.error + 8 * wide_eps(x.dtype) * bound, False, roundings=2)

    def choose(self, x):
        y = self._partner(x)
        if self.random.random() < 0.3:
            self._moved(f"el.{self.random.choice(['maximum', 'minimum'])}({x}, {y})", x, y)
            return
        a, b = self._like(x.shape), self._partner(x)
        require(not a.error and not b.error)
        test = self._add(f"{a} {self.random.choice(['<', '<=', '==', '!=', '>'])} {b}", 1)
        self._moved(f"el.where({test}, {x}, {self.random.choice([y, y, y, f'el.zeros_like({y})'])})", x, y)

    def discrete(self, x):
        require(not x.error and x.whole and x.bound <= 256)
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
        count = math.prod(map(most, sizes))
        require(kind in ("sum", "any", "all") or all(map(least, sizes)))
        require(kind not in ("any", "all", "argmax") or not x.error)
        line = f"{x}.{kind}({axes[0] if kind == 'argmax' else axes}, keepdims={self.random.random() < 0.5})"
        if kind == "sum":
            self._add(line, count * x.bound, count * x.error, x.whole, roundings=2 + count * (x.dtype == "float64"))
        elif kind == "mean":
            self._add(line, x.bound, x.error, False, roundings=3 + count * (x.dtype == "float64"))
        elif kind == "var":
            error = 8 * x.bound * x.error + (8 * wide_eps(x.dtype) + count * 2**-52) * 4 * x.bound**2
            self._add(line, x.bound**2, error, False, roundings=1)
        elif kind in ("max", "min"):
            self._moved(line, x)
        else:
            self._add(line, count)

    def normalise(self, x):
        x = self._float(x)
        axes, sizes = self._axes(x)
        require(all(map(least, sizes)))
        count = math.prod(map(most, sizes))
        noise = x.error + (8 * wide_eps(x.dtype) + count * 2**-52) * (x.bound + math.log(count) + 1)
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
        require(x.rank)
        parts = ":", ":", ":", "1:", ":-1", "::2", "1::3", "::-1", "-2::-2", ":4", "-3:", "None, :", "0", "-1"
        chosen = [self.random.choice(parts if least(extent) else parts[:-2]) for extent in x.shape]
        y = self._moved(f"{x}[{', '.join(chosen)}]", x)
        require(0 in self._static or all(map(most, y.shape)))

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
        require(least(x.shape[axis]) > 1)
        at = self.random.randint(1, least(x.shape[axis]) - 1)
        for part in self.random.sample(range(2), self.random.randint(1, 2)):
            self._moved(f"el.split({x}, [{at}], {axis})[{part}]", x)

    def pad(self, x):
        require(x.rank)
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
        require(x.dtype != "bool")
        indices = self._indices([count], x.shape[axis])
        y = self._like([*x.shape[:axis], count, *x.shape[axis + 1 :]], x.dtype)
        bound, error = x.bound + most(count) * y.bound, x.error + most(count) * y.error
        self._add(f"el.scatter_add({x}, {indices}, {y}, {axis})", bound, error, x.whole and y.whole, most(count))

    def window(self, x):
        axis = self._axis(x)
        room = least(x.shape[axis])
        require(room)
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
        count = most(x.shape[axis])
        roundings = 2 + count * (x.dtype == "float64")
        self._add(f"{x}.cumsum({axis})", count * x.bound, count * x.error, x.whole, roundings)

    def top(self, x):
        axis = self._axis(x)
        line = f"el.top_k({x}, {self.random.randint(min(1, least(x.shape[axis])), least(x.shape[axis]))}, {axis})"
        if x.error or self.random.random() < 0.5:
            self._moved(line + "[0]", x)
        else:
            self._add(line + "[1]", most(x.shape[axis]))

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
        depth, products = math.prod(map(most, sizes)), []
        for _ in range(self.random.choice((1, 1, 2, 3))):
            w = self._like(shape, x.dtype if x.bound > 256 else None)
            require(w.dtype == x.dtype or w.bound <= 256)
            bound, error = depth * x.bound * w.bound, depth * (x.bound * w.error + w.bound * x.error)
            if not (x.whole and w.whole):
                error += depth * wide_eps(x.dtype if x.dtype == w.dtype else "float32") * bound
            operands = self.random.sample([(letters, x), ("".join(right), w)], 2)
            formula = f"{operands[0][0]},{operands[1][0]}->{''.join(result)}"
            line = f"el.einsum('{formula}', {operands[0][1]}, {operands[1][1]})"
            products.append(self._add(line, bound, error, x.whole and w.whole, roundings=bool(error)))
        if len(products) > 1 and self.random.random() < 0.7:
            self._moved(f"el.maximum({products[0]}, {products[1]})", *products[:2])
