"""A small typed layer that writes LLVM IR, so that a kernel reads like its algorithm.

Values have operators. Loops and branches are Python generators (`for i in code.range(n):`), which lets them emit
nothing when their bounds are known. Arithmetic on Python ints stays in Python, so static shapes fold as they go.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeAlias

from einloom._backends.cpu.target import Target

I1, I8, I16, I32, I64, PTR = "i1", "i8", "i16", "i32", "i64", "ptr"
U8, U16, U32, U64 = "u8", "u16", "u32", "u64"  # to LLVM the same types as above, but with other instructions
F16, BF16, F32, F64 = "half", "bfloat", "float", "double"
BITS = {I1: 1, I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, BF16: 16, F32: 32, F64: 64, PTR: 64}
BITS |= {U8: 8, U16: 16, U32: 32, U64: 64}
_SIGNLESS = {U8: I8, U16: I16, U32: I32, U64: I64}
_MANGLED = {F32: "f32", F64: "f64", **_SIGNLESS}
_ON_UNSIGNED = {"sdiv": "udiv", "ashr": "lshr", "slt": "ult", "sle": "ule", "sgt": "ugt", "sge": "uge"}

Index: TypeAlias = "Val | int"
Number: TypeAlias = "Val | int | float"
Condition: TypeAlias = "Val | bool"


def _instruction(like: Val, on_integers: str, on_floats: str) -> str:
    if like.is_float:
        return on_floats
    return _ON_UNSIGNED.get(on_integers, on_integers) if like.is_unsigned else on_integers


def _arithmetic(on_integers: str, on_floats: str = "", neutral: int | None = None) -> tuple[Any, Any]:
    def emit(a: Val, b: Val) -> Val:
        return a.code.value(a.kind, a.lanes, f"{_instruction(a, on_integers, on_floats)} {a}, {b.name}")

    def forward(self: Val, other: Number) -> Val:
        if not self.is_float and not isinstance(other, Val) and other == neutral:
            return self
        return emit(*self.paired(other))

    def reflected(self: Val, other: Number) -> Val:
        if not self.is_float and other == neutral and on_integers in ("add", "mul"):
            return self
        return emit(*reversed(self.paired(other)))

    return forward, reflected


def _comparison(on_integers: str, on_floats: str) -> Callable[[Val, Number], Val]:
    def compare(self: Val, other: Number) -> Val:
        a, b = self.paired(other)
        test = f"{'fcmp' if a.is_float else 'icmp'} {_instruction(a, on_integers, on_floats)}"
        return a.code.value(I1, a.lanes, f"{test} {a}, {b.name}")

    return compare


class Val:
    """A scalar, or a vector of `lanes` of them. Where the two meet, the scalar is repeated."""

    __slots__ = ("code", "kind", "lanes", "name")

    def __init__(self, code: Code, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.kind in (F32, F64)

    @property
    def is_unsigned(self) -> bool:
        return self.kind in _SIGNLESS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is written; use code.when")

    def like(self, number: Number) -> Val:
        return number if isinstance(number, Val) else self.code.constant(number, self.kind, self.lanes)

    def paired(self, other: Number) -> tuple[Val, Val]:
        other = self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    __add__: Callable[[Val, Number], Val]
    __radd__: Callable[[Val, Number], Val]
    __sub__: Callable[[Val, Number], Val]
    __rsub__: Callable[[Val, Number], Val]
    __mul__: Callable[[Val, Number], Val]
    __rmul__: Callable[[Val, Number], Val]
    __floordiv__: Callable[[Val, Number], Val]
    __rfloordiv__: Callable[[Val, Number], Val]
    __mod__: Callable[[Val, Number], Val]
    __rmod__: Callable[[Val, Number], Val]
    __lshift__: Callable[[Val, Number], Val]
    __add__, __radd__ = _arithmetic("add", "fadd", 0)
    __sub__, __rsub__ = _arithmetic("sub", "fsub", 0)
    __mul__, __rmul__ = _arithmetic("mul", "fmul", 1)
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv")
    # For indices, which are never negative.
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", neutral=1)
    __mod__, __rmod__ = _arithmetic("urem", "frem")
    __and__, __rand__ = _arithmetic("and")
    __or__, __ror__ = _arithmetic("or")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")[0]
    __rshift__ = _arithmetic("ashr")[0]
    shift_in_zeros = _arithmetic("lshr")[0]
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> Val:
        return self.code.value(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Val:
        result: Val = self ^ -1
        return result

    def __abs__(self) -> Val:
        return self.intrinsic("fabs") if self.is_float else select(self < 0, -self, self)

    def convert(self, instruction: str, kind: str) -> Val:
        if type_name(kind, self.lanes) == self.type:
            return Val(self.code, kind, self.lanes, self.name)
        return self.code.value(kind, self.lanes, f"{instruction} {self} to {type_name(kind, self.lanes)}")

    def resized(self, kind: str) -> Val:
        """An integer as one of another kind, in which it wraps if it does not fit."""
        extension = "zext" if self.is_unsigned or self.kind == I1 else "sext"
        return self.convert("trunc" if BITS[kind] < BITS[self.kind] else extension, kind)

    def bits(self) -> Val:
        return self.convert("bitcast", f"i{BITS[self.kind]}")

    def viewed_as(self, kind: str) -> Val:
        """The same bits, in as many lanes of `kind` as they fill."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return self.code.value(kind, lanes, f"bitcast {self} to {type_name(kind, lanes)}")

    def mangled(self, kind: str | None = None) -> str:
        kind = kind or self.kind
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _MANGLED.get(kind, kind)

    def intrinsic(self, name: str, *others: Number) -> Val:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = [self, *map(self.like, others)]
        lanes = max(x.lanes for x in operands)
        operands = [x.splat(lanes) for x in operands]
        return self.code.call(f"llvm.{name}.{operands[0].mangled()}", self.kind, lanes, operands)

    def splat(self, lanes: int) -> Val:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        return self.code.vector([self], lanes).shuffle([0] * lanes)

    def lane(self, number: int) -> Val:
        return self if self.lanes == 1 else self.code.value(self.kind, 1, f"extractelement {self}, i32 {number}")

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        if len(picks) == 1:
            return self.lane(picks[0])
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = f"{self.type} poison" if other is None else other
        return self.code.value(self.kind, len(picks), f"shufflevector {self}, {second}, {mask}")

    def fenced(self) -> Val:
        """The same vector, computed before any later access to memory.

        In a long unrolled loop LLVM would put off every prefetch until the end, and load too early to keep registers.
        """
        call = f'call {self.type} asm sideeffect "", "={self._register},0,~{{memory}}"({self})'
        return self.code.value(self.kind, self.lanes, call)

    def opaque(self) -> Val:
        """The same vector, of whose lanes LLVM knows nothing."""
        call = f'call {self.type} asm "", "={self._register},0"({self}) nounwind willreturn memory(none)'
        return self.code.value(self.kind, self.lanes, call)

    @property
    def _register(self) -> str:
        return "w" if self.code.target.architecture == "aarch64" else "v"

    def any(self) -> Val:
        """Whether a condition holds in some lane."""
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.mangled()}", I1, 1, [self])

    def fold(self, combine: Callable[[Val, Val], Val], lanes: int = 1) -> Val:
        """Combine halves until `lanes` are left: a fixed order, whatever LLVM would choose."""
        value = self
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value


def type_name(kind: str, lanes: int) -> str:
    element = _SIGNLESS.get(kind, kind)
    return element if lanes == 1 else f"<{lanes} x {element}>"


def select(condition: Condition, a: Any, b: Any) -> Any:
    if not isinstance(condition, Val):
        return a if condition else b
    like = a if isinstance(a, Val) else b if isinstance(b, Val) else condition.code.constant(0, I64)
    lanes = max(x.lanes for x in (condition, a, b) if isinstance(x, Val))
    a, b = like.like(a).splat(lanes), like.like(b).splat(lanes)
    return condition.code.value(like.kind, lanes, f"select {condition}, {a}, {b}")


def smaller(a: Any, b: Any) -> Any:
    return select(a < b, a, b)


def larger(a: Any, b: Any) -> Any:
    return select(a > b, a, b)


def total(terms: Sequence[Index]) -> Index:
    return reduce(operator.add, terms, 0)


def product(factors: Sequence[Index]) -> Index:
    return reduce(operator.mul, factors, 1)


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return total([i * s for i, s in zip(indices, strides) if not is_static(i, 0) and not is_static(s, 0)])


def is_static(index: Index, value: int) -> bool:
    return isinstance(index, int) and index == value


def fitting(widths: Sequence[int], count: Index) -> Sequence[int]:
    """Leave out the narrower vectors if a static count has no tail for them."""
    return next((widths[: i + 1] for i, w in enumerate(widths) if isinstance(count, int) and count % w == 0), widths)


def unravel(flat: Index, sizes: Sequence[Index]) -> list[Index]:
    """The position in a row-major grid, which must not be empty."""
    indices: list[Index] = []
    for size in reversed(sizes[1:]):
        indices.append(0 if is_static(size, 1) else flat % size)
        flat = flat // size
    return [flat, *reversed(indices)] if sizes else []


class Variable:
    """Stack memory that LLVM turns into a register."""

    def __init__(self, initial: Val) -> None:
        self._like = initial
        self._slot = initial.code.allocate(initial.type)
        self.set(initial)

    def get(self) -> Val:
        return self._like.code.load(self._slot, self._like.kind, self._like.lanes)

    def set(self, value: Number) -> None:
        self._like.code.store(self._like.like(value), self._slot)


class Code:
    """One function that returns nothing."""

    def __init__(self, target: Target, name: str, parameters: Sequence[str]) -> None:
        self.target, self.name = target, name
        self.parameters = [Val(self, kind, 1, f"%p{i}") for i, kind in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self.subroutines: dict[Hashable, Code] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def value(self, kind: str, lanes: int, instruction: str) -> Val:
        result = Val(self, kind, lanes, self._fresh("%v"))
        self._lines.append(f"{result.name} = {instruction}")
        return result

    def constant(self, number: int | float, kind: str, lanes: int = 1) -> Val:
        if kind in (F32, F64):
            rounded = struct.unpack("f", struct.pack("f", number))[0] if kind == F32 else number
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            half = 1 << (BITS[kind] - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Val(self, kind, lanes, text if lanes == 1 else f"splat ({type_name(kind, 1)} {text})")

    def index(self, index: Index) -> Val:
        return index if isinstance(index, Val) else self.constant(index, I64)

    def lane_numbers(self, lanes: int) -> Val:
        return Val(self, I64, lanes, "0" if lanes == 1 else f"<{', '.join(f'i64 {i}' for i in range(lanes))}>")

    def vector(self, scalars: Sequence[Val], lanes: int | None = None) -> Val:
        result = Val(self, scalars[0].kind, lanes or len(scalars), "poison")
        if result.lanes == 1:
            return scalars[0]
        for i, scalar in enumerate(scalars):
            result = self.value(result.kind, result.lanes, f"insertelement {result}, {scalar}, i32 {i}")
        return result

    def allocate(self, type_: str) -> Val:
        slot = Val(self, PTR, 1, self._fresh("%s"))
        self._entry.append(f"{slot.name} = alloca {type_}")
        return slot

    def offset(self, address: Val, kind: str, elements: Index) -> Val:
        if is_static(elements, 0):
            return address
        return self.value(PTR, 1, f"getelementptr {kind}, {address}, {self.index(elements)}")

    def load(self, address: Val, kind: str, lanes: int = 1) -> Val:
        return self.value(kind, lanes, f"load {type_name(kind, lanes)}, {address}, align 1")

    def load_anew(self, address: Val, kind: str, lanes: int) -> Val:
        """Even if a register already holds the value."""
        return self.value(kind, lanes, f"load volatile {type_name(kind, lanes)}, {address}, align 1")

    def store(self, value: Val, address: Val) -> None:
        self.statement(f"store {value}, {address}, align 1")

    def call(self, name: str, kind: str, lanes: int, arguments: Sequence[Val]) -> Val:
        result = type_name(kind, lanes)
        self.declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in arguments)})"
        return self.value(kind, lanes, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def run(self, function: str | Val, arguments: Sequence[Val], *, declare: bool = True) -> None:
        """Call a function that returns nothing, by name or through a pointer."""
        if isinstance(function, str) and declare:
            self.declarations[function] = f"declare void @{function}({', '.join(x.type for x in arguments)})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        self.statement(f"call void {callee}({', '.join(map(str, arguments))})")

    def outline(self, write: Callable[..., None], *arguments: Any) -> None:
        """Call `write(code, *arguments)` as a function of its own, shared by all calls with the same static parts.

        An inner loop then has the registers to itself, whatever surrounds it.
        """
        passed: list[Val] = []

        def note(value: Val) -> str:
            passed.append(value)
            return value.type

        key = write, _replace_values(arguments, note)
        if key not in self.subroutines:
            routine = Code(self.target, f"{self.name}.{len(self.subroutines)}", [value.kind for value in passed])
            routine.subroutines, self.subroutines[key] = self.subroutines, routine  # so that it can outline in turn
            parameters = iter(routine.parameters)
            write(routine, *_replace_values(arguments, lambda _: next(parameters)))
        self.run(self.subroutines[key].name, passed, declare=False)

    def when(self, condition: Condition) -> Iterator[None]:
        if not isinstance(condition, Val):
            if condition:
                yield
            return
        body, after = self._fresh("then"), self._fresh("after")
        self._lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._lines += [f"br label %{after}", f"{after}:"]

    def branches(self, condition: Condition) -> Iterator[bool]:
        """Yields True for the code that runs if `condition` holds, then False for the other."""
        for _ in self.when(condition):
            yield True
        for _ in self.when(~condition if isinstance(condition, Val) else not condition):
            yield False

    def repeat_while(self, condition: Callable[[], Val]) -> Iterator[None]:
        test, body, after = self._fresh("test"), self._fresh("body"), self._fresh("after")
        self._lines += [f"br label %{test}", f"{test}:"]
        self.statement(f"br {condition()}, label %{body}, label %{after}")
        self.statement(f"{body}:")
        yield
        self._lines += [f"br label %{test}", f"{after}:"]

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
            yield from range(start, stop, step)
            return
        counter = Variable(self.index(start))
        for _ in self.repeat_while(lambda: counter.get() < stop):
            current = counter.get()
            yield current
            counter.set(self.value(I64, 1, f"add nsw {current}, {self.index(step).name}"))

    def blocks(self, start: Index, stop: Index, size: Index) -> Iterator[tuple[Index, Index]]:
        """The start and length of each block; the last may be short."""
        even = isinstance(start, int) and isinstance(stop, int) and isinstance(size, int) and (stop - start) % size == 0
        for first in self.range(start, stop, size):
            yield first, size if even else smaller(stop - first, size)

    def spans(self, count: Index, widths: Sequence[int]) -> Iterator[tuple[Index, int]]:
        """Cover `count` elements with vectors of the first width, then of the next, so nothing past them is touched."""
        start: Index = 0
        for width in dict.fromkeys(widths):
            stop = count // width * width
            for position in self.range(start, stop, width):
                yield position, width
            start = stop

    def grid(self, sizes: Sequence[Index]) -> Iterator[list[Index]]:
        if not sizes:
            yield []
            return
        for outer in self.range(0, sizes[0]):
            for inner in self.grid(sizes[1:]):
                yield [outer, *inner]

    def runs(self, begin: Index, end: Index, sizes: Sequence[Index]) -> Iterator[tuple[list[Index], Index, Index]]:
        """Walk part of a row-major grid: the outer indices of each run along the last axis, its start and its stop."""
        if all(is_static(size, 1) for size in sizes[:-1]):
            yield [0] * (len(sizes) - 1), begin, end
            return
        position = Variable(self.index(begin))
        for _ in self.repeat_while(lambda: position.get() < end):
            *outer, start = unravel(position.get(), sizes)
            stop = smaller(sizes[-1], start + (end - position.get()))
            yield outer, start, stop
            position.set(position.get() + (stop - start))

    def text(self, linkage: str = "") -> str:
        header = f"define {linkage} void @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([header, *self._entry, *self._lines, "ret void", "}"])


def _replace_values(item: Any, replace: Callable[[Val], Any]) -> Any:
    if isinstance(item, Val):
        return replace(item)
    if not isinstance(item, tuple | list):
        return item
    parts = [_replace_values(part, replace) for part in item]
    return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)


def _tuning(target: Target) -> str:
    """One model schedules for every ARM core. The generic one makes tiles spill, and Oryon's makes LLVM abort."""
    if target.architecture == "aarch64":
        return '"tune-cpu"="neoverse-v2"'
    return f'"prefer-vector-width"="{8 * target.vector_bytes}"' if target.architecture == "x86_64" else ""


def module_text(functions: Sequence[Code]) -> str:
    target = functions[0].target
    subroutines = [routine for code in functions for routine in code.subroutines.values()]
    declarations = {name: text for code in (*functions, *subroutines) for name, text in code.declarations.items()}
    definitions = [*[code.text() for code in functions], *[routine.text("internal") for routine in subroutines]]
    attributes = f"attributes #0 = {{ nounwind noinline {_tuning(target)} }}"
    return "\n".join([f'target triple = "{target.triple}"', *declarations.values(), *definitions, attributes])
