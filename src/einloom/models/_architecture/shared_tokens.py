"""Sequences that share the tokens with which they begin. Only where tokens meet is each sequence laid out whole."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import einloom as el
from einloom import Tensor
from einloom._records import record
from einloom.families._rope import RotaryPositions
from einloom.families._services import AttentionOptions
from einloom.models._architecture.mixers import WholeSequences

PLACE, LINE, COLUMN = "pack_place", "pack_line", "pack_column"


class PaddedLines(NamedTuple):
    """A line for each sequence, for recurrent layers, which cannot start afresh in the middle of one."""

    tokens: Tensor  # [line, column]: the token in each cell, or any one after a sequence's end
    cells: Tensor  # [seq]: one cell of each token, counted along the lines


class SharedTokens(NamedTuple):
    """Along "seq" each token is there once. Along the places, the whole sequences lie end to end."""

    ids: Tensor  # [seq]
    positions: Tensor  # [seq]
    tokens: Tensor  # [place]: the token at each place
    owners: Tensor  # [place]: the number of its sequence
    places: Tensor  # [seq]: one place of each token
    lines: PaddedLines | None


@record
class SharingMixer:
    """In a causal model, a token has the same result in each of its sequences. So any one of them will do."""

    shared: SharedTokens
    whole: WholeSequences  # with the tokens' positions

    @property
    def positions(self) -> Tensor:
        return self.whole.positions

    @property
    def token_types(self) -> None:
        return None

    def rotate(self, x: Tensor, rope: RotaryPositions, interleaved: bool) -> Tensor:
        return self.whole.rotate(x, rope, interleaved)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        shared = self.shared
        end_to_end = replace(self.whole, segments=shared.owners.rename(**{PLACE: "seq"}))
        q, k, v = (el.take(x, shared.tokens, axis="seq").rename(**{PLACE: "seq"}) for x in (q, k, v))
        attended = end_to_end.attend(q, k, v, options).rename(seq=PLACE)
        return el.take(attended, shared.places, axis=PLACE)

    def short_conv(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._from_lines(self.whole.short_conv(self._in_lines(x), weight))

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return self._from_lines(self.whole.delta_rule(*map(self._in_lines, (q, k, v, log_decay, beta))))

    def _in_lines(self, x: Tensor) -> Tensor:
        assert self.shared.lines is not None
        return el.take(x, self.shared.lines.tokens, axis="seq").rename(**{LINE: "batch", COLUMN: "seq"})

    def _from_lines(self, x: Tensor) -> Tensor:
        assert self.shared.lines is not None
        features = [name for name in x.sizes if name not in ("batch", "seq")]
        cells = x.transpose("batch", "seq", *features).merge_axes(("batch", "seq"), PLACE)
        return el.take(cells, self.shared.lines.cells, axis=PLACE)
