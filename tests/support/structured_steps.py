"""Steps of a generated program: subscripts and updates, branches and loops, and sliding windows."""

import math

from tests.support.program_writer import ProgramWriter, least, most, require, wide_eps

_UPDATES = ("set", "set", "add", "add", "multiply", "min", "max")


class StructuredSteps(ProgramWriter):
    def _subscript(self, x):
        """Its text, and how often it can select one element."""
        require(x.rank)
        common = [self._extent() for _ in range(self.random.choice((1, 1, 2)))]
        entries, repeats = [], 1
        kinds = self.random.choice((("slice", "integer"), ("slice", "scalar", "array"), ("slice", "array", "array")))
        for extent in x.shape:
            kind = self.random.choice(kinds) if least(extent) else "slice"
            if kind == "slice":
                entries.append(self.random.choice((":", ":", ":", "1:", ":-1", "::2", "::-1", "-3:", "None, :")))
            elif kind == "integer":
                entries.append(self.random.randrange(-least(extent), least(extent)))
            elif kind == "scalar":
                entries.append(self._indices([], extent))
            else:
                entries.append(self._indices([e if self.random.random() < 0.8 else 1 for e in common], extent))
                repeats = math.prod(map(most, common))
        return ", ".join(map(str, entries)), repeats

    def subscript(self, x):
        self._moved(f"{x}[{self._subscript(x)[0]}]", x)

    def update(self, x):
        """The values may be read from the tensor that they are written to."""
        (index, repeats), method = self._subscript(x), self.random.choice(_UPDATES)
        selected = self._moved(f"{x}[{index}]", x)
        if method == "multiply":
            y = self._fresh(selected.shape, x.dtype, -1, 1)
        elif selected.rank and self.random.random() < 0.3:
            y = self._moved(self.random.choice(("{}[::-1]", "el.maximum({0}, {0}[::-1])")).format(selected), x)
        else:
            y = self._like(selected.shape[self.random.choice((0, 0, 1)) :], x.dtype)
        line = f"{x}.at[{index}].{method}({y})"
        if method == "add":
            self._add(line, x.bound + repeats * y.bound, x.error + repeats * y.error, x.whole and y.whole, repeats)
        else:
            self._moved(line, x, y)

    def update_where(self, x):
        tested = self._like(x.shape[: self.random.randint(0, x.rank)])
        require(not tested.error and x.dtype != "bool")
        line = f"{x}.at[{tested} > 0].{self.random.choice(_UPDATES)}(2)"
        self._add(line, 2 * x.bound + 2, 2 * x.error, x.whole, roundings=1)

    def _change(self, x, y, counter):
        """An expression in `a` that keeps the type of `x`, and adds at most `y` to its size."""
        forms = ["a", f"a + {y}", f"el.maximum(a, {y})", f"{y}"]
        if x.rank:
            forms += [f"a[::-1] + {y}", "a.at[1:].set(a[:-1])"]
        if x.rank and (rows := least(x.shape[0])):
            forms += [f"a.at[{counter} % {rows}].add({y}[-1])", f"a.at[0].set(a[{counter} % {rows}])"]
        return self.random.choice(forms)

    def branch(self, x):
        y, choice = self._like(x.shape, x.dtype), self._fresh([], "int64")
        branches = ", ".join(f"lambda a: {self._change(x, y, choice)}" for _ in range(2))
        line = f"el.cond({choice} > 0, {branches}, {x})"
        self._add(line, x.bound + y.bound, x.error + y.error, x.whole and y.whole, roundings=1)

    def loop(self, x):
        """Up to three iterations."""
        y, count = self._like(x.shape, x.dtype), self._fresh([], "int64", 0, 3)
        body = self._change(x, y, "i")
        if self.random.random() < 0.3:
            body = f"el.cond(i != 1, lambda a: {body}, lambda a: {self._change(x, y, 'i')}, a)"
        step = f"lambda state: (lambda i, a: (i + 1, {body}))(*state)"
        line = f"el.while_loop(lambda state: state[0] < {count}, {step}, (el.zeros_like({count}), {x}))[1]"
        self._add(line, x.bound + 3 * y.bound, x.error + 3 * y.error, x.whole and y.whole, roundings=3)

    def _with_rank(self, x, rank):
        require(1 < x.rank <= rank and all(map(least, x.shape)))
        x, entries = self._float(x), [":"] * x.rank
        for _ in range(rank - x.rank):
            entries.insert(self.random.choice((0, len(entries))), "None")
        return self._moved(f"{x}[{', '.join(entries)}]", x)

    def pool(self, x):
        x = self._with_rank(x, 4)
        size = tuple(self.random.randint(1, min(least(extent), 4)) for extent in x.shape[1:3])
        stride, padding = (
            tuple(self.random.choices((1, 2, 3), k=2)),
            tuple(self.random.randint(0, n // 2) for n in size),
        )
        if self.random.random() < 0.5:
            self._moved(f"el.nn.max_pool2d({x}, {size}, {stride}, {padding})", x)
        else:
            error = x.error + math.prod(size) * wide_eps(x.dtype) * x.bound
            self._add(f"el.nn.avg_pool2d({x}, {size}, {stride}, {padding})", x.bound, error, False, roundings=2)

    def convolve(self, x):
        spatial = self.random.choice((1, 2))
        x = self._with_rank(x, spatial + 2)
        channels = x.shape[-1]
        require(isinstance(channels, int))
        groups = self.random.choice([n for n in (1, 1, 1, 2, 3, channels) if channels % n == 0])
        stride, dilation, padding = (self.random.choice(own) for own in ((1, 1, 2, 3), (1, 1, 2), (0, 1, 2)))
        room = [(least(extent) + 2 * padding - 1) // dilation + 1 for extent in x.shape[1:-1]]
        taps = [self.random.randint(1, min(n, 4)) for n in room]
        w = self._like([groups * self.random.choice((1, 2, 5, 16)), channels // groups, *taps], x.dtype)
        depth = math.prod(w.shape[1:])
        bound, error = depth * x.bound * w.bound, depth * (x.bound * w.error + w.bound * x.error)
        if not (x.whole and w.whole):
            error += depth * wide_eps(x.dtype) * bound
        line = f"el.nn.conv{spatial}d({x}, {w}, None, {stride}, {padding}, {groups}, {dilation})"
        self._add(line, bound, error, x.whole and w.whole, roundings=bool(error))
