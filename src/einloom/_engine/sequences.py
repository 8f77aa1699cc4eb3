"""A sequence of tokens as the scheduler and the cache see it, and its share of a step."""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from einloom._engine.pages import page_key
from einloom._ops.paged import PAGE


class Scheduled:
    def __init__(self, tokens: list[int], first_wanted: int, scope: bytes = b"") -> None:
        """Only sequences of one `scope` share pages."""
        self.tokens, self.scope, self.is_stream = tokens, scope, False
        self.first_wanted = first_wanted  # the position from which on it needs logits
        self.number = 0
        self.pages: list[int] = []  # its full pages, so it has some just while it is running
        self.computed = 0  # how many of the tokens are in the state of every layer
        self.replayed = 0  # how many more have run as drafts, after the last recurrent state that could be kept
        self.published = 0  # how many of the pages others can find
        self.reused: int | None = None  # the tokens that were in the cache when it first ran
        self.read_by_draft_model = 0  # tokens
        self.keys: list[bytes] = []
        # The counts of pages after which another sequence is likely to go its own way. The cache keeps windows and
        # recurrent states for those, and for the last full page.
        self.forks: set[int] = set()
        self.expect_fork(len(tokens) - 1)

    @property
    def is_paused(self) -> bool:
        """Another thread may end a pause at any time, but only a step begins one."""
        return False

    @property
    def missing(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        """All but its last token have run before."""
        return len(self.tokens) - self.computed - self.replayed == 1

    def expect_fork(self, shared_tokens: int) -> None:
        if shared_tokens >= PAGE:
            self.forks.add(shared_tokens // PAGE)

    def keys_of(self, pages: int) -> list[bytes]:
        """Of at least so many of its first pages, which must be full."""
        for start in range(len(self.keys) * PAGE, pages * PAGE, PAGE):
            self.keys.append(page_key(self.keys[-1] if self.keys else self.scope, self.tokens[start : start + PAGE]))
        return self.keys


S = TypeVar("S", bound=Scheduled)


class Chunk(NamedTuple, Generic[S]):
    """One sequence's share of a step. The last `rows` of its ids want logits."""

    sequence: S
    start: int
    ids: list[int]
    rows: int

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)
