"""The engine has no thread of its own. Whoever waits for a result steps it for all, and the others sleep."""

from __future__ import annotations

from collections.abc import Callable
from queue import SimpleQueue

from einloom._forking import RenewedLock


class Turns:
    def __init__(self) -> None:
        self._turn = RenewedLock()
        # Unlike an Event, such a queue has no lock that a forked child could find held.
        self._waiting: dict[SimpleQueue[None], Callable[[], bool]] = {}

    def work_until(self, is_done: Callable[[], bool], step: Callable[[], None]) -> None:
        """Only one thread at a time calls `step`."""
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiting[bell] = is_done
            while not is_done():
                if self._turn.try_acquire():
                    self._take_turn(is_done, step)
                else:
                    bell.get()
        finally:
            self._waiting.pop(bell, None)

    def _take_turn(self, is_done: Callable[[], bool], step: Callable[[], None]) -> None:
        try:
            while not is_done():
                step()
                for bell, has_news in self._waiting.copy().items():
                    if has_news():
                        bell.put(None)
        finally:
            self._turn.release()
            for bell in self._waiting.copy():
                bell.put(None)
