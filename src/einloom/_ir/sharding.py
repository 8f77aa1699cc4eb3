"""Which named axes are split over how many shards, and where an axis is cut."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral

from einloom._errors import ShardingError
from einloom._storage.layouts import Cut

MOST_SHARDS = 4096
_REMAINDERS = ("spread", "last")


def shard_count(count: object) -> int:
    if not isinstance(count, Integral) or isinstance(count, bool) or not 1 <= int(count) <= MOST_SHARDS:
        raise ShardingError(f"the number of shards must be a whole number from 1 to {MOST_SHARDS}, not {count!r}")
    return int(count)


def split(total: int, shards: int, remainder: str = "spread") -> list[range]:
    """`range(total)` in consecutive parts. Extras go one each to the last shards, or with "last" all to the last."""
    count = shard_count(shards)
    if not isinstance(total, Integral) or isinstance(total, bool) or total < 0:
        raise ShardingError(f"split needs a whole number of items, 0 or more, not {total!r}")
    if remainder not in _REMAINDERS:
        raise ShardingError(f'remainder must be "spread" or "last", not {remainder!r}')
    each, extra = divmod(int(total), count)
    extras = [0] * (count - 1) + [extra] if remainder == "last" else [0] * (count - extra) + [1] * extra
    return Cut(0, tuple(each + more for more in extras)).spans


@dataclass(frozen=True, eq=False)
class Sharding:
    count: int
    granules: Mapping[str, int]  # for each axis to split, how many neighbouring elements must stay together
    remainder: str = "spread"
    gathers_results: bool = False
    checks_names: bool = False  # that the program has each of the axes

    def sizes(self, extent: int, units: int) -> tuple[int, ...]:
        """The parts of an axis that consists of `units` equal blocks."""
        return tuple(len(span) * (extent // max(units, 1)) for span in split(units, self.count, self.remainder))

    def sizes_of(self, name: str, extent: int) -> tuple[int, ...]:
        return self.sizes(extent, extent // self.granules[name])
