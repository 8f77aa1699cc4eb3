"""Running a section's collectives: over the ranks' link, or else through the host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count

from einloom._backends.cuda.kernels.launches import CollectiveCall
from einloom._backends.cuda.runtime.stream import Stream
from einloom._backends.links import SHARD_GROUPS, ShardGroup
from einloom._storage.allocation import allocate

# Ranks record together or not at all, so the recordings of a group have the same numbers in all of its ranks.
_recordings: dict[ShardGroup, count[int]] = {}


class SectionCollectives:
    """Those of one runner. A section without any is left to itself."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._group: ShardGroup | None = None
        self._recording = 0

    def action(self, collective: CollectiveCall, address_of: Callable[..., int]) -> Callable[[], None]:
        """`address_of` takes an argument or a size of the step."""
        self._group = SHARD_GROUPS[collective.communicator]
        refs = collective.source, collective.target
        source, target = (address_of(ref.base) + address_of(ref.offset) * ref.dtype.itemsize for ref in refs)
        return partial(_run, self._stream, self._group, collective, source, target)

    def may_use_graph(self, has_recording: bool, would_record: bool) -> bool:
        """Before each run. If not, the runner must drop its recording, and enqueue its actions one by one.

        NCCL wants all ranks to record together, and to replay what they recorded together. But whether a runner can
        depends on where its memory lies, which differs between ranks.
        """
        if self._group is None:
            return True
        if not self._group.in_step:
            return False
        intent = f"replay {self._recording}" if has_recording else "record" if would_record else "enqueue"
        if not self._group.concur(intent):
            return False
        if intent == "record":
            self._recording = next(_recordings.setdefault(self._group, count()))
        return True

    def finish(self) -> None:
        """After each run, or this rank could end while others wait for its part."""
        if self._group is not None and self._group.link is not None:
            self._stream.wait()


def _run(stream: Stream, group: ShardGroup, collective: CollectiveCall, source: int, target: int) -> None:
    dtype = collective.source.dtype
    if group.link is not None:
        group.link.enqueue(collective.function, source, target, collective.elements, dtype)
        return
    copies = group.count if collective.function == "all_gather" else 1
    own, result = allocate((collective.elements,), dtype), allocate((copies * collective.elements,), dtype)
    group.on_host(collective.function, stream.read(source, own), result)
    stream.write(target, result)
