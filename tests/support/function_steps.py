"""Steps of a generated program: the array API standard's further functions, and the integers that wrap."""

import math

from tests.support.compiled import DTYPES, FLOATS
from tests.support.program_writer import WRAPPING, ProgramWriter, least, most, require, wide_eps


class FunctionSteps(ProgramWriter):
    def transcendental(self, x):
        """Each on a domain where its slope is bounded."""
        x = self._float(x)
        logarithm = math.log2(x.bound + 2)
        line, bound, slope = self.random.choice(
            [
                ("el.cos({})", 1, 1),
                ("el.tan(el.clip({}, -1, 1))", 1.6, 3.5),
                ("el.expm1(-abs({}))", 1, 1),
                ("el.log2(abs({}) + 1)", logarithm, 1.5),
                ("el.log10(abs({}) + 1)", logarithm, 0.5),
                ("(abs({}) + 1) ** -0.75", 1, 0.75),
                ("el.sinh(el.clip({}, -2, 2))", 3.7, 3.8),
                ("el.cosh(el.clip({}, -2, 2))", 3.8, 3.7),
                ("el.asin(el.clip({}, -0.5, 0.5))", 0.6, 1.2),
                ("el.acos(el.clip({}, -0.5, 0.5))", 2.1, 1.2),
                ("el.atanh(el.clip({}, -0.5, 0.5))", 0.6, 1.4),
                ("el.atan({})", 1.6, 1),
                ("el.atan2(2, {})", 3.2, 0.5),
                ("el.asinh({})", logarithm + 1, 1),
                ("el.acosh(abs({}) + 2)", logarithm + 1, 0.6),
                ("el.hypot({}, 1)", x.bound + 1, 1),
                ("el.logaddexp({}, 0)", x.bound + 1, 1),
                ("el.nextafter({}, 1)", x.bound + 1, 1),
            ]
        )
        self._add(line.format(x), bound, slope * x.error + 8 * wide_eps(x.dtype) * bound, False, roundings=3)

    def rounding(self, x):
        """Quarters of these are exact in every float, and none of them is a zero, whose sign could differ."""
        require(not x.error and x.whole and x.bound <= 64 and x.dtype != "bool")
        forms = "el.round({} / 2)", "el.ceil({} / 4)", "el.trunc({} / 4)", "el.copysign(2, {} + 0.5)"
        self._add(self.random.choice((*forms, "el.signbit({} - 0.5)")).format(x), max(x.bound, 2))

    def multiply_along(self, x):
        """Factors of at most 1, so that each adds at most its own error."""
        require(x.dtype != "bool")
        if x.error or not x.whole or x.bound > 256 or self.random.random() < 0.5:
            x = self._float(x)
            factors = self._add(f"el.cos({x} / 16)", 1, x.error + 8 * wide_eps(x.dtype), False, roundings=2)
        else:
            factors = self._add(f"{x} % 2 * 2 - 1", 1)
        if self.random.random() < 0.5:
            axes, sizes = self._axes(x)
            line = f"el.prod({factors}, {axes}, keepdims={self.random.random() < 0.5})"
        else:
            sizes = [x.shape[axis := self._axis(x)]]
            line = f"el.cumulative_prod({factors}, {axis}, include_initial={self.random.random() < 0.3})"
        error = math.prod(map(most, sizes)) * (factors.error + wide_eps(x.dtype)) if factors.error else 0
        self._add(line, 1, error, factors.whole, roundings=1)

    def rearrange(self, x):
        axis = self._axis(x)
        forms = [f"el.flip({x}, {axis})", f"el.repeat({x}, 2, {axis})", f"el.tile({x}, (2,))", f"el.sort({x}, {axis})"]
        forms += [f"el.roll({x}, {self.random.randint(-9, 9)}, {axis})"]
        forms += [f"el.{part}({x}, {self.random.randint(-2, 2)})" for part in ("tril", "triu") if x.rank > 1]
        self._moved(self.random.choice(forms), x)

    def search(self, x):
        axis = self._axis(x)
        require(not x.error and least(x.shape[axis]))
        line = self.random.choice(("argmin", "argsort", "count_nonzero", "searchsorted"))
        if line == "searchsorted":
            ladder = self._like([self._extent()], x.dtype)
            require(not ladder.error)
            side = self.random.choice(("left", "right"))
            self._add(f"el.searchsorted(el.sort({ladder}), {x}, side='{side}')", most(ladder.shape[0]))
        else:
            self._add(f"el.{line}({x}, {axis})", most(x.shape[axis]))

    def narrow(self, x):
        require(not x.error)
        self._add(f"{x}.astype('{self.random.choice(WRAPPING)}')", 0)

    def wrap(self, x):
        y = self._like(x.shape, self.random.choice((x.dtype, x.dtype, "uint8")))
        forms = [f"{x} {operator} {y}" for operator in ("+", "-", "*", "*", "//", "%", "&", "|", "^")]
        forms += [f"el.{name}({x}, {y})" for name in ("maximum", "minimum", "bitwise_left_shift")]
        forms += [f"el.bitwise_right_shift({x}, {y} % 8)", f"el.where({x} < {y}, ~{x}, -{x})", f"{x} * 101 + 77"]
        forms += [f"abs({x}) // 7", f"{x} ** 3"]
        self._add(f"({self.random.choice(forms)}).astype('{self.random.choice((x.dtype, *WRAPPING))}')", 0)

    def wrap_along(self, x):
        axis = self._axis(x)
        forms = [f"el.{name}({x}, {axis}, dtype='{x.dtype}')" for name in ("sum", "cumsum", "prod", "cumulative_prod")]
        forms += [f"{x}.{name}({axis})" for name in ("max", "min") if least(x.shape[axis])]
        self._add(self.random.choice(forms), 0)

    def widen(self, x):
        """Every float holds the whole numbers up to 256."""
        if x.bound <= 256:
            self._add(f"{x}.astype('{self.random.choice(DTYPES)}')", x.bound)
        elif self.random.random() < 0.5:
            self._add(f"({x} % 13).astype('{self.random.choice(DTYPES)}')", 13)
        else:
            scaled = f"({x}.astype('float32') / {float(x.bound)})"
            self._add(f"{scaled}.astype('{self.random.choice(FLOATS)}')", 1, wide_eps("float32"), False, roundings=1)
