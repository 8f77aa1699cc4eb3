"""A user's score function as two methods of attention's `Problem`, through the evaluator of terms."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._backends.cuda.kernels.source import IN_REGISTER, CudaSource
from einloom._backends.cuda.kernels.terms import CudaEvaluation
from einloom._compiler.lowering.attention_kernels import COTANGENT_TERM, SCORE_TERM, AttentionKernel, ScoreBody
from einloom._compiler.lowering.terms import Ref


def rescoring_methods(source: CudaSource, kernel: AttentionKernel, row: Sequence[str]) -> list[str]:
    """`row` is the position of the C variable of that name, which starts with the entry's."""
    real, score = IN_REGISTER[kernel.dtype], kernel.score
    forward, backward = "return score;", "return cotangent;"
    if score is not None:
        method = _Method(source, score, row, len(kernel.shared))
        forward = method.returning(score.result)
        if score.of_score is not None:
            method = _Method(source, score, row, len(kernel.shared))
            method.keep_cotangents()
            backward = method.returning(score.of_score)
    return [
        f"{real} rescored(i64 row, i64 key, {real} score) const {{ {forward} }}",
        f"{real} pulled(i64 row, i64 key, {real} score, {real} cotangent, bool keeps) const {{ {backward} }}",
    ]


class _MethodSource(CudaSource):
    """Has lines of its own, and the words of the kernel."""

    def __init__(self, kernel: CudaSource) -> None:
        vars(self).update(vars(kernel))
        self._lines = []

    def text(self) -> str:
        return "\n".join(self._lines)


class _Method(CudaEvaluation):
    def __init__(self, source: CudaSource, score: ScoreBody, row: Sequence[str], shared: int) -> None:
        self._own = _MethodSource(source)
        super().__init__(self._own, score.body, (), {SCORE_TERM: "score", COTANGENT_TERM: "cotangent"})
        self._score, self._row, self._entry = score, row, row[:shared]
        self._reads = {read.element: read for read in score.reads}

    def value(self, number: int) -> str:
        if number in self._reads and number not in self.names:
            read = self._reads[number]
            position = self._row if read.side == "query" else [*self._entry, "key"]
            if read.place is not None:
                position = [*self._entry, f"clamped({self.value(read.place)}, {self._own.size(read.entries)})"]
            element = f"load({self._own.pointer(read.source, position)})"
            self.names[number] = self._own.define(IN_REGISTER[read.source.dtype], element)
        return super().value(number)

    def keep_cotangents(self) -> None:
        for read in self._score.learnt:
            self._keep(read.gradient, read.cotangent)
            self._keep(read.indices, read.place)

    def _keep(self, by_pairs: Ref | None, term: int | None) -> None:
        if by_pairs is not None and term is not None:
            value = self.value(term)
            self._own.line(f"if (keeps) store({self._own.pointer(by_pairs, [*self._row, 'key'])}, {value});")

    def returning(self, term: int) -> str:
        self._own.line(f"return {self.value(term)};")
        return self._own.text()
