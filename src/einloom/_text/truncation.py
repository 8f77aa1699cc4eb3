"""The ids of texts, cut to a length."""

from __future__ import annotations

from typing import Literal

from einloom._errors import CheckpointError, DataError
from einloom._text.tokenizer import Tokenizer, failing_as


def encode_cut(
    tokenizer: Tokenizer, texts: list[str], limit: int, keeps: Literal["start", "end"]
) -> tuple[list[list[int]], int]:
    """The ids of each text, at most `limit` with its special tokens, and how many texts that cut."""
    room = limit - tokenizer._backend.num_special_tokens_to_add(False)
    if room < 1:
        raise CheckpointError(f"the checkpoint's maximum length, {limit}, leaves no room for text")
    encodings = tokenizer._encodings(texts, add_special_tokens=False)
    cut = [encoding for encoding in encodings if len(encoding) > room]
    for encoding in cut:
        # The second cut drops the first one's overflow, which would otherwise be post-processed piece by piece.
        for length in (room + 1, room):
            encoding.truncate(length, direction="right" if keeps == "start" else "left")
    with failing_as(CheckpointError, f"{tokenizer._origin} cannot add its special tokens"):
        rows = [tokenizer._backend.post_process(encoding).ids for encoding in encodings]
    if not all(rows):
        raise DataError("this checkpoint's tokenizer gives no token for an empty text; leave such texts out")
    return rows, len(cut)
