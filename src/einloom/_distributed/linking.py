"""Linking the GPUs of a group's ranks, or finding together that they cannot be linked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from einloom._backends.links import Link, LinkEnd
from einloom._errors import DeviceError, warn

T = TypeVar("T")

NO_GPU = -1  # in place of its number, also from a rank that lacks the library


class Links:
    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._by_gpus: dict[tuple[int, ...], Link | None] = {}

    def between(self, gpus: Sequence[int], end: LinkEnd | None) -> Link | None:
        """`gpus` has each rank's number for its own. All ranks know them, so all get a link or none does."""
        if end is None:
            return None
        if (key := tuple(gpus)) not in self._by_gpus:
            try:
                self._by_gpus[key] = self._establish(gpus, end)
            except DeviceError as error:
                self._by_gpus[key] = None
                warn(f"collectives pass through the host, since {error}")
        return self._by_gpus[key]

    def _establish(self, gpus: Sequence[int], end: LinkEnd) -> Link:
        """Raises in every rank that calls it, or in none."""
        communicator = self._communicator
        if NO_GPU in gpus:
            raise DeviceError("one of the ranks lacks NCCL, or is not on a GPU")
        identities, versions = zip(*communicator.allgather((end.identity, end.version)))
        if len(set(identities)) < len(identities):
            raise DeviceError("two ranks share a GPU, which NCCL refuses")
        if len(set(versions)) > 1:
            raise DeviceError(f"the ranks have different versions of NCCL: {', '.join(sorted(set(versions)))}")
        invitation = communicator.bcast(self._in_all(lambda: b"" if communicator.rank else end.invitation()))
        return self._in_all(lambda: end.join(invitation, communicator.rank, communicator.size))

    def _in_all(self, step: Callable[[], T]) -> T:
        try:
            result = step()
        except DeviceError as error:
            self._communicator.allgather(str(error))
            raise
        if failure := next(filter(None, self._communicator.allgather("")), None):
            raise DeviceError(failure)
        return result
