"""One section on its accelerator, with its inputs in place, ready to run again and again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom._backends.residency import AcceleratorMemory, Allocation, Resident
from einloom._backends.section_compiler import Outcome, Runner, SectionVariants
from einloom._storage.encoding import Encoding, Encodings
from einloom._storage.storage import Source


class SectionCall:
    """A decoding step has hundreds of inputs and the GPU idles meanwhile, so `run` does little for each."""

    def __init__(
        self, memory: AcceleratorMemory, variants: SectionVariants, spendable: Sequence[int], extents: tuple[int, ...]
    ) -> None:
        self._memory, self._variants, self._spendable, self._extents = memory, variants, spendable, extents
        self._runner: Runner | None = None  # kept, so that a device can replay its work
        self._sources: Sequence[Any] = ()
        self._encodings: Encodings = ()
        self._uploads: dict[int, Allocation | None] = {}  # of the inputs that live elsewhere, by position

    def take(self, sources: Sequence[Source]) -> None:
        """Later sources must have the types of the first."""
        self._sources, self._encodings = sources, self._variants.encodings(sources)
        self._runner = self._runner or self._variants.compiled_for(self._encodings).runner(self._extents)
        elsewhere = [i for i, source in enumerate(sources) if not self._is_here(source, self._encodings[i])]
        self._uploads = {position: self._uploads.get(position) for position in elsewhere}

    def run(self) -> Outcome:
        sources, uploads = self._sources, self._uploads
        for position, earlier in uploads.items():
            uploads[position] = self._memory.upload_as(sources[position], self._encodings[position], into=earlier)
        inputs = [uploads.get(position) or source.allocation() for position, source in enumerate(sources)]
        spare = {position for position in self._spendable if position in uploads or sources[position].exclusive}
        assert self._runner is not None
        return self._runner(inputs, spare)

    def forget_sources(self) -> None:
        self._sources, self._uploads = (), {}

    def free(self) -> None:
        """After an error, whose traceback would keep this alive for as long as the caller keeps the error."""
        for upload in filter(None, self._uploads.values()):
            upload.free()
        self.forget_sources()
        self._runner = None

    def _is_here(self, source: Source, encoding: Encoding | None) -> bool:
        """In the form in which the section reads it."""
        return isinstance(source, Resident) and source.memory is self._memory and bool(encoding or not source.encoding)
