"""Examples of any kind, with what a user should know of how they were read."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Generic

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom._errors import ArgumentError, DataError
from einloom._records import record
from einloom._terminal.text import counted, harmless
from einloom._training.data.stores import E, StoredExamples

_MOST_REMARKS = 30


@record
class Dataset(Generic[E]):
    name: str
    examples: StoredExamples[E]
    record_of: NDArray[np.int32]  # for each example, a number that it shares with the others of its record
    max_length: int
    truncated: int = 0
    skipped: int = 0
    why_skipped: str = ""
    remarks: Sequence[str] = ()  # each once, after the first place to which it applies

    @cached_property
    def targets(self) -> int:
        return sum(map(self.examples.store.targets, self.examples))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(self.examples.store.digest(example))
        return digest.hexdigest()

    def notes(self) -> list[str]:
        """The remarks and a summary, as sentences."""
        lines = list(self.remarks[:_MOST_REMARKS])
        if more := self.remarks[_MOST_REMARKS:]:
            lines.append(f"{self.name}: and {counted(len(more), 'more remark')} of this kind")
        facts = [self.examples.store.summary(self.examples)]
        if self.truncated:
            facts.append(f"{counted(self.truncated, 'record')} cut at --max-length {self.max_length}")
        if self.skipped:
            facts.append(f"{counted(self.skipped, 'record')} skipped, {self.why_skipped}")
        return [harmless(f"{line}.") for line in [*lines, f"{self.name}: {'; '.join(facts)}"]]

    def preview(self, count: int = 3) -> str:
        """Each line of a text is quoted and escaped after its mark, so that no text can pass for a mark."""
        blocks = []
        for number, example in enumerate(self.examples[:count], 1):
            parts = list(self.examples.store.shown(example))
            width = max(len(mark) for mark, _ in parts)
            lines = [f"  {mark:{width}}  {line!r}" for mark, text in parts for line in text.splitlines(True) or [""]]
            blocks.append("\n".join([f"example {number:,} of {len(self.examples):,}", *lines]))
        return "\n\n".join(blocks)

    def split(self, share: float, seed: int) -> tuple[Dataset[E], Dataset[E]]:
        """What is left to train on, and this share of the records. Both keep their order."""
        if not isinstance(share, Real) or not 0 < share < 1:
            raise ArgumentError(f"--eval-split must be a share between 0 and 1, such as 0.1, not {share!r:.40}")
        records = np.unique(self.record_of)
        if len(records) < 2:
            raise DataError(f"--eval-split needs at least two records to learn from, but {self.name} has one")
        count = min(max(round(share * len(records)), 1), len(records) - 1)
        # From einloom's own generator, since NumPy may change its streams between a checkpoint and its resumption.
        order = np.argsort(el.random.split(el.random.key(seed), len(records)).numpy(), kind="stable")
        is_held_out = np.isin(self.record_of, records[order[:count]])
        held_out = replace(self._only(is_held_out), name=f"{self.name}, held out", truncated=0, skipped=0, remarks=())
        return self._only(~is_held_out), held_out

    def _only(self, is_kept: NDArray[np.bool_]) -> Dataset[E]:
        indices = np.asarray(self.examples.indices)[is_kept]
        return replace(self, examples=StoredExamples(self.examples.store, indices), record_of=self.record_of[is_kept])
