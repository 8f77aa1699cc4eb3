"""RoBERTa and XLM-RoBERTa: a BERT whose positions start after the padding token's id, and skip that token."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom.families import Module, Settings
from einloom.models._families.bert import Bert
from einloom.models._families.bert_layers import two_layer_head


class Roberta(Bert):
    root = "roberta."
    unused = ("pooler.", "lm_head.", "classifier.", "qa_outputs.")

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.padding = config.count("pad_token_id", 1)
        self.context_length = usable_positions(config, self.padding)

    def classifier(self, p: Module, x: Tensor, labels: int) -> Tensor:
        return two_layer_head(p / "classifier", x, ("dense", "out_proj"), el.tanh, labels)

    def positions(self, p: Module, ids: Tensor) -> Tensor:
        return positions_after(self.padding, p, ids)


def usable_positions(config: Settings, padding: int) -> int:
    if (usable := config.size("max_position_embeddings", 512) - padding - 1) < 1:
        config.invalid("max_position_embeddings", f"above {padding + 1}, the first token's position")
    return usable


def positions_after(padding: int, p: Module, ids: Tensor) -> Tensor:
    """A padding token is at `padding`, and a text's other tokens count on from there."""
    counts = (ids != padding).astype("int32")
    before = el.cumsum(counts, axis="seq") - counts
    starts = el.arange(ids.sizes["seq"], dtype="int32", names=("seq",)) - p.positions  # texts may lie end to end
    in_earlier_texts = el.take(before.rename(seq="token"), starts, axis="token")
    return padding + (before - in_earlier_texts + 1) * counts
